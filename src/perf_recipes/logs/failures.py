"""The errors that a log can hold, and which of them are causes and which only their echoes.

Each is found by its own shape, anywhere in a line. A line that fits no kind and still looks fatal is `UNKNOWN`.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from perf_recipes.credentials import masked
from perf_recipes.logs.prefixes import origin

UNKNOWN, NCCL_WARNING, CONNECTION = "unknown", "nccl_warning", "connection"
"""Kinds that need not have ended anything. The last is a library's failure to reach a web service."""
CAUSE, LIKELY, POSSIBLE = 1, 3, 4
"""Some of the distances from being a cause. Hardware is at 0, and a launcher's complaint at 7."""

# Codes for which NVIDIA's Xid catalogue asks for a reset or a reboot, and those of uncorrectable memory or NVLink.
_FATAL_XIDS = "48|62|64|74|79|94|95|109|110|119|120|136|140|143|155|156|158"
_XID = r"Xid \([^)]{1,32}\): "
_NAMED = r"(?<![\w.'\"(`=/-])"
_RAISED = r"(?:: |\s*$)"
# The first that matches names the kind. Every healthy step line has the word "nan", so no bare word will do.
_KINDS = [
    ("hardware", 0, r"uncorrectable (?:ECC|NVLink) error|cudaError(?:ECC|Nvlink)Uncorrectable|fallen off the bus"
        rf"|(?<!S){_XID}(?:{_FATAL_XIDS})\b|(?:S{_XID}\d+|{_XID}1(?:4[4-9]|50)\b).*[ ,]Fatal\b"
        rf"|{_XID}154\b.*(?:Reset|Reboot)[^(]*$|DUE TO NODE FAILURE"),
    ("nan", CAUSE, r"Unexpected result -?(?:nan|inf)|found (?:NaN|Inf) in local|gradient norm was not finite"),
    ("out_of_memory", CAUSE, r"OutOfMemoryError: |CUDA (?:error: )?out of memory|ran out of memory|oom[-_]kill event"
        r"|OOMKilled|Out of memory: Killed|Cuda failure.{0,4}'out of memory"),
    ("timeout", CAUSE, r"No step ended in |(?i:(?:Deep|Hybrid)[-_ ]?EP\b.{0,80}time(?:d )?out\b(?![:=] ?\d))"),
    ("timeout", LIKELY, r"Watchdog caught collective operation timeout|watchdog got stuck"),
    ("time_limit", CAUSE, r"CANCELLED AT \S+ DUE TO TIME LIMIT"),
    ("requeued", CAUSE, r"CANCELLED AT \S+ DUE TO (?:JOB REQUEUE|PREEMPTION)"),
    ("network", CAUSE, r"NCCL WARN .*(?:Got (?:completion|CQE) |completed with error|async fatal|Error: )"),
    ("exception", CAUSE, rf"NCCL WARN .*Cuda failure|{_XID}(?:13|31)\b"),
    (NCCL_WARNING, 2, r"NCCL WARN "),
    ("start_up", CAUSE, r"pyxis: +\[ERROR\]|ImagePullBackOff|ErrImagePull"
        r"|ERROR: (?:Could not (?:find a version|install|build)|No matching distribution|Failed building)"),
    ("start_up", 2, r"error: pyxis: |pyxis: (?:failed|couldn't|container start failed)"),
    ("launcher", 7, r"ChildFailedError|SignalException|failed \(exitcode: |srun: error: |CANCELLED AT "
        r"|exits with return code|exited on signal \d|mpirun detected that one or more|Job step aborted"),
    ("echo", 6, r"(?:Error|what\(\)): .{0,200}(?:Connection (?:closed|reset) by|remote process exited|Broken pipe)"),
    ("exception", CAUSE, r"line \d+: +\d+ (?:Killed|Aborted|Bus error|Illegal instruction)|(?<!\S)Killed\s*$"
        r"|Fatal Python error|Segmentation fault|\(core dumped\)|Caught signal \d"),
    ("exception", LIKELY, r"terminated with exception|(?:Dist\w+Error|RuntimeError): NCCL"),
    (CONNECTION, POSSIBLE, rf"{_NAMED}(?:Connection|(?:requests|urllib3|httpx|wandb)\.[\w.]+)Error{_RAISED}"),
    (UNKNOWN, LIKELY, rf"{_NAMED}(?:Import|ModuleNotFound)Error{_RAISED}"),  # libraries print those that they catch
    ("exception", CAUSE, rf"(?P<own>{_NAMED}(?:[\w.]{{1,200}}(?:Error|Exception){_RAISED}|what\(\): |run failed: ))"
        r"|^(?:error|Error|Exception): "),
    ("exception", 5, r"terminate called "),
]  # fmt: skip
_PATTERNS = [(kind, distance, re.compile(pattern)) for kind, distance, pattern in _KINDS]


def _words(pattern: str) -> re.Pattern[str]:
    """Whole words, and not parts of a path, a setting or a name."""
    return re.compile(rf"(?<![\w./=-])(?:{pattern})(?![\w=/-]|\.\w)", re.IGNORECASE)


_FATAL = _words(
    r"(?<!non )fatal|panic(?:ked)?|segfault|killed|died|crashed|unrecoverable|irrecoverable|unhandled|uncaught"
    r"|bus error|sig(?:segv|kill|abrt|bus|ill|fpe)|illegal (?:instruction|memory|address)|stack smashing|double free"
    r"|(?:assert\w*|check)\b.{0,200} failed|KeyboardInterrupt|no space left|quota exceeded"
)
_TROUBLE = _words(
    r"error|critical|fail(?:s|ed|ure)?|abort(?:ed|ing)?|terminat(?:ed|ing)|killing|dead|evicted|corrupt(?:ed|ion)?"
    r"|deadlock(?:ed)?|hang|hung|timed out|time-?out (?:detected|expired|exceeded|waiting|after)|out of memory|oom"
    r"|giving up|non-zero|exit(?:ed|ing)?(?: with)?(?: exit)? (?:code|status):? -?[1-9]\d*|(?:received|by) signal"
    r"|unreachable|S?Xid"
)
_WARNING = re.compile(r"(?i:\bwarn(?:ing)?\b)|[a-z]Warning: |(?<!\w)W\d{3,4} \d\d:|^wandb: ")
_ROUTINE = re.compile(r"\b(?:INFO|DEBUG)\b|(?<!\w)I\d{3,4} \d\d:|\[NeMo [IW] ")
_HARMLESS = re.compile(
    r"^\s*env_vars\.\w{1,80}: \S{1,40} -> |"  # a run's list of what it changed, such as a log level of ERROR
    rf"\w \.{{3,}} |^\w+_\w+: \w+$|{_XID}(?:43|45|63|92|121|137)\b|Non-?fatal|Unable to register cu|\braise [A-Za-z]"
    r"|\bframe #\d+: |pip's dependency resolver|fatal: (?:not a git repository|detected dubious ownership)"
    r"|(?i:\b(?:ignor(?:ed|ing)|retry(?:ing)?|fall(?:ing|s)? ?back|skipping|optional"
    r"|(?:to|not) import|docstring|(?:0|no|without) (?:\w+ )?(?:error|fail)\w*|(?:error|fail)\w*\W+(?:count\W+)?0)\b)"
)
HINTS = (
    *("rror", "xception", "fail", "out of memory", "oom", "cancelled", "watchdog", "xid", "the bus", "unexpected res"),
    *(" in local", "exit", "mpirun detected", "segmentation", "kill", "warn ", "timeout", "timed out", "time-out"),
    *("pyxis", "imagepull", "abort", "illegal", "fatal", "panic", "segfault", "crashed", "recoverable", "unhandled"),
    *("uncaught", "sig", "smashing", "double free", "interrupt", "no space", "quota", "critical", "terminat", "died"),
    *("dead", "evicted", "corrupt", "hang", "hung", "giving up", "non-zero", "unreachable", "core dumped"),
    *("no step ended", "traceback", 'file "'),
)
"""In lower case, words of which every such line has one, for a cheap first test."""

_FRAME = re.compile(r'File "[^"]*", line \d+')
_GOES_ON = ("Exception ignored ", "Error waiting on exit barrier")
"""Python goes on after the exception that follows. So does torchrun, whose ranks have by then all succeeded."""
_TRACEBACK = "Traceback (most recent call last)"
_RANK = re.compile(r"\b[Rr]anks? (?:= )?(\d{1,7})\b(?: \(([\w.-]{1,253})\))?|\btasks? (\d{1,7})")
_HOST = re.compile(r"\bnode ([\w.-]{0,63}\d[\w.-]{0,190})|srun: error: ([\w.-]{1,253}): task")
_LONGEST = 400


@dataclass(slots=True)
class Failure:
    """`kind` is one of `_KINDS`. `file` is set where a job has several."""

    kind: str
    message: str
    line: int
    rank: int | None = None
    host: str | None = None
    file: str | None = None
    distance: int = field(default=CAUSE, compare=False)
    time: float | None = field(default=None, compare=False)
    """By whichever clock its line shows."""

    def __str__(self) -> str:
        places = self.file, f"line {self.line}", None if self.rank is None else f"rank {self.rank}"
        return f"{self.message} ({', '.join(filter(None, (*places, self.host and f'host {self.host}')))})"

    def to_json(self) -> dict[str, str | int | None]:
        return {name: getattr(self, name) for name in ("kind", "message", "line", "rank", "host", "file")}


def nearer(held: Failure | None, new: Failure) -> Failure:
    """The one that is more of a cause or, of two alike, the earlier."""
    if held is None or new.distance != held.distance:
        return held if held and held.distance < new.distance else new
    return new if new.time is not None and held.time is not None and new.time < held.time else held


class FailureReader:
    """Goes through one file in order, since what a line means in a traceback depends on those before it."""

    def __init__(self, ignore: Sequence[str] = ()) -> None:
        self._ignore, self._source_line, self._swallowed = ignore, 0, False
        self._traceback: Failure | None = None

    def read(self, raw: str, body: str, number: int) -> Failure | None:
        """The error that a line reports. `body` is the line without the prefixes that are known."""
        text = body.strip()
        if _FRAME.search(text):
            self._source_line = number + 1
        elif any(words in text for words in _GOES_ON):
            self._swallowed = True
        elif _TRACEBACK in text:
            self._traceback = self._traceback or _located(UNKNOWN, POSSIBLE, raw, _TRACEBACK, number)
        elif (number != self._source_line or not body.startswith("  ")) and (found := _classified(text)):
            swallowed = self._swallowed and found[0] in ("exception", "echo")
            self._swallowed, self._traceback = False, None
            if not swallowed and not any(words in raw for words in self._ignore):
                return _located(found[0], found[1], raw, found[2], number)
        return None

    def unfinished(self) -> Failure | None:
        """A traceback that never came to its exception."""
        found, self._traceback = self._traceback, None
        return None if any(words in _TRACEBACK for words in self._ignore) else found


def _classified(text: str) -> tuple[str, int, str] | None:
    if tag := re.search(r"\[rank\d+\]:", text):
        text = text[tag.end() :].strip()
    if text.startswith(("warning:", "raise ")) or "] warning: " in text:
        return None
    for kind, distance, pattern in _PATTERNS:
        if not (found := pattern.search(text)):
            continue
        if found.lastgroup or kind in (CONNECTION, UNKNOWN, "echo"):
            if _WARNING.search(before := text[: found.start()]) or _HARMLESS.search(before):
                return None
            text = text if kind == "echo" else text[found.start() :]
        return kind, distance, text
    if _HARMLESS.search(text) or _WARNING.search(text) or "NCCL INFO" in text:
        return None
    if _FATAL.search(text):
        return UNKNOWN, LIKELY, text
    return (UNKNOWN, POSSIBLE, text) if _TROUBLE.search(text) and not _ROUTINE.search(text) else None


def _located(kind: str, distance: int, raw: str, text: str, number: int) -> Failure:
    """A rank or host that its text names wins over the one that printed it."""
    rank, host = origin(raw)
    if kind in (CONNECTION, UNKNOWN) and "[rank" in raw and re.match(r"[\w.]*Error\b", text):
        kind, distance = "exception", CAUSE  # torch puts the rank only before one that nothing caught
    if named := _RANK.search(text):
        if named[2]:
            rank, host = int(named[1]), named[2]
        elif rank is None:
            rank = int(named[1] or named[3])
    if named := _HOST.search(text):
        host = (named[1] or named[2]).rstrip(".")
    text = masked("".join(filter(str.isprintable, text.removeprefix("run failed: "))))
    message = text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..."
    return Failure(kind, message, number, rank, host, distance=distance)
