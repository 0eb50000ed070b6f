"""The steady step time: which steps count, and how much they vary."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from perf_recipes.config import ConfigContainer

WARM_UP_STEPS = 5
_STALL_SIGMAS, _MOST_STALLS = 6, 0.1


@dataclass(slots=True)
class Point:
    """The means over `count` steps that end with `step`: one logged line, or several that were merged."""

    step: int
    count: int
    seconds: float
    loss: float | None = None
    tflops: float | None = None
    time: float | None = None
    lines: int = 1
    batch: float | None = None
    """The global batch, where it is known."""

    @property
    def total_s(self) -> float:
        return self.seconds * self.count

    def absorb(self, later: "Point") -> None:
        total_s = self.total_s + later.total_s
        if self.tflops is not None and later.tflops is not None:
            self.tflops = (self.tflops * self.total_s + later.tflops * later.total_s) / total_s
        if self.batch and later.batch and self.batch != later.batch:
            self.batch = (self.batch * self.count + later.batch * later.count) / (self.count + later.count)
        self.count += later.count
        self.lines += later.lines
        self.step, self.seconds, self.loss, self.time = later.step, total_s / self.count, later.loss, later.time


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
    def step_s(self) -> float:
        """The run's step time."""
        return mean_s(self.counted)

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


def mean_batch(points: Sequence[Point]) -> float | None:
    """`None` unless each of them has one."""
    if not all(point.batch for point in points):
        return None
    return sum((point.batch or 0) * point.count for point in points) / steps_in(points)


def steps_in(points: Sequence[Point]) -> int:
    return sum(point.count for point in points)


def warm_up_steps(cfg: ConfigContainer | None) -> int:
    """CUDA graphs are captured on the step after their own warm-up, and first replayed on the next."""
    graphs = cfg.model.cuda_graph_warmup_steps + 2 if cfg and cfg.model.cuda_graph_impl != "none" else 0
    return max(WARM_UP_STEPS, graphs)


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
