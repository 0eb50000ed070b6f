"""Writing the folder that a run leaves: `config.yaml`, `environment.json`, `train.log` and `metrics.jsonl`."""

import contextlib
import dataclasses
import datetime
import itertools
import json
import math
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from perf_recipes.config import ConfigContainer
from perf_recipes.errors import ConfigError
from perf_recipes.files.locks import try_lock
from perf_recipes.results.folder import CONFIG, ENVIRONMENT, FORMAT_VERSION, LOG, METRICS, PROFILES
from perf_recipes.runtime.record import PeakMemory, StepRecord

_LOCK = ".lock"


def default_folder(cfg: ConfigContainer) -> Path:
    """A new folder under `runs/`, named for the recipe and the time."""
    return Path("runs", f"{Path(cfg.target.recipe or 'run').name}-{datetime.datetime.now(datetime.UTC):%Y%m%d-%H%M%S}")


def fault(folder: Path) -> str | None:
    """Why the folder could not be made or written, found without making it."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        return f"{nearest} is not a directory"
    if not os.access(nearest, os.W_OK | os.X_OK):
        return f"{nearest} is read-only"
    appended = (path for name in (LOG, METRICS, _LOCK) if (path := folder / name).exists())
    return next((f"{path} is read-only" for path in appended if not os.access(path, os.W_OK)), None)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other runs out."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / _LOCK).open("a+", encoding="utf-8") as lock:
        try:
            if not try_lock(lock):
                lock.seek(0)
                raise ConfigError(
                    f"Another run is using {folder} ({lock.read().strip()}). Wait for that run to end, or choose "
                    "another directory.",
                    ["--out"],
                )
        except OSError as error:  # Lustre without its flock option
            print(
                f"warning: {folder} cannot be locked ({error.strerror}), so make sure that no other run uses it at "
                "the same time",
                flush=True,
            )
        lock.truncate(0)
        print(f"process {os.getpid()} on {socket.gethostname()}", file=lock, flush=True)
        yield


def run_id(folder: Path) -> str | None:
    """What tells the run in a folder from every other, wherever the folder is moved. The first release gave none."""
    try:
        return str(json.loads((folder / ENVIRONMENT).read_bytes())["run_id"])
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None


def cut_metrics(folder: Path, steps: int) -> None:
    """Keep the lines of the first `steps`. Later ones, and a line that a kill cut short, are about to be redone."""
    with (folder / METRICS).open("ab+") as file:
        file.seek(0)
        kept, ending = 0, b"\n"
        for line in file:
            try:
                if json.loads(line)["step"] > steps:
                    break
            except (ValueError, KeyError, TypeError, RecursionError):
                if not line.endswith(b"\n"):
                    break
            kept, ending = kept + len(line), line[-1:]
        file.truncate(kept)
        file.write(b"\n" * (ending != b"\n"))


def make_room(folder: Path) -> Path | None:
    """Make the folder. The files of an earlier run in it move to `earlier/N`, which is returned."""
    folder.mkdir(parents=True, exist_ok=True)
    earlier = [folder / name for name in (CONFIG, LOG, METRICS, ENVIRONMENT, PROFILES) if (folder / name).exists()]
    if not earlier:
        return None
    archive = next(path for n in itertools.count(1) if not (path := folder / "earlier" / str(n)).exists())
    archive.mkdir(parents=True)
    for path in earlier:
        path.rename(archive / path.name)
    return archive


def metrics_line(record: StepRecord, validation_loss: float | None = None, memory: PeakMemory | None = None) -> str:
    """One line of `metrics.jsonl`. JSON has no NaN, so a value that is not finite is `null`."""
    row: dict[str, Any] = {
        "step": record.step,
        "loss": _finite(record.loss),
        "grad_norm": _finite(record.grad_norm),
        "step_s": record.step_s,
        "learning_rate": record.learning_rate,
        "other_losses": {name: _finite(value) for name, value in record.other_losses.items()},
        "skipped": record.skipped,
        "global_batch_size": record.global_batch_size,
        "consumed_samples": record.consumed_samples,
        **({} if validation_loss is None else {"validation_loss": _finite(validation_loss)}),
        **({"timers_s": record.timers_s} if record.timers_s else {}),
    }
    if record.statistics:
        row["statistics"] = {name: _finite(value) for name, value in record.statistics.items()}
    if memory:
        row["peak_memory_gib"], row["peak_memory_reserved_gib"], row["peak_memory_rank"] = dataclasses.astuple(memory)
    return json.dumps(row | {"format_version": FORMAT_VERSION})


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
