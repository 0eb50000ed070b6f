"""Fitting the step time to the user's own runs."""

import itertools
import os
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from perf_recipes.checks import check
from perf_recipes.config import ConfigContainer
from perf_recipes.errors import ConfigError
from perf_recipes.model.spec import ModelSpec
from perf_recipes.plan.hardware import CPU, Hardware, hardware_of
from perf_recipes.plan.pricing import CostModel, step_parts
from perf_recipes.plan.workload import UNSOUND, workload_of
from perf_recipes.resolve import Resolution
from perf_recipes.results.folder import CONFIG, METRICS, RunFolder
from perf_recipes.results.timing import measure, warm_up_steps

Folder = str | os.PathLike[str]
_FLAG = ["--calibrate"]
_FEWEST_STEPS = 3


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
        if not (folder / CONFIG).is_file():
            message = f"{folder} is not a run folder: it has no {CONFIG}. Name the --out of a run."
            raise ConfigError(message, _FLAG)
        cfg = (run := RunFolder(folder)).stretches[-1].config
        if refused := [p for p in check(Resolution(cfg, saved=True)).errors if p.rule in UNSOUND]:
            raise ConfigError(f"{folder} has a config that cannot have run. {refused[0].message}", _FLAG)
        hardware = hardware_of(cfg, _system(run, cfg))
        predicted = sum(step_parts(workload_of(ModelSpec(cfg), hardware), CostModel(hardware)).values())
        ratios.append(measured_step_s(run) / predicted)
        systems.add(hardware.name)
    if len(systems) != 1:
        found = f"The runs are from {' and '.join(sorted(systems))}" if systems else "No run was named"
        raise ConfigError(f"{found}. Calibrate with runs from one kind of system.", _FLAG)
    return Calibration(statistics.geometric_mean(ratios), systems.pop(), tuple(map(str, folders)))


def measured_step_s(folder: RunFolder) -> float:
    """The step time that `report` gives."""
    after, cfg = folder.stretches[-1]
    launches = itertools.groupby((step for step in folder.steps() if step[1].step > after), lambda step: step[0])
    series = [[point for _, point in steps] for _, steps in launches]
    if (count := sum(map(len, series))) < _FEWEST_STEPS or not (timing := measure(series, warm_up_steps(cfg))):
        message = f"{folder.path / METRICS} has {count} timed steps, too few for a step time."
        raise ConfigError(f"{message} Run {2 * warm_up_steps(cfg)} or more.", _FLAG)
    return timing.step_s


def _system(folder: RunFolder, cfg: ConfigContainer) -> str | None:
    """A portable run is on CPUs unless its folder names a GPU. Any other is on the config's GPU."""
    if cfg.target.backend != "portable":
        return cfg.target.gpu
    on_gpu = folder.environment["gpu"] if folder.environment else cfg.target.proxy != "local"
    return (cfg.target.gpu or "h100") if on_gpu else CPU
