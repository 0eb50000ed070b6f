"""Whether a run is slower than a baseline by more than their noise."""

import math
import statistics
from dataclasses import dataclass

from perf_recipes.config import flops_per_token
from perf_recipes.report.inputs import Run
from perf_recipes.results.timing import Point, Timing, mean_s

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
    """The clearer of two slowdowns: with stalls, and without, since one stall is noise enough to hide anything."""
    (first, before), (second, after) = baseline, other
    if not (before and after and before.settled and after.settled):
        return Change(tolerance, why_not="both runs need steps after warm-up")
    if min(len(before.counted), len(after.counted)) < _FEWEST:
        return Change(tolerance, why_not=f"both runs need at least {_FEWEST} logged steps after warm-up")
    if first.config and second.config and flops_per_token(first.config) != flops_per_token(second.config):
        return Change(tolerance, why_not="their models or sequence lengths differ")
    for name in ("num_layers", "hidden_size", "num_experts", "seq_length"):
        if len({run.history.whole(name) for run in (first, second)} - {None}) > 1:
            return Change(tolerance, why_not=f"their {name} differs")
    scale = 1.0
    if first.global_batch_size and second.global_batch_size:
        scale *= first.global_batch_size / second.global_batch_size
    if first.num_gpus and second.num_gpus:
        scale *= second.num_gpus / first.num_gpus
    elif first.global_batch_size != second.global_batch_size:
        return Change(tolerance, why_not="their global batches differ, and the number of GPUs is not known")
    pairs = (before.counted, after.counted), (before.after_warm_up, after.after_warm_up)
    return Change(tolerance, *max((_slowdown(*pair, scale) for pair in pairs), key=lambda found: found[0] - found[1]))


def _slowdown(before: list[Point], after: list[Point], scale: float) -> tuple[float, float]:
    """And its noise. Neighbouring steps are alike, so that is judged from the means of ten stretches of each run."""
    ratio, batches = scale * mean_s(after) / mean_s(before), min(len(before), len(after), _BATCHES)
    return ratio - 1, _T_99[batches] * math.hypot(_error(before), ratio * _error(after))


def _error(points: list[Point]) -> float:
    """The mean's relative standard error."""
    count = min(len(points), _BATCHES)
    means = [mean_s(points[n * len(points) // count : (n + 1) * len(points) // count]) for n in range(count)]
    return statistics.stdev(means) / math.sqrt(count) / statistics.fmean(means)
