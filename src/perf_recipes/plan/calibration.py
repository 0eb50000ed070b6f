"""Fitting the step time to the user's own runs."""

import json
import math
import os
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from perf_recipes.checks import check
from perf_recipes.config import ConfigContainer, load_config
from perf_recipes.errors import ConfigError
from perf_recipes.plan.hardware import CPU, Hardware, hardware_of
from perf_recipes.plan.pricing import Prices, step_parts
from perf_recipes.plan.workload import UNSOUND, workload_of
from perf_recipes.resolve import Resolution
from perf_recipes.runtime import run_folder

Folder = str | os.PathLike[str]
_FLAG = ["--calibrate"]
_WARM_UP_STEPS, _FEWEST_STEPS = 5, 3


@dataclass(frozen=True, slots=True)
class Calibration:
    """One factor on every part of the step time, which is all that a run's time can tell."""

    scale: float
    """Measured over predicted: the geometric mean of the runs."""
    system: str
    """A GPU's name, or "cpu"."""
    runs: tuple[str, ...]

    def hardware_for(self, cfg: ConfigContainer) -> Hardware:
        """Raises `ConfigError` if the runs say nothing about the config's system."""
        is_here = cfg.target.proxy == "local" or (cfg.target.gpu is None and cfg.target.backend == "portable")
        if self.system != cfg.target.gpu and not is_here:
            fix = "Add --proxy local, or give a run" if self.system == CPU else "Give a run"
            message = f"{self.runs[0]} ran on {self.system}, which says nothing of {cfg.target.gpu}'s speed."
            raise ConfigError(f"{message} {fix} on {cfg.target.gpu}.", _FLAG)
        return hardware_of(cfg, self.system)


def calibrate(runs: Folder | Iterable[Folder]) -> Calibration:
    """Compare run folders, all from one kind of system, with what would have been predicted for them."""
    folders = [Path(run) for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    ratios, systems = [], set()
    for folder in folders:
        if not (folder / run_folder.CONFIG).is_file():
            message = f"{folder} is not a run folder: it has no {run_folder.CONFIG}. Name the --out of a run."
            raise ConfigError(message, _FLAG)
        cfg = load_config(folder / run_folder.CONFIG)
        if refused := [p for p in check(Resolution(cfg, saved=True)).errors if p.rule in UNSOUND]:
            raise ConfigError(f"{folder} has a config that cannot have run. {refused[0].message}", _FLAG)
        hardware = hardware_of(cfg, _system(folder, cfg))
        predicted = sum(step_parts(workload_of(cfg, hardware), Prices(hardware)).values())
        ratios.append(measured_step_s(folder, cfg) / predicted)
        systems.add(hardware.name)
    if len(systems) != 1:
        found = f"The runs are from {' and '.join(sorted(systems))}" if systems else "No run was named"
        raise ConfigError(f"{found}. Calibrate with runs from one kind of system.", _FLAG)
    return Calibration(statistics.geometric_mean(ratios), systems.pop(), tuple(map(str, folders)))


def warm_up_steps(cfg: ConfigContainer) -> int:
    """The steps that are not yet at the run's pace, with those that capture CUDA graphs."""
    return max(_WARM_UP_STEPS, cfg.model.cuda_graph_warmup_steps + 2 if cfg.model.cuda_graph_impl != "none" else 0)


def measured_step_s(folder: Path, cfg: ConfigContainer) -> float:
    """The median after warm-up, or of the later half of a run that is shorter than that."""
    path, times = folder / run_folder.METRICS, []
    try:
        lines = path.read_text(encoding="utf-8", errors="replace").splitlines()
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}. Name a run that took some steps.", _FLAG) from None
    for line in lines:
        try:
            row = json.loads(line)
            version, seconds = row.get("format_version", run_folder.METRICS_VERSION), float(row["step_s"])
        except (ValueError, KeyError, AttributeError, TypeError):
            break  # a kill cut the line short
        if version != run_folder.METRICS_VERSION:
            raise ConfigError(f"{path} has format version {version}, which is unknown. Upgrade perf-recipes.", _FLAG)
        times += [seconds] * (0 < seconds < math.inf)
    if len(times) < _FEWEST_STEPS:
        message = f"{path} has {len(times)} timed steps, too few for a step time. Run {2 * _WARM_UP_STEPS} or more."
        raise ConfigError(message, _FLAG)
    return statistics.median(times[min(warm_up_steps(cfg), len(times) // 2) :])


def _system(folder: Path, cfg: ConfigContainer) -> str | None:
    """A portable run is on CPUs unless its folder names a GPU. Any other is on the config's GPU."""
    if cfg.target.backend != "portable":
        return cfg.target.gpu
    try:
        on_gpu = json.loads((folder / run_folder.ENVIRONMENT).read_text(encoding="utf-8"))["gpu"] is not None
    except (OSError, ValueError, KeyError, TypeError):
        on_gpu = cfg.target.proxy != "local"
    return (cfg.target.gpu or "h100") if on_gpu else CPU
