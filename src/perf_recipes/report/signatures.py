"""The errors that a log can hold, and which of them are causes and which only their echoes."""

import re
from dataclasses import dataclass

from perf_recipes.logs import Line

# The first that matches names the kind. Every healthy step line has the word "nan", so no bare word will do.
_KINDS = {
    "hardware": r"uncorrectable (?:ECC|NVLink) error|cudaError(?:ECC|Nvlink)Uncorrectable|fallen off the bus"
    r"|Xid \([^)]{1,32}\): (?:48|64|74|79|94|95|119|120)\b|DUE TO NODE FAILURE",
    "nan": r"Unexpected result -?(?:nan|inf)|found (?:NaN|Inf) in local|gradient norm was not finite",
    "out_of_memory": r"OutOfMemoryError: |CUDA (?:error: )?out of memory|ran out of memory|oom[-_]kill event",
    "timeout": r"Watchdog caught collective operation timeout|No step ended in ",
    "time_limit": r"CANCELLED AT \S+ DUE TO TIME LIMIT",
    "requeued": r"CANCELLED AT \S+ DUE TO (?:JOB REQUEUE|PREEMPTION)",
    "launcher": r"ChildFailedError|SignalException|failed \(exitcode: |srun: error: |CANCELLED AT "
    r"|exits with return code|exited on signal \d|mpirun detected that one or more",
    "echo": r"(?:Error|what\(\)): .{0,200}(?:Connection (?:closed|reset) by|remote process exited|Broken pipe)",
    "exception": r"^\s*(?:[\w.]{0,200}(?:Error|Exception)(?:: |\s*$)|error: |run failed: |what\(\): )"
    r"|Fatal Python error|Segmentation fault",
}
_PATTERNS = {kind: re.compile(pattern) for kind, pattern in _KINDS.items()}
HINTS = ("rror", "xception", "fail", "out of memory", "CANCELLED", "Watchdog", "Xid", "the bus", "Unexpected result",
         " in local", "exited on", "exits with", "mpirun detected", "Segmentation", "kill event")  # fmt: skip
"""Words of which every such line has one, for a cheap first test."""

_RANK = re.compile(r"\b[Rr]anks? (\d{1,7})\b(?: \(([\w.-]{1,253})\))?|\btasks? (\d{1,7})")
_HOST = re.compile(r"\bnode ([\w.-]{0,63}\d[\w.-]{0,190})|srun: error: ([\w.-]{1,253}): task")
_LONGEST = 400


@dataclass(slots=True)
class Failure:
    """`kind` is hardware, nan, out_of_memory, timeout, time_limit, requeued, exception, echo or launcher."""

    kind: str
    message: str
    line: int
    rank: int | None = None
    host: str | None = None

    @property
    def distance(self) -> int:
        """How far it is from being a cause."""
        return {"hardware": 0, "echo": 2, "launcher": 3}.get(self.kind, 1)

    def __str__(self) -> str:
        places = [f"line {self.line}", self.rank is not None and f"rank {self.rank}", self.host and f"host {self.host}"]
        return f"{self.message} ({', '.join(place for place in places if place)})"


def failure_in(line: Line, number: int) -> Failure | None:
    """The error that a line reports. A rank or host that its text names wins over the one that printed it."""
    text = line.text.strip()
    if text.startswith(("warning:", "raise ", "File ")):
        return None
    kind = next((kind for kind, pattern in _PATTERNS.items() if pattern.search(text)), None)
    if kind is None:
        return None
    rank, host = line.rank, line.host
    if named := _RANK.search(text):
        if named[2]:
            rank, host = int(named[1]), named[2]
        elif rank is None:
            rank = int(named[1] or named[3])
    if named := _HOST.search(text):
        host = (named[1] or named[2]).rstrip(".")
    text = "".join(filter(str.isprintable, text.removeprefix("run failed: ")[: _LONGEST + 1]))
    return Failure(kind, text if len(text) <= _LONGEST else f"{text[:_LONGEST]}...", number, rank, host)
