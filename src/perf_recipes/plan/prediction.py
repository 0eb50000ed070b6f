"""The prediction for one config: its memory, its step time, and how far to trust them."""

from dataclasses import asdict, dataclass
from typing import Any

from perf_recipes.checks import Problem, check
from perf_recipes.config import ConfigContainer
from perf_recipes.errors import ConfigError
from perf_recipes.memory.estimate import MemoryEstimate, memory_of
from perf_recipes.model.spec import ModelSpec, flops_per_token
from perf_recipes.plan.calibration import Calibration
from perf_recipes.plan.evidence import outside_evidence
from perf_recipes.plan.hardware import hardware_of
from perf_recipes.plan.pricing import CostModel, block_seconds, fitted, stage_seconds, step_parts
from perf_recipes.plan.workload import UNSOUND, workload_of
from perf_recipes.resolve.stages import Subject, resolved

FORMAT_VERSION = 1


@dataclass(frozen=True, slots=True)
class Plan:
    """Every figure is a prediction."""

    config: ConfigContainer
    memory: MemoryEstimate
    parts_s: dict[str, float]
    """The step on the average GPU, under the names of `pricing.PARTS`."""
    stages_s: tuple[float, ...]
    """Each pipeline stage's time for one microbatch, forward and backward."""
    spread: float
    """The fraction by which the step time may be off."""
    time_caveats: tuple[str, ...]
    warnings: tuple[str, ...] = ()
    """What `check` says, a refusal for memory included."""
    calibration: Calibration | None = None

    @property
    def fits(self) -> bool:
        """Whether `memory.verdict` is a plain yes."""
        return self.memory.fits

    @property
    def caveats(self) -> tuple[str, ...]:
        """Where the step time, and then the memory, lie outside the evidence."""
        return self.time_caveats + self.memory.caveats

    @property
    def headroom_gib(self) -> float | None:
        """What the fullest GPU is expected to have free."""
        return None if self.memory.capacity_gib is None else self.memory.capacity_gib - self.memory.peak_used_gib

    @property
    def step_s(self) -> float:
        """The likeliest step time."""
        return sum(self.parts_s.values())

    @property
    def step_range_s(self) -> tuple[float, float]:
        """The shortest and the longest that would be no surprise."""
        return self.step_s / (1 + self.spread), self.step_s * (1 + self.spread)

    @property
    def tokens_per_s_per_gpu(self) -> float:
        """At the likeliest step time."""
        cfg = self.config
        return cfg.train.global_batch_size * cfg.model.seq_length / (self.step_s * cfg.target.num_gpus)

    @property
    def tflops_per_gpu(self) -> float:
        """Model TFLOP/s, as `report` counts them."""
        return self.tokens_per_s_per_gpu * flops_per_token(self.config) / 1e12

    def to_json(self) -> dict[str, Any]:
        """What `plan --json` prints."""
        target, calibration = self.config.target, self.calibration
        return {
            "version": FORMAT_VERSION,
            "source": "predicted",
            "recipe": target.recipe,
            "gpu": target.gpu,
            "num_gpus": target.num_gpus,
            "fits": self.fits,
            "verdict": self.memory.verdict,
            "peak_allocated_gib": self.memory.peak_allocated_gib,
            "peak_reserved_gib": self.memory.peak_reserved_gib,
            "needed_gib": self.memory.needed_gib,
            "capacity_gib": self.memory.capacity_gib,
            "headroom_gib": self.headroom_gib,
            "step_s": self.step_s,
            "step_range_s": list(self.step_range_s),
            "tokens_per_s_per_gpu": self.tokens_per_s_per_gpu,
            "tflops_per_gpu": self.tflops_per_gpu,
            "time_s": self.parts_s,
            "ranks": [asdict(rank) for rank in self.memory.ranks],
            "caveats": list(self.caveats),
            "warnings": list(self.warnings),
            "calibration": calibration and asdict(calibration) | {"runs": list(calibration.runs)},
        }


def plan(resolution: Subject, calibration: Calibration | None = None) -> Plan:
    """Predict a config's memory and step time. One that is too large has a plan too, which says that it does not fit.

    Args:
        resolution: A config, or anything else that `resolve` takes or returns. It is left alone.
        calibration: What `calibrate` made of your own runs.

    Raises:
        ConfigError: `check` refuses the config for anything but memory, or it names no GPU.
    """
    resolution = resolved(resolution)
    findings = check(resolution, ask_megatron=False)
    forced = [problem for problem in findings.warnings if problem.rule in UNSOUND]
    if refused := [problem for problem in findings.errors if not is_about_memory(problem)] + forced:
        raise ConfigError("\n".join(p.message for p in refused), [key for p in refused for key in p.keys])
    return predict(resolution.config, calibration, tuple(p.message for p in findings.errors + findings.warnings))


def is_about_memory(problem: Problem) -> bool:
    """Whether it is `check`'s verdict on the fit."""
    return "memory" in problem.rule


def predict(cfg: ConfigContainer, calibration: Calibration | None = None, warnings: tuple[str, ...] = ()) -> Plan:
    """The plan of a config that is known to be sound."""
    hardware, spec = calibration.hardware_for(cfg) if calibration else hardware_of(cfg), ModelSpec(cfg)
    workload, costs, memory = workload_of(spec, hardware), CostModel(hardware), memory_of(spec)
    parts = {name: max(seconds, 0.0) for name, seconds in step_parts(workload, costs).items()}
    stages, usual_s = stage_seconds(workload, block_seconds(workload, costs)), sum(parts.values())
    if calibration:
        parts, memory = calibration.times(parts), calibration.memory(memory)
    stages_s = tuple(seconds * sum(parts.values()) / usual_s for seconds in stages)
    doubts = tuple(outside_evidence(spec, calibrated=calibration is not None))
    return Plan(cfg, memory, parts, stages_s, fitted()["spread"] * (2 if doubts else 1), doubts, warnings, calibration)
