"""From the lines of one file to the few that say something, each known by its own shape behind any prefix."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from perf_recipes.credentials import is_secret, masked
from perf_recipes.logs import failures, read_lines
from perf_recipes.logs.failures import Failure, FailureReader
from perf_recipes.logs.lines import Source
from perf_recipes.logs.prefixes import LearnedPrefixes, origin, unwrapped
from perf_recipes.report import memory_lines
from perf_recipes.report.history import Memory
from perf_recipes.report.step_lines import HEAD, STAMP, SWIFT, StepLine, parse_megatron, parse_swift, parse_time

_LONGEST_LINE, _WRAPPED_OVER, _LOOK_AHEAD = 8192, 12, 3000
A_FIGURE = -1
"""The distance of a NaN that a step or an evaluation only shows. It comes before any error that it leads to."""

EVENT = re.compile(
    r"""(?P<folder>run[ ]folder:[ ])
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
      | (?:validation|test)[ ]loss[ ]at[ ](?:iteration[ ]+)?(?P<evaluated>\d{1,12}|the[ ]end)
      | (?P<stopped>stopped[ ]by[ ].{1,100}?[ ]after[ ]step[ ]\d[^.]{0,100})
      | (?P<finished>finished(?:[ ]\d{1,12}[ ]steps:|:[ ]the[ ]checkpoint[ ]has[ ]all[ ]))
      | Step[ ]Time[ ]:[ ][\d.]{1,16}s[ ]GPU[ ]utilization:[ ](?P<tflops>\d{1,12}\.\d{1,6})
      | MnEtpt/Rnk:[ ](?P<least>\d{1,9}\.\d\d)TF/(?P<slowest>\d{1,7})[ ]\|[ ]MxEtpt/Rnk:[ ](?P<most>\d{1,9}\.\d\d)
      | (?P<root>Root[ ]Cause[ ]\(first)
      | \b(?:host|rank)[ ]{6}:[ ](?P<blamed>[\w.-]{1,253})
    """,
    re.VERBOSE | re.ASCII,
)
_REMARKS = {
    "slow_rank": "warning: slow rank",
    "overflow": "warning: Paged stash: ",
    "portable": "portable backend on ",
    "quantization": "quantized matmuls: ",
    "proxy": "proxy does not represent",
    "sockets": "Using network Socket",
    "socket_channel": "via NET/Socket",
    "nccl_tests": "Avg bus bandwidth",
}
OTHER_FORMATS = {
    "NeMo's Lightning trainer": "train_step_timing",
    "MLPerf's logger": ":::MLLOG",
    "torchtitan": " tps: ",
    "MaxText": "completed step: ",
    "Transformers' Trainer": "'epoch': ",
    "Composer": "Train metrics/train/",
}
_EVENT_HINTS = (
    *("checkpoint", "run folder", "world size", "datetime", "batch-generator", "resumed", " loss at ", "stopped by"),
    *("finished", "Step Time", "MnEtpt", "Root Cause", "      : "),
)
# Megatron-LM's table of arguments, and the few keys of Megatron-Bridge's YAML that mean one thing in any section.
_SETTING = re.compile(
    r"(?<![\w.])(?:(\w{1,80}) \.{3,80} |(seq_length|log_interval|clip_grad|moe_router_force_load_balancing): )"
    r"(\S.{0,200}?)\s*$"
)
_SETTING_HINTS = (" ...", "seq_length: ", "log_interval: ", "clip_grad: ", "force_load_balancing: ")
_REMARKED = _REMARKS | OTHER_FORMATS
_ANY_HINT = (*_EVENT_HINTS, *_REMARKED.values(), *memory_lines.HINTS, *_SETTING_HINTS, "max_steps")
_ANCHOR = re.compile(rf"{HEAD.pattern}|using world size: |\[[^\[\]]{{1,80}}\] datetime: |run folder: |\{{'loss': ")
_COLLECTED = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.\d{1,9})?(?:Z|[+-]\d\d:\d\d)")
_NOT_FINITE = re.compile(r"([\w ]{1,80}) value: *(-?(?:nan|inf))\b", re.IGNORECASE)
_OF_ANOTHER_LINE = ("NCCL ", "(ms) |", " loss at ", "memory (", "MnEtpt")


class Event(NamedTuple):
    """`kind` is the last group of `EVENT` that matched."""

    kind: str
    groups: dict[str, str]
    text: str


class Setting(NamedTuple):
    name: str
    value: str


class Remark(NamedTuple):
    kind: str
    text: str


class Entry(NamedTuple):
    """`own` is the time by the training program's clock, and `collected` that by kubectl's or a collector's."""

    what: StepLine | Event | Setting | Remark | Memory | Failure
    own: float | None = None
    collected: float | None = None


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


def scan(source: Source, prefixes: LearnedPrefixes, ignore: Sequence[str]) -> Iterator[Entry]:
    """In the file's order. Lines that hold a text in `ignore` are no errors."""
    scanner, lines = _Scanner(prefixes, ignore), map(unwrapped, read_lines(source, longest=_LONGEST_LINE))
    first = list(itertools.islice(lines, _LOOK_AHEAD))
    for text in first:
        if _has_any(text, ("iteration", "world size", "datetime", "run folder")) and (found := _ANCHOR.search(text)):
            prefixes.learn(_before_stamp(text[: found.start()])[0])
    for number, text in enumerate(itertools.chain(first, lines), 1):
        scanner.feed(text, number)
        if scanner.ready:
            yield from scanner.ready
            scanner.ready.clear()
    scanner.finish()
    yield from scanner.ready


def _before_stamp(before: str) -> tuple[str, float | None]:
    """Of the stamps before a line's text, the last is the program's own."""
    if not (stamps := list(STAMP.finditer(before))):
        return before, None
    return before[: stamps[-1].start()], parse_time(stamps[-1][1])


def _collected(text: str) -> float | None:
    return parse_time(found[0]) if "T" in text and (found := _COLLECTED.search(text, 0, 400)) else None


class _Scanner:
    def __init__(self, prefixes: LearnedPrefixes, ignore: Sequence[str]) -> None:
        self.ready: list[Entry] = []
        self._prefixes, self._failures = prefixes, FailureReader(ignore)
        self._pending: _Pending | None = None
        self._behind: list[Entry] = []
        self._tail: str | None = None
        """What followed the last bar of the step line before."""
        self._remarked: set[str] = set()
        self._steps = 0

    def feed(self, text: str, number: int) -> None:
        if self._pending and number - self._pending.number > _WRAPPED_OVER:
            self._end_step()
        if "iteration" in text and "train_step_timing" not in text and (head := HEAD.search(text)):
            self._begin_step(text, head, number)
        elif self._pending and "|" in text and "|" in (body := self._prefixes.body(text)) and self._goes_on(body):
            self._pending.fields += body
            if self._is_whole(self._pending.fields):
                self._end_step()
        elif "': '" in text or '": "' in text:
            if head := SWIFT.search(text):
                self._add_step(parse_swift(int(head[1]), int(head[2]), text), text[: text.find("{")], number)
            else:
                self._other(text, number)
        elif _has_any(text, _ANY_HINT) or _has_any(text.lower(), failures.HINTS):
            self._other(text, number)

    def finish(self) -> None:
        self._end_step(last=True)
        self._end_traceback()

    def _goes_on(self, body: str) -> bool:
        return not _has_any(body, _OF_ANOTHER_LINE) and not _has_any(body.lower(), failures.HINTS)

    def _begin_step(self, text: str, first: re.Match[str], number: int) -> None:
        head: re.Match[str] | None = first
        start = 0
        if self._steps < 100:
            self._prefixes.learn(_before_stamp(text[: first.start()])[0])
        while head:  # ranks that share a file can put two on one line
            self._end_step()
            following = HEAD.search(text, head.end())
            fields = text[head.end() : following.start() if following else None]
            self._pending = _Pending(int(head[1]), int(head[2]), text[start : head.start()], fields, number)
            start, head = head.end(), following
        if self._is_whole(fields):
            self._end_step()

    def _is_whole(self, fields: str) -> bool:
        """Whether nothing more of the line can follow."""
        tail = fields.rpartition("|")[2].strip()
        if "nan iterations" in fields and (not tail or re.search(r"nan iterations: *\d+$", tail)):
            return True
        return bool(self._tail) and _is_alike(tail, self._tail or "")

    def _end_step(self, *, last: bool = False) -> None:
        if (pending := self._pending) is None:
            return
        tail, self._pending = pending.fields.rpartition("|")[2].strip(), None
        # With no closing bar, the last field may have been cut. It counts in a log whose lines all end so.
        whole = self._tail is None or (self._tail and (not last or _is_alike(tail, self._tail)))
        self._tail = tail
        line = parse_megatron(pending.step, pending.total, pending.fields + "|" * bool(whole))
        self._add_step(line, pending.before, pending.number)
        self.ready += self._behind
        self._behind.clear()
        if _has_any(tail.lower(), failures.HINTS):  # another rank's output can land on the same line
            self._other(tail, pending.number)

    def _add_step(self, line: StepLine, before: str, number: int) -> None:
        self._end_traceback()
        self._steps += 1
        self.ready.append(Entry(line, _before_stamp(before)[1], _collected(before)))
        if line.not_finite:
            self.ready.append(_not_finite(f"At step {line.step}, {line.not_finite}", before, number))

    def _end_traceback(self) -> None:
        if failure := self._failures.unfinished():
            self.ready.append(Entry(failure))

    def _other(self, text: str, number: int) -> None:
        body, out = self._prefixes.body(text), self._behind if self._pending else self.ready
        own, collected = _before_stamp(body[:200])[1], _collected(text)
        if stamp := STAMP.match(body.lstrip()):
            body = body.lstrip()[stamp.end() :]
        for kind, words in _REMARKED.items():
            if words in body and kind not in self._remarked:
                self._remarked.add(kind)
                out.append(Entry(Remark(kind, _printable(body[body.find(words) :][:300]))))
        if _has_any(body, _EVENT_HINTS) and (found := EVENT.search(body)):
            self._end_traceback()
            if found.lastgroup == "tflops" and "MODEL_TFLOP" not in body:
                out.append(Entry(Remark("miscounted", "")))
            groups = {name: value for name, value in found.groupdict().items() if value is not None}
            own = parse_time(groups["marked"]) if "marked" in groups else own
            out.append(Entry(Event(found.lastgroup or "", groups, found[0]), own, collected))
            if "evaluated" in groups and (bad := _NOT_FINITE.search(body)):
                message = f"The {found[0]} is not finite: {bad[1].strip()} is {bad[2].lower()}"
                out.append(_not_finite(message, text, number))
        elif memory := memory_lines.memory_in(body):
            out.append(Entry(memory))
        elif failure := self._failures.read(text, body, number):
            failure.time = _any_time(text)
            out.append(Entry(failure, own if "run failed: " in body else None, collected))
        elif _has_any(body, _SETTING_HINTS) and (found := _SETTING.search(body)):
            name = found[1] or found[2]
            out += [] if is_secret(name, found[3]) else [Entry(Setting(name, _printable(found[3])))]


def _not_finite(message: str, line: str, number: int) -> Entry:
    return Entry(Failure("nan", message, number, *origin(line), distance=A_FIGURE))


def _is_alike(tail: str, before: str) -> bool:
    """Whether two last fields have one name, and values with as many decimals."""
    (name, _, value), (other, _, earlier) = tail.partition(":"), before.partition(":")
    decimals = (len(text.partition(".")[2]) for text in (value, earlier))
    return name == other and bool(value.strip()) and (len(set(decimals)) == 1 or value.strip().isalpha())


def _printable(text: str) -> str:
    return str(masked("".join(filter(str.isprintable, text))))


def _any_time(text: str) -> float | None:
    """Torch's own stamps have no year, and are given 1972's, a leap year's. `ordering` puts that right."""
    if found := re.search(r"(?<!\w)[EWIF](\d?\d)(\d\d) (\d\d:\d\d:\d\d(?:\.\d{1,6})?)", text[:400]):
        return parse_time(f"1972-{found[1]:0>2}-{found[2]} {found[3]}")
    stamps = re.findall(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(?:[.,]\d{1,6})?(?![\d.]*Z)", text[:400])
    return parse_time(stamps[-1]) if stamps else None
