"""`origin.json` in a checkpoint: the run that wrote it, and the data that it had. The first release wrote none."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from perf_recipes.checks import Problem
from perf_recipes.config import ConfigContainer

NAME, FORMAT_VERSION = "origin.json", 1
_BLOCK, _BLOCKS = 1 << 18, 32


def describe(cfg: ConfigContainer, run_id: str) -> str:
    """The file's text."""
    return json.dumps({"format_version": FORMAT_VERSION, "run_id": run_id, "data": _data(cfg)}, indent=1)


def writer_of(checkpoint: Path) -> str | None:
    return _read(checkpoint).get("run_id")


def data_problems(cfg: ConfigContainer, checkpoint: Path) -> Iterator[Problem]:
    """The position in the data means nothing in other data. Another path is a choice, which the log records."""
    before = _read(checkpoint).get("data", {})
    if changed := [name for name, digest in _data(cfg).items() if before.get(name, digest) != digest]:
        yield Problem(
            ("dataset.paths",),
            f"{changed[0]} has changed since {checkpoint} was trained on it, so the saved data position is invalid. "
            "Restore the original data. To continue on the new data instead, move it to a different path and pass "
            "that path.",
        )


def _read(checkpoint: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((checkpoint / NAME).read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError):
        return {}  # if it is damaged, its checksum says so


def _data(cfg: ConfigContainer) -> dict[str, str]:
    endings = {"text": [""], "indexed": [".bin", ".idx"]}.get(cfg.dataset.kind, [])
    names = [path + ending for path in cfg.dataset.paths for ending in endings]
    return {name: _digest(Path(name)) for name in names}


def _digest(path: Path) -> str:
    """Of its size and of evenly spread blocks, which are the whole of a small file. A corpus is too large to read."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for start in sorted({max(size - _BLOCK, 0) * index // (_BLOCKS - 1) for index in range(_BLOCKS)}):
            file.seek(start)
            digest.update(file.read(_BLOCK))
    return digest.hexdigest()
