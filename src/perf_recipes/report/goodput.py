"""Where a run's time went."""

import bisect
import itertools
from dataclasses import dataclass, fields

from perf_recipes.report.history import Attempt, History
from perf_recipes.results.timing import Point, Timing, measure


@dataclass(slots=True)
class TimeSpent:
    """Seconds, which add up to the run's wall time."""

    training: float = 0.0
    """Steps that were kept, without what warm-up and stalls added to them."""
    start_up: float = 0.0
    saves: float = 0.0
    redone: float = 0.0
    stalls: float = 0.0
    down: float = 0.0
    """From a failed launch's last line to the next launch's first."""
    other: float = 0.0
    """Evaluation, logging and shutting down."""

    @property
    def wall(self) -> float:
        return float(sum(getattr(self, field.name) for field in fields(self)))

    @property
    def goodput(self) -> float:
        return self.training / self.wall


def time_spent(history: History, warm_up_steps: int, *, alike: bool) -> TimeSpent | None:
    """`None` unless the log's clock runs forward, with no hole. Unless `alike`, each launch has its own pace."""
    timing, points = measure(history.kept_series(), warm_up_steps), list(history.points)
    times = [point.time for point in points if point.time is not None]
    if timing is None or len(times) < len(points) or any(b < a for a, b in itertools.pairwise(times)):
        return None
    if any(first > points[0].step for first, _ in history.missing):
        return None
    spent = TimeSpent()
    tick = 1.0 if all(time == int(time) for time in times) else 0.1
    before: Attempt | None = None
    for attempt, limit in zip(history.attempts, history.kept_until(), strict=True):
        if (began := _began(attempt)) is None or attempt.ended is None:
            continue
        if before and before.ended and not (before.stopped or (before.done and not before.failure)):
            spent.down += max(began - before.ended, 0)
        if attempt.points:
            pace = timing if alike else measure([attempt.points], warm_up_steps) or timing
            warm_up = {id(point) for point in pace.warm_up}
            _Ledger(spent, attempt, pace, tick).fill(began, limit, warm_up, last=attempt is history.attempts[-1])
        else:
            spent.start_up += attempt.ended - began
        before = attempt
    spent.other = max(spent.other, 0)  # whole-second times can leave it just under
    return spent


def time_to_first_step(history: History, timing: Timing | None) -> float | None:
    """From the first time of the first launch that took a step. Later steps on its line are taken at the usual pace."""
    attempt = next((attempt for attempt in history.attempts if attempt.points), None)
    if not (timing and attempt and attempt.began and shows_start(attempt)) or (first := attempt.points[0]).time is None:
        return None
    return max(first.time - attempt.began - (first.count - 1) * min(first.seconds, timing.median_s), 0)


def shows_start(attempt: Attempt) -> bool:
    """Whether the log has a time from before the first step."""
    first = attempt.points[0].time if attempt.points else None
    return attempt.began is not None and (first is None or attempt.began < first)


def _began(attempt: Attempt) -> float | None:
    if not attempt.points or (first := attempt.points[0]).time is None:
        return attempt.began
    return min(attempt.began or first.time, first.time - first.total_s)


def _pace_by_batch(points: list[Point]) -> dict[float | None, Timing]:
    """A larger batch takes longer, and is no stall."""
    groups = itertools.groupby(points, lambda point: point.batch)
    return {batch: pace for batch, group in groups if (pace := measure([list(group)], 0))}


class _Ledger:
    """Shares out the time of one launch that took steps."""

    def __init__(self, spent: TimeSpent, attempt: Attempt, timing: Timing, tick: float) -> None:
        self._spent, self._attempt, self._timing = spent, attempt, timing
        self._paces = _pace_by_batch(attempt.points) if attempt.ramps else {}
        self._noticeable = max(timing.median_s, 2 * tick)
        self._saves = sorted(attempt.saves, key=lambda save: save.step)
        self._save_steps, self._evaluated = [save.step for save in self._saves], sorted(attempt.evaluated)

    def fill(self, clock: float, limit: float, warm_up: set[int], *, last: bool) -> None:
        spent, timing, attempt = self._spent, self._timing, self._attempt
        for point in attempt.points:
            assert point.time is not None
            timing = self._paces.get(point.batch, self._timing)
            warming = id(point) in warm_up or point is attempt.points[0]
            slow = warming or timing.is_stall(point)
            work = min(point.seconds, timing.median_s) * point.count if slow else point.total_s
            kept = min(max(limit - (point.step - point.count), 0) / point.count, 1)
            spent.training += work * kept
            spent.redone += work * (1 - kept)
            self._share(point, point.time - clock - work, point.total_s - work, warming)
            clock = point.time
        tail, step = (attempt.ended or clock) - clock, attempt.points[-1].step
        unlogged = min(tail, (limit - step) * timing.median_s) if step < limit < float("inf") else 0
        broke = bool(attempt.failure) or not (last or attempt.stopped or attempt.done)
        saving = 0.0
        for save in self._saves[bisect.bisect_left(self._save_steps, step) :]:
            whole = save.ended - save.began if save.ended and save.began and not broke else 0
            saving += max(whole, save.blocking_s or 0)
        saving = min(saving, tail - unlogged)
        spent.training += unlogged
        spent.saves += saving
        if broke:
            spent.stalls += tail - unlogged - saving
        else:
            spent.other += tail - unlogged - saving

    def _share(self, point: Point, lost: float, inside: float, warming: bool) -> None:
        """`lost` is the time since the line before that was not work, and `inside` its part in the step time."""
        spent, span = self._spent, (point.step - point.count, point.step)
        saves = self._saves[slice(*(bisect.bisect_left(self._save_steps, step) for step in span))]
        if saves:  # a log that does not time its saves leaves them as the gap
            known = [save.blocking_s for save in saves if save.blocking_s is not None]
            saving = min(sum(known), max(lost, 0)) if len(known) == len(saves) else max(lost, 0)
            spent.saves += saving
            lost -= saving
            inside = min(inside, max(lost, 0))
        if point is self._attempt.points[0]:
            spent.start_up += lost
            return
        if warming:
            spent.start_up += inside
        else:
            spent.stalls += inside
        first, end = (bisect.bisect_left(self._evaluated, step) for step in span)
        if lost - inside > self._noticeable and first == end:
            spent.stalls += lost - inside
        else:
            spent.other += lost - inside
