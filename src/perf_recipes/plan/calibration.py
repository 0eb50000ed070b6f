"""Fitting the step time and the memory to the user's own runs."""

import itertools
import math
import os
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from perf_recipes.checks import check
from perf_recipes.config import ConfigContainer
from perf_recipes.errors import ConfigError
from perf_recipes.memory.estimate import MemoryEstimate, memory_of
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
_RESOURCES = {
    "matmul": ("matmuls", "attention"),
    "memory": ("memory_bound", "optimizer", "offload"),
    "host": ("host",),
    "network": ("tp", "cp", "ep", "pp", "dp"),
}
"""The parts of a step that each one's speed sets. Bubbles and waits for slow ranks follow the rest."""
_RIDGE = (0.02 / 0.5) ** 2
"""A run's time is taken to be good to 2%, and one resource's factor to be within about 50% of the others'."""


@dataclass(frozen=True, slots=True)
class Calibration:
    """Each factor is measured over predicted."""

    scale: float
    """Of the step time: the geometric mean of the runs."""
    system: str
    """A GPU's name, or "cpu"."""
    runs: tuple[str, ...]
    factors: Mapping[str, float] = field(default_factory=dict, hash=False)
    """Of the time that each resource takes. Runs that lean on them alike leave them all at `scale`."""
    allocated: float = 1
    reserved: float = 1
    """Of memory. Each is the largest among the runs that measured it on a GPU."""

    def times(self, parts_s: Mapping[str, float]) -> dict[str, float]:
        """A predicted step's parts, calibrated."""
        own = {part: self.factors.get(name, self.scale) for name, parts in _RESOURCES.items() for part in parts}
        mean = sum(share * self.factors.get(name, self.scale) for name, share in _shares(parts_s).items())
        return {part: seconds * own.get(part, mean) for part, seconds in parts_s.items()}

    def memory(self, estimate: MemoryEstimate) -> MemoryEstimate:
        """An estimate, calibrated."""
        scaled = ("weights_gib", "gradients_gib", "optimizer_gib", "activations_gib", "buffers_gib", "allocated_gib")
        ranks = []
        for rank in estimate.ranks:
            sizes = {name: getattr(rank, name) * self.allocated for name in scaled}
            reserved = max(rank.reserved_gib * self.reserved, sizes["allocated_gib"])
            ranks.append(replace(rank, reserved_gib=reserved, **sizes))
        return replace(estimate, ranks=tuple(ranks))

    def hardware_for(self, cfg: ConfigContainer) -> Hardware:
        """Raises `ConfigError` if the runs say nothing about the config's system."""
        is_here = cfg.target.proxy == "local" or (cfg.target.gpu is None and cfg.target.backend == "portable")
        if self.system != cfg.target.gpu and not is_here:
            fix = "Add --proxy local, or use a run" if self.system == CPU else "Use a run"
            message = f"{self.runs[0]} ran on {self.system}, so it cannot calibrate predictions for {cfg.target.gpu}."
            raise ConfigError(f"{message} {fix} on {cfg.target.gpu}.", _FLAG)
        return hardware_of(cfg, self.system)


def calibrate(runs: Folder | Iterable[Folder]) -> Calibration:
    """Compare run folders, all from one kind of system, with what would have been predicted for them."""
    folders = [Path(run) for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    ratios, shares, systems, allocated, reserved = [], [], set(), [], []
    for folder in folders:
        if not (folder / CONFIG).is_file():
            message = f"{folder} is not a run directory: it has no {CONFIG}. Pass the --out directory of a run."
            raise ConfigError(message, _FLAG)
        cfg = (run := RunFolder(folder)).stretches[-1].config
        if refused := [p for p in check(Resolution(cfg, saved=True), ask_megatron=False).errors if p.rule in UNSOUND]:
            raise ConfigError(f"{folder} has an invalid config. {refused[0].message}", _FLAG)
        hardware = hardware_of(cfg, _system(run, cfg))
        parts = step_parts(workload_of(spec := ModelSpec(cfg), hardware), CostModel(hardware))
        ratios.append(measured_step_s(run) / sum(parts.values()))
        shares.append(_shares(parts))
        systems.add(hardware.name)
        if hardware.name != CPU and (peaks := run.peak_memory_gib()):  # A CPU's figure includes Python itself.
            allocated.append(peaks[0] / (estimate := memory_of(spec)).peak_allocated_gib)
            reserved.append(peaks[1] / estimate.peak_reserved_gib if peaks[1] else allocated[-1])
    if len(systems) != 1:
        found = f"The runs are from {' and '.join(sorted(systems))}" if systems else "No run was named"
        raise ConfigError(f"{found}. Calibrate with runs from one kind of system.", _FLAG)
    scale, memory = statistics.geometric_mean(ratios), (max(allocated, default=1), max(reserved, default=1))
    return Calibration(scale, systems.pop(), tuple(map(str, folders)), _factors(shares, ratios), *memory)


def _shares(parts_s: Mapping[str, float]) -> dict[str, float]:
    seconds = {name: sum(max(parts_s[part], 0) for part in parts) for name, parts in _RESOURCES.items()}
    return {name: own / sum(seconds.values()) for name, own in seconds.items()}


def _factors(shares: Sequence[Mapping[str, float]], ratios: Sequence[float]) -> dict[str, float]:
    """Ridge regression of the runs' log errors, by coordinate descent. Each factor is drawn to the mean of all."""
    logs = dict.fromkeys(_RESOURCES, statistics.fmean(map(math.log, ratios)))
    for name in [*_RESOURCES] * 2000:
        gradient, curvature = _RIDGE * (logs[name] - statistics.fmean(logs.values())), _RIDGE
        for own, ratio in zip(shares, ratios, strict=True):
            predicted = sum(share * math.exp(logs[each]) for each, share in own.items())
            slope = own[name] * math.exp(logs[name]) / predicted
            gradient, curvature = gradient + slope * math.log(predicted / ratio), curvature + slope**2
        logs[name] -= max(min(gradient / curvature, 0.5), -0.5)
    return {name: math.exp(value) for name, value in logs.items()}


def measured_step_s(folder: RunFolder) -> float:
    """The step time that `report` gives."""
    after, cfg = folder.stretches[-1]
    launches = itertools.groupby((step for step in folder.steps() if step[1].step > after), lambda step: step[0])
    series = [[point for _, point in steps] for _, steps in launches]
    if (count := sum(map(len, series))) < _FEWEST_STEPS or not (timing := measure(series, warm_up_steps(cfg))):
        message = f"{folder.path / METRICS} has {count} timed steps, too few to measure step time."
        raise ConfigError(f"{message} Run {2 * warm_up_steps(cfg)} steps or more.", _FLAG)
    return timing.step_s


def _system(folder: RunFolder, cfg: ConfigContainer) -> str | None:
    """A portable run is on CPUs unless its folder names a GPU. Any other is on the config's GPU."""
    if cfg.target.backend != "portable":
        return cfg.target.gpu
    on_gpu = folder.environment["gpu"] if folder.environment else cfg.target.proxy != "local"
    return (cfg.target.gpu or "h100") if on_gpu else CPU
