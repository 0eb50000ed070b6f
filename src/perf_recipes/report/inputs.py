"""A run folder or a log, with what is known of the job behind it."""

import bisect
import json
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from perf_recipes.config import GPUS, ConfigContainer, load_config
from perf_recipes.config.gpus import GpuName
from perf_recipes.errors import ConfigError
from perf_recipes.logs import read_lines, source_name
from perf_recipes.logs.lines import Source
from perf_recipes.report.history import Attempt, History, Point
from perf_recipes.report.reading import read_history
from perf_recipes.report.timing import WARM_UP_STEPS, kept_series
from perf_recipes.tuning import precision_of

_CONFIG, _LOG, _METRICS, _ENVIRONMENT = "config.yaml", "train.log", "metrics.jsonl", "environment.json"
_VERSION = 1
_STATED = {
    "world_size": "target.num_gpus",
    "global_batch_size": "train.global_batch_size",
    "seq_length": "model.seq_length",
    "num_layers": "model.num_layers",
    "hidden_size": "model.hidden_size",
    "num_experts": "model.num_moe_experts",
}


@dataclass(frozen=True, slots=True)
class Job:
    """What you know of the job behind a plain log. A run folder knows its own."""

    config: ConfigContainer | None = None
    """The resolved recipe, which gives all that follows and allows a comparison."""
    gpu: GpuName | None = None
    num_gpus: int | None = None
    seq_length: int | None = None
    precision: str | None = None
    container: str | None = None
    """The version of NVIDIA's NeMo container, to compare with that release's result instead of the newest."""


@dataclass(slots=True)
class Run:
    """Where the log and the config disagree, the sizes here are the log's."""

    name: str
    history: History
    series: list[list[Point]]
    """The kept steps of each launch, as finely as they are known."""
    config: ConfigContainer | None
    is_folder: bool = False
    gpu: GpuName | None = None
    num_gpus: int | None = None
    global_batch_size: int | None = None
    seq_length: int | None = None
    precision: str | None = None
    container: str | None = None
    environment: dict[str, Any] = field(default_factory=dict)
    hosts: list[str] | None = None
    """By rank, in the last launch."""
    contradictions: dict[str, str] = field(default_factory=dict)

    @property
    def warm_up_steps(self) -> int:
        """CUDA graphs are captured on the step after their own warm-up, and first replayed on the next."""
        model = self.config.model if self.config else None
        graphs = model.cuda_graph_warmup_steps + 2 if model and model.cuda_graph_impl != "none" else 0
        return max(WARM_UP_STEPS, graphs)


def folder_of(source: Source) -> Path | None:
    """The run folder that `source` is, or is the log of."""
    if source == "-":
        return None
    path = Path(source)
    try:
        if not path.is_dir():
            return path.parent if path.name == _LOG and path.with_name(_CONFIG).is_file() else None
        if (path / _LOG).exists():
            return path
    except OSError:  # reading it will say why
        return None
    raise ConfigError(f"{path} is not a run folder: it has no {_LOG}. Name the run folders or the logs themselves.")


def load_run(source: Source, job: Job) -> Run:
    """Read it all."""
    folder = folder_of(source)
    own = load_config(folder / _CONFIG) if folder and (folder / _CONFIG).exists() else None
    cfg = own or job.config
    history = read_history(folder / _LOG if folder else source, own.logger.log_interval if own else None)
    name = "".join(char if char.isprintable() else "?" for char in source_name(source))
    run = Run(name, history, kept_series(history), cfg, own is not None, container=job.container)
    if not own:
        run.gpu, run.num_gpus, run.seq_length, run.precision = job.gpu, job.num_gpus, job.seq_length, job.precision
    if cfg:
        run.gpu, run.precision = None if cfg.target.proxy == "local" else cfg.target.gpu, precision_of(cfg)
        run.num_gpus, run.seq_length = cfg.target.num_gpus, cfg.model.seq_length
        run.global_batch_size = cfg.train.global_batch_size
    given = {"world_size": run.num_gpus, "seq_length": run.seq_length}
    for setting, key in _STATED.items():
        stated, expected = history.whole(setting), cfg.get(key) if cfg else given.get(setting)
        if stated and expected and stated != expected:
            run.contradictions[key] = f"{key} is {stated} in the log, not {expected}"
    run.num_gpus = history.whole("world_size") or run.num_gpus
    run.seq_length = history.whole("seq_length") or run.seq_length
    run.global_batch_size = history.whole("global_batch_size") or run.global_batch_size
    if folder:
        _add_environment(run, folder / _ENVIRONMENT)
        run.series = _finer(run, folder / _METRICS) or run.series
    return run


def _add_environment(run: Run, path: Path) -> None:
    if not path.exists():
        return
    try:
        found = json.loads("\n".join(read_lines(path)))
        _check_version(found, path)
        device = str((found.get("gpu") or {}).get("name", ""))
        run.hosts = list(map(str, found["hosts"])) if "hosts" in found else None
        run.environment = {
            **{f"versions.{name}": str(version) for name, version in found["versions"].items()},
            **{f"gpu.{name}": str(value) for name, value in (found.get("gpu") or {}).items()},
            **{f"env_vars.{name}": str(value) for name, value in found["environment"].items()},
        }
    except ConfigError:
        raise
    except (ValueError, KeyError, AttributeError, TypeError) as error:
        raise ConfigError(f"{path} is damaged ({error!r}). Copy it again, or remove it to report without it.") from None
    words = set(re.findall(r"\w+", device.lower()))
    on_rubin = run.gpu == "vrnvl72" and run.environment.get("gpu.capability") == "[10, 7]"
    run.gpu = run.gpu if on_rubin else next((gpu for gpu in GPUS if gpu in words), None)
    run.container = run.container or run.environment.get("env_vars.NEMO_VERSION")


def _check_version(document: dict[str, Any], path: Path) -> None:
    if (version := document.get("format_version", _VERSION)) != _VERSION:
        raise ConfigError(f"{path} has format version {version}, and this reads {_VERSION}. Upgrade perf-recipes.")


def _finer(run: Run, path: Path) -> list[list[Point]] | None:
    """Each step's own time, where the log has means. The log stands if the metrics do not reach its last step."""
    if not path.exists() or not run.series:
        return None
    starts = [points[0].step - points[0].count for points in run.series]
    steps, launch, last = History(), 0, 0
    for line in read_lines(path):
        try:
            row = json.loads(line)
            _check_version(row, path)
            point = Point(
                int(row["step"]), 1, float(row["step_s"]), None if row["loss"] is None else float(row["loss"])
            )
        except ConfigError:
            raise
        except (ValueError, KeyError, AttributeError, TypeError, OverflowError):
            break  # a kill cut the line short
        if point.step != (last or starts[0]) + 1 or not 0 < point.seconds < math.inf:
            return None
        if (now := bisect.bisect_left(starts, point.step)) != launch and last:
            steps.attempts.append(Attempt())
        steps.add(point)
        launch, last = now, point.step
    return [attempt.points for attempt in steps.attempts] if last >= run.series[-1][-1].step else None
