"""A run folder or a log, with what is known of the job behind it."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from perf_recipes.config import GPUS, ConfigContainer
from perf_recipes.config.batches import BatchSchedule
from perf_recipes.config.gpus import GpuName
from perf_recipes.credentials import masked
from perf_recipes.errors import ConfigError
from perf_recipes.logs import source_name
from perf_recipes.logs.lines import Source
from perf_recipes.report.history import SIZES, Attempt, History
from perf_recipes.report.profiles.trace import is_trace
from perf_recipes.report.reading import NoTrainingError, read_history
from perf_recipes.results.folder import CONFIG, LOG, METRICS, RunFolder, Stretch
from perf_recipes.results.timing import Point, warm_up_steps
from perf_recipes.tuning import precision_of

_NO_LOGS = {".sh", ".sbatch", ".py", ".yaml", ".yml", ".html", ".png", ".md", ".csv", ".pt", ".distcp", ".pickle"}
_MOST_FILES = 50_000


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
    folder: Path | None = None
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
    since: int = 0
    """Steps up to this one ran with other settings or another batch, and are left out of its speed."""
    earlier: list[Stretch] = field(default_factory=list)
    """Those settings, where the run folder tells them."""

    def series_between(self, after: int, last: float = float("inf")) -> list[list[Point]]:
        parts = ([point for point in points if after < point.step <= last] for points in self.series)
        return [points for points in parts if points]

    @property
    def warm_up_steps(self) -> int:
        return warm_up_steps(self.config)


def folder_of(source: Source) -> Path | None:
    """The run folder that `source` is, or is the log of."""
    path = Path(source)
    try:
        if source == "-" or not path.is_dir():
            return path.parent if path.name == LOG and path.with_name(CONFIG).is_file() else None
        return path if (path / LOG).exists() and _is_ours(path) else None
    except OSError:  # reading it will say why
        return None


def _is_ours(folder: Path) -> bool:
    """Another program's logs may have a train.log among them."""
    return (folder / CONFIG).exists() or (folder / METRICS).exists()


def _logs_in(source: Source) -> list[Source]:
    if source == "-" or not (folder := Path(source)).is_dir():
        return [source]
    paths = list(itertools.islice(folder.rglob("[!.]*"), _MOST_FILES + 1))
    if len(paths) > _MOST_FILES:
        raise ConfigError(
            f"{folder} has over {_MOST_FILES:,} files. Pass a directory that contains only one job's logs."
        )
    if inner := next((path.parent for path in sorted(paths) if path.name == LOG and _is_ours(path.parent)), None):
        raise ConfigError(
            f"{folder} is not a run directory, but contains run directories, such as {inner}. Pass those instead."
        )
    logs = [path for path in paths if path.is_file() and path.suffix not in _NO_LOGS and "tfevents" not in path.name]
    if not logs:
        raise ConfigError(f"{folder} is not a run directory, and contains no logs. Pass a run directory or log files.")
    return [*sorted(logs)]


def load_runs(sources: Sequence[Source], job: Job, ignore: Sequence[str], *, one_job: bool) -> list[Run]:
    """Each source is a run, unless they can only be the logs of one job's pods."""
    if one_job or len(sources) == 1:
        return [load_run(sources, job, ignore)]
    runs, refusal = [], None
    for source in sources:
        try:
            runs.append(load_run([source], job, ignore))
        except NoTrainingError as error:
            refusal = refusal or error
    if all(source != "-" and Path(source).is_file() and not folder_of(source) for source in sources) and _are_parts(
        runs
    ):
        return [load_run(sources, job, ignore)]
    if refusal:
        raise refusal
    return runs


def _are_parts(runs: Sequence[Run]) -> bool:
    """The last rank alone prints the steps, and the first alone the start."""
    started = [any(one.announced or one.training_began for one in run.history.attempts) for run in runs]
    return sum(bool(run.history.step_lines) for run in runs) == 1 and sum(started) <= 1


def load_run(sources: Sequence[Source], job: Job, ignore: Sequence[str] = ()) -> Run:
    """One job: a run folder, or logs and folders of them."""
    if trace := next(filter(is_trace, sources), None):
        raise ConfigError(
            f"{trace} is a profiler's trace, which has no verdict. Give `report` traces alone or, in Python, use "
            "read_profile."
        )
    paths = [path for source in sources if (path := folder_of(source))]
    if paths and len(sources) > 1:
        raise ConfigError(
            f"{paths[0]} is a complete run directory, which --one-job cannot merge with other inputs. Remove "
            "--one-job.",
            ["--one-job"],
        )
    folder = RunFolder(paths[0]) if paths else None
    stretches = folder.stretches if folder and (folder.path / CONFIG).exists() else []
    own = stretches[-1].config if stretches else None
    cfg = own or job.config
    logs = [folder.path / LOG] if folder else list(dict.fromkeys(log for one in sources for log in _logs_in(one)))
    history = read_history(logs, own.logger.log_interval if own else None, ignore)
    name = source_name(sources[0]) + f" and {len(sources) - 1} more" * (len(sources) > 1)
    name = "".join(char if char.isprintable() else "?" for char in name)
    cfg = cfg and _at_batch(cfg, history.whole("global_batch_size"))
    run = Run(name, history, history.kept_series(), cfg, own is not None, container=job.container)
    run.since, run.earlier = stretches[-1].after if stretches[1:] else _last_change(history), stretches[:-1]
    if not own:
        run.gpu, run.num_gpus, run.seq_length, run.precision = job.gpu, job.num_gpus, job.seq_length, job.precision
    if cfg:
        run.gpu, run.precision = None if cfg.target.proxy == "local" else cfg.target.gpu, precision_of(cfg)
        run.num_gpus, run.seq_length = cfg.target.num_gpus, cfg.model.seq_length
        run.global_batch_size = cfg.train.global_batch_size
    given = {"world_size": run.num_gpus, "seq_length": run.seq_length}
    for setting, key in SIZES.items():
        stated, expected = history.whole(setting), cfg.get(key) if cfg else given.get(setting)
        if stated and (expected or cfg) and stated != expected:
            run.contradictions[key] = f"{key} is {stated} in the log, not {expected}"
    run.num_gpus = history.whole("world_size") or run.num_gpus
    run.seq_length = history.whole("seq_length") or run.seq_length
    run.global_batch_size = history.whole("global_batch_size") or run.global_batch_size
    if folder:
        run.folder = folder.path
        _add_environment(run, folder)
        run.series = _finer(run, folder) or run.series
    run.since = max(run.since, _last_other_batch(run.series))
    return run


def _at_batch(cfg: ConfigContainer, last_batch: int | None) -> ConfigContainer:
    """A run that ends within its ramp is judged at the batch that it reached."""
    if last_batch is None or last_batch not in BatchSchedule.of(cfg).sizes[:-1]:
        return cfg
    cfg = cfg.copy()
    cfg.train.update(global_batch_size=last_batch, rampup_batch_size=None)
    return cfg


def _last_other_batch(series: list[list[Point]]) -> int:
    points = [point for points in series for point in points if point.batch]
    return next((point.step for point in reversed(points) if point.batch != points[-1].batch), 0)


def _last_change(history: History) -> int:
    pairs = itertools.pairwise(attempt for attempt in history.attempts if attempt.points)
    return next((history.start_of(later) or 0 for first, later in reversed([*pairs]) if first.changes_to(later)), 0)


def _add_environment(run: Run, folder: RunFolder) -> None:
    if (found := folder.environment) is None:
        return
    sections = {"versions": found["versions"], "gpu": found["gpu"], "env_vars": found["environment"]}
    values = {f"{section}.{name}": str(value) for section, part in sections.items() for name, value in part.items()}
    run.hosts, run.environment = found["hosts"], masked(values)
    words = set(re.findall(r"\w+", run.environment.get("gpu.name", "").lower()))
    on_rubin = run.gpu == "vrnvl72" and run.environment.get("gpu.capability") == "[10, 7]"
    run.gpu = run.gpu if on_rubin else next((gpu for gpu in GPUS if gpu in words), None)
    run.container = run.container or run.environment.get("env_vars.NEMO_VERSION")


def _finer(run: Run, folder: RunFolder) -> list[list[Point]] | None:
    """Each step's own time, where the log has means. The log stands if the metrics do not reach its last step."""
    if not (folder.path / METRICS).exists() or not run.series:
        return None
    steps, launch, last = History(), None, run.series[0][0].step - run.series[0][0].count
    for start, point in folder.steps():
        if point.step != last + 1:
            return None
        if launch not in (None, start):
            steps.attempts.append(Attempt())
        steps.add(point)
        launch, last = start, point.step
    return [attempt.points for attempt in steps.attempts] if last >= run.series[-1][-1].step else None
