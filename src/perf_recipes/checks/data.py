"""The training data, and the benchmark settings that do not suit real data."""

import os
from collections.abc import Iterator
from pathlib import Path

from perf_recipes.checks.findings import Problem
from perf_recipes.config import ConfigContainer

_PATHS = "dataset.paths"
_BYTE_VALUES = 256


def problems(cfg: ConfigContainer, running: bool) -> Iterator[Problem]:
    """A file that is unusable here may be fine on the cluster, so it stops only a run."""
    dataset = cfg.dataset
    if dataset.kind == "mock":
        if dataset.paths:
            yield Problem((_PATHS, "dataset.kind"), "--data mock would ignore --dataset_paths. Use --data text.")
        return
    if not dataset.paths:
        yield Problem((_PATHS, "dataset.kind"), "--data text needs files. Add --dataset_paths FILE.")
    for path in dataset.paths:
        if fault := _fault(Path(path)):
            fix = "Give --dataset_paths a UTF-8 text file." if running else "It must be there when the job runs."
            yield Problem((_PATHS,), f"The data file {path} {fault}. {fix}", is_warning=not running)
    if cfg.model.vocab_size < _BYTE_VALUES:
        message = f"model.vocab_size={cfg.model.vocab_size} is too small for text read as bytes. Try {_BYTE_VALUES}."
        yield Problem(("model.vocab_size", "dataset.kind"), message)
    if cfg.model.num_moe_experts and cfg.model.moe_router_force_load_balancing:
        key = "model.moe_router_force_load_balancing"
        message = f"{key}=true routes tokens at random, so real data teaches the router nothing. Set it to false."
        yield Problem((key, "dataset.kind"), message, is_warning=True)


def _fault(path: Path) -> str | None:
    try:
        size = path.stat().st_size
    except FileNotFoundError:
        return "does not exist"
    except OSError as error:
        return f"cannot be reached ({error.strerror})"
    if not path.is_file():
        return "is a folder" if path.is_dir() else "is not a regular file"
    if not os.access(path, os.R_OK):
        return "cannot be read"
    return None if size else "is empty"
