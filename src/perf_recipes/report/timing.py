"""The steady step time: which steps count, and how much they vary."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from perf_recipes.report.history import History, Point

WARM_UP_STEPS = 5
_STALL_SIGMAS, _MOST_STALLS = 6, 0.1


@dataclass(frozen=True, slots=True)
class Timing:
    """The steps that the run kept, in order, sorted into three kinds."""

    warm_up: list[Point]
    steady: list[Point]
    stalls: list[Point]
    median_s: float
    sigma_s: float
    """A standard deviation that outliers do not move."""
    settled: bool
    """False when the run was too short for all its warm-up to be left out."""

    @property
    def counted(self) -> list[Point]:
        """What the step time is the mean of. Stalls on more than a tenth of the lines are the run's pace."""
        return self.after_warm_up if len(self.stalls) > max(_MOST_STALLS * len(self.steady), 1) else self.steady

    @property
    def after_warm_up(self) -> list[Point]:
        return sorted(self.steady + self.stalls, key=lambda point: point.step)

    def is_stall(self, point: Point) -> bool:
        """Whether it lost over half a step's time, and over 5%, and more than the spread explains."""
        return _is_stall(point, self.median_s, self.sigma_s)

    def percentile(self, share: float) -> float:
        times = sorted(point.seconds for point in self.steady + self.stalls)
        return times[round(share * (len(times) - 1))]


def mean_s(points: Sequence[Point]) -> float:
    return sum(point.total_s for point in points) / steps_in(points)


def steps_in(points: Sequence[Point]) -> int:
    return sum(point.count for point in points)


def kept_series(history: History) -> list[list[Point]]:
    """For each launch, its lines whose steps were not all taken again."""
    pairs = zip(history.attempts, history.kept_until(), strict=True)
    series = [[point for point in attempt.points if point.step - point.count < limit] for attempt, limit in pairs]
    return [points for points in series if points] or [a.points for a in history.attempts if a.points][-1:]


def measure(series: Sequence[Sequence[Point]], warm_up_steps: int = WARM_UP_STEPS) -> Timing | None:
    """Warm-up is the first steps of each launch, and any slow ones straight after them."""
    if not series:
        return None
    cuts = [sum(p.step - p.count < _start(points) + warm_up_steps for p in points) for points in series]
    settled = any(cut < len(points) for cut, points in zip(cuts, series, strict=True))
    if not settled:
        cuts = [int(max(map(len, series)) > 1)] * len(series)
    times = [point.seconds for cut, points in zip(cuts, series, strict=True) for point in points[cut:]]
    median = statistics.median_low(times)
    sigma = 1.4826 * statistics.median(abs(seconds - median) for seconds in times)
    timing = Timing([], [], [], median, sigma, settled)
    for cut, points in zip(cuts, series, strict=True):
        limit = min(len(points), cut + warm_up_steps)
        while 0 < cut < limit and timing.is_stall(points[cut - 1]) and timing.is_stall(points[cut]):
            cut += 1
        timing.warm_up.extend(points[:cut])
        for point in points[cut:]:
            (timing.stalls if timing.is_stall(point) else timing.steady).append(point)
    return timing


def _start(points: Sequence[Point]) -> int:
    return points[0].step - points[0].count


def _is_stall(point: Point, median: float, sigma: float) -> bool:
    return point.seconds - median > max(median / 2 / point.count, median / 20, _STALL_SIGMAS * sigma)
