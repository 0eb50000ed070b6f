"""From the lines of a log to its history, in one pass."""

import collections
import itertools
import re
from dataclasses import dataclass

from perf_recipes.errors import ConfigError
from perf_recipes.logs import Line, read_lines, source_name, split_prefix
from perf_recipes.logs.lines import Source
from perf_recipes.report import memory_lines, signatures
from perf_recipes.report.history import Attempt, History, Point, Save
from perf_recipes.report.signatures import Failure
from perf_recipes.report.step_lines import HEAD, STAMP, is_whole, parse_fields, parse_time

_LONGEST_LINE, _WRAPPED_OVER = 8192, 12
_MOST_ATTEMPTS, _MOST_EVENTS, _MOST_SETTINGS = 5000, 50_000, 2000

_EVENT = re.compile(
    r"""(?P<folder>^run[ ]folder:[ ])
      | using[ ]world[ ]size:[ ](?P<start>\d{1,9})
      | \[(?P<marker>[^\[\]]{1,80})\][ ]datetime:[ ](?P<marked>\d{4}-\d\d-\d\d[ ]\d\d:\d\d:\d\d(?:\.\d{1,6})?)
      | saving[ ]checkpoint[ ]at[ ]iteration\s+(?P<save>\d{1,12})
      | scheduled[ ]an[ ]async[ ]checkpoint[ ]save[ ]at[ ]iteration\s+(?P<scheduled>\d{1,12})
      | successfully[ ]saved[ ]checkpoint[ ](?:at|from)[ ]iteration\s+(?P<saved>\d{1,12})
      | save-checkpoint[ .]{0,80}:[ ](?:\([\d.]{1,16},[ ])?(?P<save_ms>\d{1,12}\.\d{1,6})
      | batch-generator[ .]{0,80}:[ ](?:\([\d.]{1,16},[ ])?(?P<data_ms>\d{1,12}\.\d{1,6})
      | (?:resumed[ ]after[ ]step
          | (?:loaded|[Ll]oading)[ ](?:\w{1,20}[ ])?checkpoint[ ]from[ ].{0,600}?[ ]at[ ]iteration
        )\s+(?P<resumed>\d{1,12})
      | (?P<loading>Loading[ ]checkpoint[ ]from[ ])
      | validation[ ]loss[ ]at[ ]iteration[ ](?P<evaluated>\d{1,12})
      | (?P<stopped>^stopped[ ]by[ ])
      | (?P<finished>^finished(?:[ ]\d{1,12}[ ]steps:|:[ ]the[ ]checkpoint[ ]has[ ]all[ ]))
      | Step[ ]Time[ ]:[ ][\d.]{1,16}s[ ]GPU[ ]utilization:[ ](?P<tflops>\d{1,12}\.\d{1,6})
      | MnEtpt/Rnk:[ ](?P<least>\d{1,9}\.\d\d)TF/(?P<slowest>\d{1,7})[ ]\|[ ]MxEtpt/Rnk:[ ](?P<most>\d{1,9}\.\d\d)
      | (?P<root>^Root[ ]Cause[ ]\(first)
      | ^(?:host|rank)[ ]{6}:[ ](?P<blamed>[\w.-]{1,253})
    """,
    re.VERBOSE | re.ASCII,
)
_REMARKS = {
    "slow_rank": "warning: slow rank",
    "overflow": "warning: Paged stash: ",
    "portable": "portable backend on ",
    "proxy": "proxy does not represent",
    "nemo": "train_step_timing",
    "nccl_tests": "Avg bus bandwidth",
}
_HINTS = (
    *("checkpoint", "run folder", "world size", "datetime", "batch-generator", "resumed", "validation loss"),
    *("stopped by", "finished", "Step Time", "MnEtpt", "Root Cause", "      : ", *_REMARKS.values(), *signatures.HINTS),
    *memory_lines.HINTS,
)
# Megatron-LM's table of arguments, and the few keys of Megatron-Bridge's YAML that mean one thing in any section.
_SETTING = re.compile(
    r"\s*(?:(\w{1,80}) \.{3,80} |(seq_length|log_interval|moe_router_force_load_balancing): )(\S.{0,200}?)\s*$"
)
_SETTING_HINTS = (" ...", "seq_length: ", "log_interval: ", "force_load_balancing: ")
_SECRET = re.compile(r"(^|_)(token|key|secret|password)($|_)", re.IGNORECASE)
_TRAINING_BEGINS = "before the start of training step"
_FIRST_MARKERS = ("before initialize_megatron", "after megatron is initialized", _TRAINING_BEGINS)


def read_history(source: Source, interval: int | None = None) -> History:
    """Read a log of perf-recipes, Megatron-Bridge, Megatron-LM or a fork. `interval` is its steps per line, if known.

    Raises:
        ConfigError: It cannot be read, or is no such log.
    """
    reader = _Reader(source_name(source))
    for number, text in enumerate(read_lines(source, longest=_LONGEST_LINE), 1):
        reader.feed(text, number)
    return reader.finish(interval)


@dataclass(slots=True)
class _Pending:
    """A step line whose rest may be on the next lines."""

    step: int
    total: int
    before: str
    fields: str
    number: int


def _has_any(text: str, words: tuple[str, ...]) -> bool:
    for word in words:  # noqa: SIM110 (twice as fast as any(), on every line of the log)
        if word in text:
            return True
    return False


class _Reader:
    def __init__(self, name: str) -> None:
        self._name, self._history = name, History()
        self._pending: _Pending | None = None
        self._previous: tuple[int, str] | None = None
        self._strides: collections.Counter[int] = collections.Counter()
        self._first_stride: dict[int, int] = {}
        self._recognized = self._start_due = self._in_root_cause = False
        self._events = self._steps_since_failure = 0
        self._tflops: float | None = None
        self._blamed_host: str | None = None

    @property
    def _attempt(self) -> Attempt:
        return self._history.attempts[-1]

    def feed(self, text: str, number: int) -> None:
        if "iteration" in text and (head := HEAD.search(text)):
            self._begin_step(text, head, number)
        elif _has_any(text, _HINTS) and self._event(text, number):
            pass
        elif pending := self._pending:
            if "|" in text:
                pending.fields += split_prefix(text).text
            if is_whole(pending.fields) or number - pending.number > _WRAPPED_OVER:
                self._end_step()
        elif not self._history.step_lines and _has_any(text, _SETTING_HINTS):
            self._setting(split_prefix(text).text)

    def _begin_step(self, text: str, first: re.Match[str], number: int) -> None:
        head: re.Match[str] | None = first
        start = 0
        while head:  # ranks that share a file can put two on one line
            self._end_step()
            following = HEAD.search(text, head.end())
            fields = text[head.end() : following.start() if following else None]
            self._pending = _Pending(int(head[1]), int(head[2]), text[start : head.start()], fields, number)
            start, head = head.end(), following
        if "train_step_timing" in text:
            self._pending, self._history.remarks["nemo"] = None, ""
        elif is_whole(fields):
            self._end_step()

    def _end_step(self) -> None:
        if (pending := self._pending) is None:
            return
        history, fields, self._pending = self._history, parse_fields(pending.fields), None
        if self._previous == (pending.step, pending.fields):  # printed by two ranks, or two handlers
            return
        self._previous = pending.step, pending.fields
        if fields.not_finite and "nan" not in history.fatal:
            line = split_prefix(pending.before)
            message = f"At step {pending.step}, {fields.not_finite}"
            history.fatal["nan"] = Failure("nan", message, pending.number, line.rank, line.host)
        history.unreadable += not fields.seconds or (fields.loss is None and not (fields.skipped or fields.not_finite))
        if not fields.seconds:
            return
        history.total_steps = pending.total
        history.skipped += fields.skipped
        history.loss_scaled |= fields.loss_scaled
        if fields.batch:
            history.settings["global_batch_size"] = fields.batch[:20]
        point = Point(pending.step, 0, fields.seconds, fields.loss, fields.tflops or self._tflops)
        self._place(point, _time_in(pending.before))

    def _place(self, point: Point, time: float | None) -> None:
        if self._attempt.points and point.step <= self._attempt.points[-1].step:
            self._restart()
        attempt, point.time, self._tflops = self._attempt, time, None
        if attempt.points:
            point.count = point.step - attempt.points[-1].step
            if point.count in self._strides or len(self._strides) < 1000:
                self._strides[point.count] += 1
                self._first_stride.setdefault(point.count, point.step)
        if time is not None:
            attempt.ended = max(attempt.ended or time, time)
        self._history.add(point)
        if failure := attempt.failure:
            self._steps_since_failure += 1
            harmless = failure.kind in ("exception", "echo", "launcher") and self._steps_since_failure >= 3
            if harmless or point.step == self._history.total_steps:
                self._history.survived, attempt.failure = self._history.survived or failure, None

    def _restart(self) -> None:
        if len(self._history.attempts) == _MOST_ATTEMPTS:
            raise ConfigError(f"{self._name} starts over more than {_MOST_ATTEMPTS} times. Give each job its own log.")
        self._history.attempts.append(Attempt())

    def _launched(self, time: float | None, *, certainly: bool = False) -> None:
        """A line of start-up. One that is older than the steps is another pod's share of the same launch."""
        attempt = self._attempt
        first = attempt.points[0].time if attempt.points else None
        if time is not None and first is not None and time <= first and not (certainly and attempt.announced):
            return
        if attempt.points or (certainly and attempt.announced) or (attempt.failure and attempt.training_began):
            self._restart()
            self._previous = None

    def _event(self, text: str, number: int) -> bool:
        line = split_prefix(text)
        time = _time_in(text)
        if stamp := STAMP.match(body := line.text.strip()):
            body = body[stamp.end() :]
        for kind, words in _REMARKS.items():
            if words in body:
                self._history.remarks.setdefault(kind, "".join(filter(str.isprintable, body[:300])))
        if found := _EVENT.search(body):
            self._end_step()
            if found["marked"] and line.time is None:
                time = parse_time(found["marked"])
            self._recognized |= found.lastgroup not in ("root", "blamed", "finished", "stopped")
            self._apply(found, time)
            self._attempt.saw(time)
        elif memory := memory_lines.memory_in(body):
            self._history.memory = memory.joined(self._history.memory)
        elif failure := signatures.failure_in(Line(body, *line[1:]), number):
            self._end_step()
            self._fail(failure)
            if body.startswith("run failed: ") or line.time:  # other programs' clocks may be in another zone
                self._attempt.saw(time)
        else:
            return False
        return True

    def _apply(self, found: re.Match[str], time: float | None) -> None:
        kind = found.lastgroup or ""
        value, history = found[kind], self._history
        if kind in ("folder", "start"):
            if not (kind == "start" and self._start_due):
                self._launched(time, certainly=True)
            self._attempt.announced, self._start_due = True, kind == "folder"
            if kind == "start":
                history.settings["world_size"] = value
        elif kind == "marked":
            self._marker(found["marker"], time)
        elif kind in ("resumed", "loading"):
            self._launched(time)
            self._attempt.resumed = True
            if kind == "resumed":
                self._attempt.resumed_after = int(value)
        elif kind == "stopped":
            self._attempt.stopped = found.string.partition(". ")[0][:200]
        elif kind == "finished":
            self._attempt.done = True
        elif kind == "tflops":
            self._tflops = float(value) or None
        elif kind == "data_ms":
            history.data_wait_s.append(float(value) / 1000)
        elif kind == "most":
            history.slowest.append((int(found["slowest"]), float(found["least"]) / float(value) if float(value) else 1))
        elif kind == "root":
            self._in_root_cause = True
        elif kind == "blamed":
            self._blame(found.string, value)
        else:
            self._pause(kind, value, time)

    def _marker(self, marker: str, time: float | None) -> None:
        if marker.endswith(_FIRST_MARKERS):
            self._launched(time)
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
            save.ended = time

    def _fail(self, failure: Failure) -> None:
        attempt = self._attempt
        if failure.kind in ("nan", "hardware"):
            earlier = self._history.fatal.setdefault(failure.kind, failure)
            if failure.rank is not None and earlier.message.startswith("At step"):  # that rank only printed the step
                self._history.fatal[failure.kind] = failure
        if failure.kind == "requeued":
            attempt.stopped = attempt.stopped or failure.message
        elif attempt.failure is None or failure.distance < attempt.failure.distance:
            attempt.failure, self._steps_since_failure = failure, 0

    def _blame(self, text: str, value: str) -> None:
        """torchrun's summary gives a host, and on the next line its rank."""
        if text.startswith("host"):
            self._blamed_host = value
        elif value.isdigit() and (failure := self._attempt.failure) and self._in_root_cause:
            if failure.rank in (None, int(value)):
                failure.rank, failure.host = int(value), failure.host or self._blamed_host
            self._in_root_cause = False

    def _setting(self, text: str) -> None:
        settings = self._history.settings
        if (found := _SETTING.match(text)) and len(settings) < _MOST_SETTINGS:
            name = found[1] or found[2]
            if not _SECRET.search(name):
                settings.setdefault(name, "".join(filter(str.isprintable, found[3])))

    def finish(self, interval: int | None) -> History:
        self._end_step()
        history = self._history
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
        if "nemo" in history.remarks:
            raise ConfigError(
                f"{name} is a log of NeMo's Lightning trainer, whose step lines are not Megatron's. Give a run folder, "
                "or a log of Megatron-Bridge or Megatron-LM."
            )
        if "nccl_tests" in history.remarks and not self._recognized:
            raise ConfigError(f"{name} is the output of nccl-tests. Give it with --fabric, or to `fabric check`.")
        if not (self._recognized or history.unreadable or history.settings or self._attempt.failure):
            raise ConfigError(
                f"{name} has no line of a Megatron training log, such as `iteration 3/ 50 | ... | elapsed time per "
                "iteration (ms): ...`. The last rank prints those, so give a log that includes it."
            )


def _time_in(text: str) -> float | None:
    """kubectl's time is on every line if it is on any, so it wins over the program's own."""
    if "T" in text and (time := split_prefix(text).time):
        return parse_time(time)
    stamp = STAMP.search(text)
    return parse_time(stamp[1]) if stamp else None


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
