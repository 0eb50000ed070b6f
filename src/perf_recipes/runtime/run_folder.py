"""The folder that a run leaves: `config.yaml`, `environment.json`, `train.log` and `metrics.jsonl`."""

import datetime
import itertools
import json
import math
import os
from pathlib import Path
from typing import Any

from perf_recipes.config import ConfigContainer
from perf_recipes.runtime.record import StepRecord

CONFIG, LOG, METRICS, ENVIRONMENT = "config.yaml", "train.log", "metrics.jsonl", "environment.json"
METRICS_VERSION = 1


def default_folder(cfg: ConfigContainer) -> Path:
    """A new folder under `runs/`, named for the recipe and the time."""
    return Path("runs", f"{Path(cfg.target.recipe or 'run').name}-{datetime.datetime.now(datetime.UTC):%Y%m%d-%H%M%S}")


def fault(folder: Path) -> str | None:
    """Why the folder could not be made or written, found without making it."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        return f"{nearest} is not a folder"
    return None if os.access(nearest, os.W_OK | os.X_OK) else f"{nearest} is read-only"


def make_room(folder: Path) -> Path | None:
    """Make the folder. The files of an earlier run in it move to `earlier/N`, which is returned."""
    folder.mkdir(parents=True, exist_ok=True)
    earlier = [folder / name for name in (CONFIG, LOG, METRICS, ENVIRONMENT) if (folder / name).exists()]
    if not earlier:
        return None
    archive = next(path for n in itertools.count(1) if not (path := folder / "earlier" / str(n)).exists())
    archive.mkdir(parents=True)
    for path in earlier:
        path.rename(archive / path.name)
    return archive


def metrics_line(record: StepRecord) -> str:
    """One line of `metrics.jsonl`. JSON has no NaN, so a value that is not finite is `null`."""
    row: dict[str, Any] = {
        "step": record.step,
        "loss": _finite(record.loss),
        "grad_norm": _finite(record.grad_norm),
        "step_s": record.step_s,
        "learning_rate": record.learning_rate,
        "other_losses": {name: _finite(value) for name, value in record.other_losses.items()},
        "skipped": record.skipped,
        "format_version": METRICS_VERSION,
    }
    return json.dumps(row)


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
