"""Reading a trace in Chrome's format, as PyTorch's profiler writes it. It is streamed, since it may be gigabytes."""

import contextlib
import decimal
import io
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from perf_recipes.errors import ConfigError
from perf_recipes.files.opener import as_text, open_bytes
from perf_recipes.logs.lines import Source

_HEAD = 1 << 21  # the devices and the process groups come before the events
_SUFFIXES = (".json", ".json.gz", ".json.xz", ".json.zst")
_OPERATORS, _RANGES = ("cpu_op", "operator"), ("user_annotation",)
_LAUNCHES = ("cuda_runtime", "cuda_driver", "runtime")
_KERNELS = ("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset")
_LATEST_US = 10**18

type Thread = tuple[str, str]


class Event(NamedTuple):
    """Times are in nanoseconds."""

    start: int
    end: int
    name: str
    thread: Thread
    correlation: int | None = None
    """What a kernel shares with the call that launched it."""


@dataclass(slots=True)
class Trace:
    """The events that tell where time went."""

    rank: int | None = None
    gpu: str | None = None
    operators: list[Event] = field(default_factory=list)
    ranges: list[Event] = field(default_factory=list)
    launches: list[Event] = field(default_factory=list)
    kernels: list[Event] = field(default_factory=list)
    """With copies and fills. A kernel's thread is its GPU and stream."""
    forward_ends: list[Event] = field(default_factory=list)
    """Instants that share their `correlation` with one of `backward_ends`: an operator, and its backward pass."""
    backward_ends: list[Event] = field(default_factory=list)


@contextlib.contextmanager
def _opened(source: Source) -> Iterator[io.TextIOWrapper]:
    with open_bytes(source) as stream, as_text(stream, "replace") as text:
        yield text


def is_trace(source: Source) -> bool:
    """A log collector's JSON is not. Nor is a file that cannot be read, unless it has PyTorch's name for a trace."""
    if not (name := Path(source).name).endswith(_SUFFIXES):
        return False
    if ".pt.trace." in name:
        return True
    try:
        with _opened(source) if Path(source).is_file() else contextlib.nullcontext(io.StringIO()) as text:
            return re.search(r'"traceEvents"\s*:', text.read(_HEAD)) is not None
    except OSError:
        return False


class _Utf8:
    """The parser takes only valid UTF-8, which the names in a trace sometimes are not."""

    def __init__(self, head: str, text: io.TextIOWrapper) -> None:
        self._head, self._text = io.StringIO(head), text

    def read(self, size: int) -> bytes:
        return (self._head.read(size) or self._text.read(size)).encode()


def read_trace(source: Source) -> Trace:
    """Raises `ConfigError` if the file cannot be read, or is no whole trace."""
    import ijson  # a job's container does not need it

    trace = Trace()
    try:
        with _opened(source) as text:
            head = text.read(_HEAD)
            if found := re.search(r'"distributedInfo"\s*:\s*\{[^{\[]*?"rank"\s*:\s*(\d{1,9})', head):
                trace.rank = int(found[1])
            if found := re.search(r'"deviceProperties"\s*:\s*\[[^\]]{0,200}?"name"\s*:\s*"([ -!#-~]{1,80})"', head):
                trace.gpu = found[1]
            for event in ijson.items(_Utf8(head, text), "traceEvents.item"):
                _add(trace, event)
    except OSError as error:
        raise ConfigError(f"{source} cannot be read: {error.strerror or error}. Copy the trace again.") from None
    except (ijson.JSONError, ValueError, TypeError, KeyError, AttributeError, ArithmeticError):
        raise ConfigError(
            f"{source} is cut short or damaged, or is not a trace of PyTorch's profiler. Copy it or record it again."
        ) from None
    if not (trace.operators or trace.kernels):
        raise ConfigError(f"{source} has no PyTorch operators and no GPU kernels. Record a trace with -pyp true.")
    return trace


def _nanoseconds(microseconds: Any) -> int:
    if not abs(exact := decimal.Decimal(microseconds)) < _LATEST_US:
        raise ValueError(microseconds)
    return int(exact * 1000)


def _add(trace: Trace, event: dict[str, Any]) -> None:
    kind, category = event.get("ph"), str(event.get("cat")).lower()
    if kind == "X" and category in (*_OPERATORS, *_RANGES, *_LAUNCHES, *_KERNELS):
        if category in _OPERATORS or category in _RANGES:
            into = trace.operators if category in _OPERATORS else trace.ranges
        else:
            into = trace.launches if category in _LAUNCHES else trace.kernels
        length, shared = max(_nanoseconds(event["dur"]), 0), (event.get("args") or {}).get("correlation")
    elif kind in ("s", "f") and category in ("fwdbwd", "forward_backward"):
        into, length, shared = trace.forward_ends if kind == "s" else trace.backward_ends, 0, event["id"]
    else:
        return
    start, name = _nanoseconds(event["ts"]), sys.intern(str(event.get("name")))
    thread = sys.intern(str(event.get("pid"))), sys.intern(str(event.get("tid")))
    into.append(Event(start, start + length, name, thread, None if shared is None else int(shared)))
