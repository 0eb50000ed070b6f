"""What launchers put before a line, and the rank, host and time that it tells."""

import json
import re
from typing import NamedTuple


class Line(NamedTuple):
    """A line without its prefixes. Where prefixes stack, the innermost wins."""

    text: str
    rank: int | None = None
    """From srun, mpirun or torch's `[rank3]:`. Where srun starts one torchrun on each node, it numbers the node."""
    local_rank: int | None = None
    """From torchrun's `[default3]:`."""
    host: str | None = None
    """The host, or the pod."""
    time: str | None = None
    """From `kubectl logs --timestamps`, in RFC 3339."""


_PREFIX = re.compile(
    r"""[ \t]*+(?:
        (?P<srun>\d{1,7}):(?:[ ]|$)
      | \[(?:
            [\w@.-]{1,80},(?P<mpirun>\d{1,7})\]<std(?:out|err|diag)>:
          | rank(?P<torch>\d{1,7})\]:
          | default(?P<torchrun>\d{1,4})\]:
          | pod/(?P<pod>[^/\]\s]{1,253})/[^\]\s]{1,63}\][ ]?
        )
      | (?P<time>\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.\d{1,9})?(?:Z|[+-]\d\d:\d\d))(?:[ ]|$)
    )""",
    re.VERBOSE | re.ASCII,
).match
# pdsh's "node01: ". The name must hold a digit, which tells it from "error: " and most other words.
_HOST = re.compile(r"(?=[a-z.-]{1,63}\d)([a-z][a-z\d.-]{0,252}+):(?: |$)").match


def split_prefix(line: str) -> Line:
    """Take off the prefixes of srun, mpirun, torchrun, kubectl and pdsh, in any order."""
    rank = local_rank = host = time = None
    start = 0
    for _ in range(8):
        if found := _PREFIX(line, start):
            kind = found.lastgroup or ""
            if kind == "time":
                time = found[kind]
            elif kind == "pod":
                host = found[kind]
            elif kind == "torchrun":
                local_rank = int(found[kind])
            else:
                rank = int(found[kind])
        elif found := _HOST(line, start):
            host = found[1]
        else:
            break
        start = found.end()
    return Line(line[start:], rank, local_rank, host, time)


# Torch's own tag comes last in a stack of prefixes, and is the surest. Then SkyPilot's, Primus's and the like.
_RANKS = (re.compile(r"\[rank(\d{1,7})\]"), re.compile(r"[\[(, ](?:global_)?rank[=-](\d{1,7})\b"))
_HOSTS = re.compile(
    r"""(?<![\w.-])(?P<nccl>[A-Za-z][\w.-]{0,252}):\d+:\d+[ ]\[\d+\]
      | \b(?:ip|host(?:name)?)="?(?P<named>[\w.-]{1,253})
      | \b[A-Z][a-z]{2}[ ]+\d+[ ]\d\d:\d\d:\d\d[ ](?P<syslog>[A-Za-z][\w.-]{0,252})[ ][\w.\[\]-]+:
      | \[pod/(?P<pod>[^/\]\s]{1,253})/
      | (?<!\S)\[(?P<ucx>[A-Za-z][\w.-]{0,252}):\d+[ ]*:\d
    """,
    re.VERBOSE | re.ASCII,
)
_MOST_SHAPES, _LONGEST_PREFIX = 16, 400


def origin(line: str) -> tuple[int | None, str | None]:
    """The rank and host that printed a line, wherever among its prefixes they stand."""
    known, head = split_prefix(line), line[:_LONGEST_PREFIX]
    torch, other = (pattern.search(head) for pattern in _RANKS)
    rank = int(torch[1]) if torch else known.rank if known.rank is not None or not other else int(other[1])
    named = _HOSTS.search(head)
    return rank, known.host or (named[named.lastgroup or 0] if named else None)


def unwrapped(line: str) -> str:
    """A line that Docker or a log collector has put in a JSON object, behind its time. Any other is left as it is."""
    if not (line.startswith("{") and line.rstrip().endswith("}")):
        return line
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return line
    for key in ("log", "message", "textPayload", "MESSAGE"):
        if isinstance(text := record.get(key), str):
            time = next((record[key] for key in ("time", "timestamp", "@timestamp") if key in record), None)
            return f"{time} " * (isinstance(time, str) and bool(_PREFIX(time))) + " ".join(text.splitlines())
    return line


class LearnedPrefixes:
    """Prefixes of no known launcher, learned from what stands before lines whose own shape is known."""

    def __init__(self) -> None:
        self._shapes: dict[str, re.Pattern[str]] = {}

    def learn(self, before: str) -> None:
        """Its numbers may differ from line to line."""
        if not before or len(self._shapes) == _MOST_SHAPES or len(before) > _LONGEST_PREFIX:
            return
        if any(pattern.fullmatch(before) for pattern in self._shapes.values()) or not split_prefix(before).text.strip():
            return
        parts = (re.escape(part) for part in re.split(r"\s+", before.strip()))
        shape = re.sub(r"\d+", r"\\d++", r"\s*+".join(parts)).replace("stdout", "std(?:out|err)")
        self._shapes[shape] = re.compile(rf"\s*+{shape} ?")

    def body(self, line: str) -> str:
        """The line without them, and without the known ones."""
        ends = (found.end() for pattern in self._shapes.values() if (found := pattern.match(line)))
        return split_prefix(line[max(ends, default=0) :] if self._shapes else line).text
