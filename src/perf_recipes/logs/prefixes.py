"""What launchers put before a line, and the rank, host and time that it tells."""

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
