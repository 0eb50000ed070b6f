"""A run against what `plan` would have predicted for its config."""

from dataclasses import dataclass

from perf_recipes.errors import ConfigError
from perf_recipes.plan import plan
from perf_recipes.report.inputs import Run


@dataclass(frozen=True, slots=True)
class Expectation:
    """The predicted step time with its range, or why there is none; and the fullest rank's predicted memory."""

    why_not: str | None = None
    step_s: float | None = None
    step_range_s: tuple[float, float] | None = None
    ratio: float | None = None
    """The measured step time over the predicted one."""
    caveats: tuple[str, ...] = ()
    peak_allocated_gib: float | None = None
    peak_reserved_gib: float | None = None
    parts_s: dict[str, float] | None = None
    """On the GPU that the config names, even if the run was on another."""


def expect(run: Run, measured_s: float | None) -> Expectation:
    """A step time only for a run on the GPUs that its config names."""
    if (cfg := run.config) is None:
        return Expectation("use --recipe")
    if run.contradictions:
        return Expectation("the log contradicts the config")
    why_not = None
    if cfg.target.proxy == "local":
        why_not = "this machine's speed is unknown; `plan --calibrate` can fit it from this run"
    elif run.gpu is None or run.gpu != cfg.target.gpu:
        why_not = "the run's GPU differs from the one in its config"
    try:
        found = plan(cfg)
    except ConfigError:
        return Expectation(why_not or "the config does not pass `perf-recipes check`")
    peaks = found.memory.peak_allocated_gib, found.memory.peak_reserved_gib
    if why_not:
        return Expectation(why_not, None, None, None, (), *peaks, found.parts_s)
    ratio = measured_s / found.step_s if measured_s else None
    return Expectation(None, found.step_s, found.step_range_s, ratio, found.time_caveats, *peaks, found.parts_s)
