"""Whether a run is slower than a baseline by more than their noise."""

import math
import statistics
from dataclasses import dataclass

from perf_recipes.config import flops_per_token
from perf_recipes.report.inputs import Run
from perf_recipes.report.timing import Timing, mean_s

_BATCHES, _FEWEST = 10, 3
_T_99 = {3: 6.965, 4: 4.541, 5: 3.747, 6: 3.365, 7: 3.143, 8: 2.998, 9: 2.896, 10: 2.821}
"""Student's t for a one-sided 99% bound, by the number of batches."""


@dataclass(frozen=True, slots=True)
class Change:
    """Fractions of the baseline's GPU time for a token. Where `why_not` is set, there are none."""

    tolerance: float
    slowdown: float | None = None
    noise: float | None = None
    why_not: str | None = None

    @property
    def regressed(self) -> bool:
        return self.slowdown is not None and self.slowdown - (self.noise or 0) > self.tolerance


def change_from(baseline: tuple[Run, Timing | None], other: tuple[Run, Timing | None], tolerance: float) -> Change:
    """Neighbouring steps are alike, so the noise is judged from the means of ten stretches of each run."""
    (first, before), (second, after) = baseline, other
    if not (before and after and before.settled and after.settled):
        return Change(tolerance, why_not="each needs steps after its warm-up")
    if (batches := min(len(before.counted), len(after.counted), _BATCHES)) < _FEWEST:
        return Change(tolerance, why_not=f"each needs {_FEWEST} step lines after its warm-up")
    if first.config and second.config and flops_per_token(first.config) != flops_per_token(second.config):
        return Change(tolerance, why_not="their models or sequence lengths differ")
    for name in ("num_layers", "hidden_size", "num_experts", "seq_length"):
        if len({run.history.whole(name) for run in (first, second)} - {None}) > 1:
            return Change(tolerance, why_not=f"their {name} differs")
    ratio = mean_s(after.counted) / mean_s(before.counted)
    if first.global_batch_size and second.global_batch_size:
        ratio *= first.global_batch_size / second.global_batch_size
    if first.num_gpus and second.num_gpus:
        ratio *= second.num_gpus / first.num_gpus
    elif first.global_batch_size != second.global_batch_size:
        return Change(tolerance, why_not="their global batches differ, and the number of GPUs is not known")
    return Change(tolerance, ratio - 1, ratio * _T_99[batches] * math.hypot(_error(before), _error(after)))


def _error(timing: Timing) -> float:
    """The mean's relative standard error."""
    points = timing.counted
    count = min(len(points), _BATCHES)
    means = [mean_s(points[n * len(points) // count : (n + 1) * len(points) // count]) for n in range(count)]
    return statistics.stdev(means) / math.sqrt(count) / statistics.fmean(means)
