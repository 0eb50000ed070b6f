"""A run against what `plan` would have predicted for its config."""

from dataclasses import dataclass

from perf_recipes.errors import ConfigError
from perf_recipes.plan import plan
from perf_recipes.report.inputs import Run


@dataclass(frozen=True, slots=True)
class Expectation:
    """Either the predicted step time with its range, or why there is none."""

    why_not: str | None = None
    step_s: float | None = None
    step_range_s: tuple[float, float] | None = None
    ratio: float | None = None
    """The measured step time over the predicted one."""
    caveats: tuple[str, ...] = ()


def expect(run: Run, measured_s: float | None) -> Expectation:
    """Only for a run on the GPUs that its config names."""
    if (cfg := run.config) is None:
        return Expectation("give --recipe")
    if run.contradictions:
        return Expectation("the log contradicts the config")
    if cfg.target.proxy == "local":
        return Expectation("this machine's speed is not known; plan --calibrate learns it from this run")
    if run.gpu is None or run.gpu != cfg.target.gpu:
        return Expectation("it did not run on the GPU that its config names")
    try:
        found = plan(cfg)
    except ConfigError:
        return Expectation("check refuses its config")
    ratio = measured_s / found.step_s if measured_s else None
    return Expectation(None, found.step_s, found.step_range_s, ratio, found.time_caveats)
