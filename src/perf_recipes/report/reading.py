"""From a job's entries, in order, to its history."""

import collections
import itertools
from collections.abc import Iterator, Sequence

from perf_recipes.errors import ConfigError
from perf_recipes.logs import source_name
from perf_recipes.logs.failures import CONNECTION, NCCL_WARNING, UNKNOWN, Failure, nearer
from perf_recipes.logs.lines import Source
from perf_recipes.logs.prefixes import LearnedPrefixes
from perf_recipes.report.history import SIZES, Attempt, History, Memory, Save
from perf_recipes.report.ordering import in_order
from perf_recipes.report.scanning import A_FIGURE, OTHER_FORMATS, Entry, Event, Remark, Setting, scan
from perf_recipes.report.step_lines import StepLine
from perf_recipes.results.timing import Point

_MOST_ATTEMPTS, _MOST_EVENTS, _MOST_SETTINGS = 5000, 50_000, 2000
_TRAINING_BEGINS = "before the start of training step"
_FIRST_MARKERS = ("before initialize_megatron", "after megatron is initialized", _TRAINING_BEGINS)
_SKEW_S = 60
"""By which the clocks of the first and the last node may differ."""
_CONVERGED = 0.1
"""Under this loss, a gradient norm can round to 0."""


class NoTrainingError(ConfigError):
    """Nothing in the input is from a training run. It may still be the log of one of a job's pods."""


def read_history(sources: Sequence[Source], interval: int | None = None, ignore: Sequence[str] = ()) -> History:
    """Read one job's logs, from perf-recipes, Megatron-Bridge, Megatron-LM or a fork.

    Args:
        sources: Its files, in any order.
        interval: Its steps for each step line, if known.
        ignore: Lines that hold one of these texts are no errors.

    Raises:
        ConfigError: One cannot be read, or they are no such log.
    """
    more = f" with {len(sources) - 1} more" * (len(sources) > 1)
    reader, prefixes = _Reader(source_name(sources[0]) + more), LearnedPrefixes()

    def entries(source: Source) -> Iterator[Entry]:
        for entry in scan(source, prefixes, ignore):
            if more and isinstance(entry.what, Failure):
                entry.what.file = source_name(source)
            yield entry

    for entry, time in in_order(map(entries, sources)):
        reader.feed(entry, time)
    return reader.finish(interval)


class _Reader:
    def __init__(self, name: str) -> None:
        self._name, self._history = name, History()
        self._previous: StepLine | None = None
        self._swift_start = 0
        self._strides: collections.Counter[int] = collections.Counter()
        self._first_stride: dict[int, int] = {}
        self._recognized = self._start_due = self._in_root_cause = self._start_is_late = False
        self._start_lines: set[str] = set()
        self._events = self._steps_since_outage = 0
        self._outage: Failure | None = None
        self._tflops: float | None = None
        self._blamed_host: str | None = None

    @property
    def _attempt(self) -> Attempt:
        return self._history.attempts[-1]

    def feed(self, entry: Entry, time: float | None) -> None:
        history = self._history
        match entry.what:
            case StepLine() as line:
                self._step(line, time)
            case Event() as event:
                self._recognized |= event.kind not in ("root", "blamed", "finished", "stopped")
                self._apply(event, time)
                self._attempt.saw(time)
            case Failure() as failure:
                self._fail(failure)
                if failure.kind not in (UNKNOWN, NCCL_WARNING):
                    self._attempt.saw(time)
            case Setting(name, value):
                if name in SIZES:
                    self._attempt.sizes.setdefault(name, value)
                if not history.step_lines and len(history.settings) < _MOST_SETTINGS:
                    history.settings.setdefault(name, value)
            case Remark(kind, text):
                history.remarks.setdefault(kind, text)
            case Memory() as memory:
                history.memory = memory.joined(history.memory)

    def _step(self, line: StepLine, time: float | None) -> None:
        history, previous = self._history, self._previous
        if previous and (previous.step, previous.loss, previous.norm) == (line.step, line.loss, line.norm):
            return  # printed by two ranks, or two handlers
        if line.since_s is not None and line.seconds is None and line.loss is None:
            return  # an evaluation's
        history.unreadable += not line.seconds or (line.loss is None and not (line.skipped or line.not_finite))
        if not line.seconds:
            return
        if self._attempt.points and (line.step <= self._attempt.points[-1].step or line.total != self._attempt.total):
            self._restart()
        self._previous, attempt = line, self._attempt
        history.total_steps = attempt.total = line.total
        history.skipped += line.skipped
        history.loss_scaled |= line.loss_scaled
        if line.batch:
            attempt.sizes["global_batch_size"] = line.batch[:20]
        batch = _mean_batch(line, previous if attempt.points else None)
        attempt.ramps |= bool(batch and attempt.points and attempt.points[-1].batch not in (None, batch))
        if line.loss is not None and not line.skipped:
            if line.loss <= 0:
                history.zero_loss = history.zero_loss or line.step
            if line.norm == 0 and line.loss > _CONVERGED:
                history.zero_gradients = history.zero_gradients or line.step
        seconds = (
            line.seconds if line.since_s is None else self._own_seconds(line, previous if attempt.points else None)
        )
        self._place(Point(line.step, 0, seconds, line.loss, line.tflops or self._tflops, time, batch=batch))

    def _own_seconds(self, line: StepLine, previous: StepLine | None) -> float:
        """From the means of all steps so far."""
        mean, since_s = line.seconds or 0, line.since_s or 0
        if previous is None or previous.seconds is None:
            fresh = abs(since_s - mean * line.step) < max(2, since_s / 20)
            self._swift_start = 0 if fresh else line.step - max(round(since_s / mean), 1)
            return mean
        taken = mean * (line.step - self._swift_start) - previous.seconds * (previous.step - self._swift_start)
        return taken / (line.step - previous.step) if taken > 0 else mean

    def _place(self, point: Point) -> None:
        attempt, self._tflops, self._start_is_late = self._attempt, None, False
        if attempt.points:
            point.count = point.step - attempt.points[-1].step
            if point.count in self._strides or len(self._strides) < 1000:
                self._strides[point.count] += 1
                self._first_stride.setdefault(point.count, point.step)
        if point.time is not None:
            attempt.ended = max(attempt.ended or point.time, point.time)
        self._history.add(point)
        attempt.last_words, self._steps_since_outage = None, self._steps_since_outage + 1
        if self._outage and (self._steps_since_outage >= 3 or point.step == attempt.total):
            self._history.survived, self._outage = self._history.survived or self._outage, None

    def _restart(self) -> None:
        if len(self._history.attempts) == _MOST_ATTEMPTS:
            raise ConfigError(
                f"{self._name} restarts more than {_MOST_ATTEMPTS} times. Use a separate log for each job."
            )
        self._end_attempt()
        self._history.attempts.append(Attempt())
        self._previous, self._start_lines = None, set()

    def _end_attempt(self) -> None:
        if self._outage:
            self._attempt.failure, self._outage = nearer(self._attempt.failure, self._outage), None

    def _launched(self, line: str, time: float | None) -> None:
        """A line of start-up. One that a launch with steps still lacks may be another pod's share of it."""
        attempt, repeated = self._attempt, line in self._start_lines
        first = attempt.points[0].time if attempt.points else None
        in_time = time is None or first is None or time <= first + _SKEW_S
        unstarted = not self._start_lines or (time is not None and first is not None and not repeated)
        if attempt.points and line != "resumed" and in_time and unstarted and not attempt.failure:
            self._start_is_late = True
        if repeated and not attempt.points and not attempt.failure and (time is None or time == attempt.began):
            return  # it is in two files
        again = repeated and (line in ("start", "folder") or bool(attempt.failure))
        again |= bool(attempt.failure and attempt.training_began)
        if again or (attempt.points and not self._start_is_late):
            self._restart()
        self._start_lines.add(line)

    def _apply(self, event: Event, time: float | None) -> None:
        kind, history = event.kind, self._history
        value = event.groups[kind]
        if kind in ("folder", "start"):
            if not (kind == "start" and self._start_due):
                self._launched(kind, time)
            self._start_lines.add(kind)
            self._attempt.announced, self._start_due = True, kind == "folder"
            self._attempt.is_ours |= kind == "folder"
            if kind == "start":
                self._attempt.sizes["world_size"] = value
        elif kind == "marked":
            self._marker(event.groups["marker"], time)
        elif kind in ("resumed", "loading"):
            if self._attempt.points or self._attempt.training_began:
                self._launched("resumed", time)
            self._attempt.resumed = True
            if kind == "resumed":
                self._attempt.resumed_after = int(value)
        elif kind == "stopped":
            self._attempt.stopped = value
        elif kind == "finished":
            self._attempt.done = True
        elif kind == "tflops":
            self._tflops = float(value) or None
        elif kind == "data_ms":
            history.data_wait_s.append(float(value) / 1000)
        elif kind == "most":
            share = float(event.groups["least"]) / float(value) if float(value) else 1
            history.slowest.append((int(event.groups["slowest"]), share))
        elif kind == "root":
            self._in_root_cause = True
        elif kind == "blamed":
            self._blame(event.text, value)
        elif value != "the end":
            self._pause(kind, value, time)

    def _marker(self, marker: str, time: float | None) -> None:
        if marker.endswith(_FIRST_MARKERS):
            self._launched(marker, time)
        if marker == _TRAINING_BEGINS:
            self._attempt.training_began = time
        elif marker == "after training is done":
            self._attempt.done = True
        elif marker.startswith("exiting program"):
            self._attempt.stopped = marker

    def _pause(self, kind: str, value: str, time: float | None) -> None:
        attempt = self._attempt
        if kind in ("save", "evaluated"):
            self._events += 1
            if self._events > _MOST_EVENTS:
                return
            if kind == "evaluated":
                attempt.evaluated.add(int(value))
            elif not attempt.saves or attempt.saves[-1].step != int(value):
                attempt.saves.append(Save(int(value), time))
        elif kind == "save_ms":
            if attempt.saves and self._events <= _MOST_EVENTS:
                attempt.saves[-1].blocking_s = float(value) / 1000
        elif save := next((save for save in attempt.saves[:-3:-1] if save.step == int(value)), None):
            if save.blocking_s is None and time is not None and save.began is not None:
                save.blocking_s = max(time - save.began, 0)
            save.ended, save.whole = time, save.whole or kind == "saved"

    def _fail(self, failure: Failure) -> None:
        attempt = self._owner(failure.time)
        if failure.kind in ("nan", "hardware"):
            earlier = self._history.fatal.setdefault(failure.kind, failure)
            if failure.distance == A_FIGURE:
                return  # training may go on after it
            if earlier.distance == A_FIGURE and failure.rank is not None:  # that rank only printed the figure
                self._history.fatal[failure.kind] = failure
        if failure.kind == "requeued":
            attempt.stopped = attempt.stopped or failure.message
        elif failure.kind == CONNECTION:
            self._outage, self._steps_since_outage = self._outage or failure, 0
        elif failure.kind in (UNKNOWN, NCCL_WARNING):
            attempt.doubt = nearer(attempt.doubt, failure) if failure.kind == UNKNOWN else attempt.doubt
            attempt.last_words = attempt.last_words if attempt.failure else nearer(attempt.last_words, failure)
        else:
            attempt.failure = nearer(attempt.failure or (None if attempt.stopped else attempt.last_words), failure)

    def _owner(self, time: float | None) -> Attempt:
        """An error belongs to an earlier launch only if its own stamp falls between that one's steps and the next."""
        for attempt, following in itertools.pairwise(self._history.attempts[-20:]):
            last = attempt.points[-1].time if attempt.points else attempt.began
            if time and last and following.began and last <= time < following.began:
                return attempt
        return self._attempt

    def _blame(self, text: str, value: str) -> None:
        """torchrun's summary gives a host, and on the next line its rank."""
        if text.startswith("host"):
            self._blamed_host = value
        elif value.isdigit() and (failure := self._attempt.failure) and self._in_root_cause:
            if failure.rank in (None, int(value)):
                failure.rank, failure.host = int(value), failure.host or self._blamed_host
            self._in_root_cause = False

    def finish(self, interval: int | None) -> History:
        self._end_attempt()
        history = self._history
        for attempt in [attempt for attempt in history.attempts if attempt.points] or history.attempts:
            history.settings |= attempt.sizes
        if not history.step_lines:
            self._refuse_other_formats()
        usual = min(self._strides, key=lambda stride: (-self._strides[stride], stride), default=None)
        stated = (
            max(interval, usual or 1) if interval and len(history.attempts) > 1 else interval
        )  # it may have changed
        history.interval = stated or history.whole("log_interval") or usual or self._only_interval()
        gaps = ((stride, step) for stride, step in self._first_stride.items() if stride > history.interval)
        history.missing = [(step - stride + 1, step - history.interval) for stride, step in gaps]
        _count_first_lines(history)
        for attempt in history.attempts:
            _estimate_times(attempt)
        history.missing.sort()
        return history

    def _only_interval(self) -> int:
        """With a single line to go by, its step is the interval if the log shows training start from nothing."""
        attempt = self._history.attempts[0]
        fresh = attempt.announced or attempt.training_began is not None or attempt.done
        step = attempt.points[0].step if attempt.points and fresh and not attempt.resumed else 1
        return step if 0 < step <= 100 else 1

    def _refuse_other_formats(self) -> None:
        history, name = self._history, self._name
        if other := next((kind for kind in OTHER_FORMATS if kind in history.remarks), None):
            raise ConfigError(
                f"{name} is a log of {other}, whose step lines are not Megatron's. Give a run directory, or a log of "
                "Megatron-Bridge, Megatron-LM or a fork."
            )
        if "nccl_tests" in history.remarks and not self._recognized:
            raise ConfigError(f"{name} is the output of nccl-tests. Pass it to --fabric, or to `fabric check`.")
        if not (self._recognized or history.unreadable or history.settings or self._attempt.failure):
            doubt = self._attempt.doubt or self._attempt.last_words
            raise NoTrainingError(
                f"{name} has no line of a Megatron training log, such as `iteration 3/ 50 | ... | elapsed time per "
                "iteration (ms): ...`. The last rank prints those, so give a log that includes it."
                + f" The log does contain this line: {doubt}"
                * bool(doubt)
            )


def _mean_batch(line: StepLine, previous: StepLine | None) -> float | None:
    """A line states its last step's batch. Where that has changed, the samples read tell the mean of its steps."""
    if not (line.batch and line.batch.isascii() and line.batch.isdigit() and len(line.batch) < 16):
        return None
    if previous and previous.batch != line.batch and previous.consumed and (line.consumed or 0) > previous.consumed:
        return ((line.consumed or 0) - previous.consumed) / (line.step - previous.step)
    return int(line.batch) or None


def _count_first_lines(history: History) -> None:
    """Only now is it known how many steps a launch's first line stands for, and so whether any are missing."""
    reached = 0
    for attempt in history.attempts:
        if not attempt.points:
            continue
        first, after = attempt.points[0], attempt.resumed_after
        since = first.step - after if after is not None and after < first.step else first.step
        first.count = max(min(since, history.interval), 1)
        start = first.step - first.count
        known = reached if after is None else min(after, reached + history.interval - 1) if reached else after
        if start > known and not (attempt.resumed and after is None and not reached):
            history.missing.append((known + 1, start))
        reached = attempt.points[-1].step
        for point in itertools.islice(attempt.points, 1, None):
            point.count = min(point.count, history.interval * point.lines)


def _estimate_times(attempt: Attempt) -> None:
    """Older logs put no time on a step, but one on the start of training."""
    if (clock := attempt.training_began) is None or any(point.time is not None for point in attempt.points):
        return
    saves = collections.deque(attempt.saves)
    for point in attempt.points:
        while saves and saves[0].step < point.step:
            clock += saves.popleft().blocking_s or 0
        point.time = clock = clock + point.total_s
    attempt.saw(clock)
