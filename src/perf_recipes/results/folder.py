"""Reading the folder that a run leaves."""

import ast
import bisect
import contextlib
import functools
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from perf_recipes.config import ConfigContainer, load_config
from perf_recipes.errors import ConfigError
from perf_recipes.logs import read_lines
from perf_recipes.results.timing import Point

CONFIG, LOG, METRICS, ENVIRONMENT = "config.yaml", "train.log", "metrics.jsonl", "environment.json"
PROFILES, TRACE_SUFFIX = "profiles", ".pt.trace.json.gz"
FORMAT_VERSION = 1
"""Of the metrics and of `environment.json`."""
NO_EFFECT_ON_SPEED = (
    *("target.recipe", "target.mode", "scheduler.", "logger.", "checkpoint.", "rng.", "tokenizer.", "dist.distributed"),
    *("dist.hang", "train.train_", "train.eval", "train.exit", "optimizer.lr", "optimizer.min_lr"),
    "model.max_position_embeddings",
)
_RESUMED = re.compile(r"\] resumed after step (\d{1,12}) ")
_CHANGED = re.compile(r"(?:checkpoint:|;) (\w+\.\w+) was (.*?) and is ")


class Stretch(NamedTuple):
    """The steps from `after` on, up to the next stretch, and the config that they ran with."""

    after: int
    config: ConfigContainer


@dataclass(slots=True)
class _Launch:
    after: int = 0
    took_steps: bool = False
    changed_from: dict[str, str] = field(default_factory=dict)


class RunFolder:
    """Each part is read when it is first asked for, and raises `ConfigError` if it is damaged or of a later release."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @functools.cached_property
    def stretches(self) -> list[Stretch]:
        """One for each change of a setting that bears on speed. The last is that of the run's figures.

        The folder has the newest config only. The earlier ones follow from what the log says each launch changed.
        """
        cfg, found = load_config(self.path / CONFIG), list[Stretch]()
        for launch in reversed(self._launches):
            if launch.took_steps and (not found or launch.after < found[0].after):
                if found and _for_speed(found[0].config) == _for_speed(cfg):
                    found[0] = found[0]._replace(after=launch.after)
                else:
                    found.insert(0, Stretch(launch.after, cfg))
            cfg = _set_back(cfg, launch.changed_from)
        return found or [Stretch(0, load_config(self.path / CONFIG))]

    @functools.cached_property
    def environment(self) -> dict[str, Any] | None:
        """`None` if the folder has none."""
        if not (path := self.path / ENVIRONMENT).exists():
            return None
        text = "\n".join(read_lines(path))
        try:
            found = json.loads(text)
            _check_version(found, path)
            parts = {name: dict(found[name]) for name in ("versions", "environment")}
            hosts = list(map(str, found["hosts"])) if "hosts" in found else None
            return parts | {"gpu": dict(found.get("gpu") or {}), "hosts": hosts}
        except ConfigError:
            raise
        except (ValueError, KeyError, AttributeError, TypeError, RecursionError) as error:
            raise ConfigError(
                f"{path} is damaged ({error!r}). Restore the file, or move it aside to report without the run's "
                "environment."
            ) from None

    def steps(self) -> Iterator[tuple[int, Point]]:
        """Each step of the metrics, after the step at which its launch began."""
        starts = [0]
        for launch in self._launches:
            if launch.took_steps:
                starts[bisect.bisect_left(starts, launch.after) :] = [launch.after]
        for line in read_lines(path := self.path / METRICS):
            try:
                row = json.loads(line)
                _check_version(row, path)
                loss = None if row.get("loss") is None else float(row["loss"])
                point = Point(int(row["step"]), 1, float(row["step_s"]), loss)
                point.batch = max(int(row.get("global_batch_size") or 0), 0) or None
            except ConfigError:
                raise
            except (ValueError, KeyError, AttributeError, TypeError, OverflowError, RecursionError):
                continue  # it is blank, or a kill cut it short
            if 0 < point.seconds < math.inf:
                yield starts[max(bisect.bisect_left(starts, point.step) - 1, 0)], point

    def peak_memory_gib(self) -> tuple[float, float] | None:
        """The most that a rank allocated and reserved under the last config; the second is 0 if it is not known."""
        found, after = [], self.stretches[-1].after
        for line in read_lines(self.path / METRICS):
            with contextlib.suppress(ValueError, KeyError, AttributeError, TypeError, OverflowError, RecursionError):
                row = json.loads(line)
                peaks = float(row["peak_memory_gib"]), float(row.get("peak_memory_reserved_gib") or 0)
                if int(row["step"]) > after and peaks[0] > 0 and math.isfinite(sum(peaks)):
                    found.append(peaks)
        return (max(one[0] for one in found), max(one[1] for one in found)) if found else None

    @functools.cached_property
    def _launches(self) -> list[_Launch]:
        launches = [_Launch()]
        for line in read_lines(self.path / LOG) if (self.path / LOG).exists() else ():
            if "] iteration " in line:
                launches[-1].took_steps = True
            elif "] run folder: " in line:
                launches.append(_Launch())
            elif found := _RESUMED.search(line):
                launches[-1].after = int(found[1])
            elif "] changed since the checkpoint: " in line:
                launches[-1].changed_from = dict(_CHANGED.findall(line))
        return launches


def _for_speed(cfg: ConfigContainer) -> dict[str, Any]:
    return {key: value for key, value in cfg.flat(aliases=False).items() if not key.startswith(NO_EFFECT_ON_SPEED)}


def _set_back(cfg: ConfigContainer, values: dict[str, str]) -> ConfigContainer:
    cfg = cfg.copy() if values else cfg
    for key, text in values.items():
        try:
            cfg.set(key, ast.literal_eval(text))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):  # text is logged without quotes
            with contextlib.suppress(ConfigError):
                cfg.set(key, text)
    return cfg


def _check_version(document: dict[str, Any], path: Path) -> None:
    if (version := document.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise ConfigError(
            f"{path} has format version {version}, but this perf-recipes reads version {FORMAT_VERSION}. Upgrade "
            "perf-recipes."
        )
