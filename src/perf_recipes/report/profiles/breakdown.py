"""A trace's steps, with each instant given to one part and one module."""

import heapq
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from perf_recipes.errors import ConfigError
from perf_recipes.logs.lines import Source
from perf_recipes.report.profiles.host import Host, Scope, follow_host
from perf_recipes.report.profiles.parts import Part, kernel_part, module_part
from perf_recipes.report.profiles.trace import Event, Thread, Trace, read_trace
from perf_recipes.results import marks

TOLERANCE = 0.05
"""How far the sum of the parts may be from the step time in the log."""
_STEP = re.compile(rf"(?:{marks.STEP}|ProfilerStep#)(\d{{1,12}})")
# When several things happen at once, the instant goes to the last of these.
_LOOP, _AUTOGRAD, _COMMUNICATING, _COMPUTING = range(4)


@dataclass(frozen=True, slots=True)
class Profile:
    """One rank's trace. Times are seconds, as means over its steps."""

    name: str
    rank: int | None
    device: str
    """The GPU's name, "GPU", or "CPU" for a trace with no kernels."""
    steps: tuple[int, ...]
    """Empty if the trace marks none; then all of it counts as one."""
    parts_s: dict[str, float]
    modules_s: dict[str, tuple[float, float]]
    """Forward and backward, longest first. Submodules and exposed communication are left out."""
    unrecognized_s: dict[str, float]
    communication_s: float
    """All of it, hidden or not."""
    logged_step_s: float | None = None
    """The same steps by the training loop's own clock."""

    @property
    def step_s(self) -> float:
        """The sum of the parts."""
        return sum(self.parts_s.values())

    @property
    def error(self) -> float | None:
        """The fraction by which that is over the logged step time."""
        return self.step_s / self.logged_step_s - 1 if self.logged_step_s else None

    @property
    def adds_up(self) -> bool | None:
        """`None` without a log to hold it to."""
        return None if self.error is None else abs(self.error) <= TOLERANCE

    def to_json(self) -> dict[str, Any]:
        """An entry of `profiles` in `report --json`."""
        names = "name rank device step_s logged_step_s adds_up parts_s communication_s unrecognized_s"
        modules = {path: {"forward": first, "backward": second} for path, (first, second) in self.modules_s.items()}
        return {name: getattr(self, name) for name in names.split()} | {"steps": list(self.steps), "modules_s": modules}


class _Span(NamedTuple):
    start: int
    end: int
    priority: int
    part: Part
    scope: Scope


def read_profile(source: Source) -> Profile:
    """Where the steps in a trace of PyTorch's profiler went.

    Raises:
        ConfigError: The file cannot be read, or is no such trace.
    """
    return profile_of(read_trace(source), str(source))


def profile_of(trace: Trace, name: str) -> Profile:
    """Of a trace with several GPUs, the one with the most kernels."""
    host = follow_host(trace)
    gpu = Counter(kernel.thread[0] for kernel in trace.kernels).most_common(1)
    kernels = [kernel for kernel in trace.kernels if kernel.thread[0] == gpu[0][0]]
    steps = {int(found[1]): one for one in (*trace.operators, *trace.ranges) if (found := _STEP.fullmatch(one.name))}
    windows = _windows(trace, kernels, steps)
    if not any(end > start for start, end in windows):
        raise ConfigError(f"{name} covers no time. Record it again.")
    loop = next(iter(steps.values())).thread if steps else _busiest(trace)
    spans = [*_host_spans(host, loop, on_gpu=bool(kernels)), *_kernel_spans(kernels, host)]
    each = 1e-9 / len(windows)
    parts, unknown, passes = Counter[Part](), Counter[str](), (Counter[str](), Counter[str]())
    for length, span in _winners(spans, windows):
        parts[span.part] += length
        if span.part is Part.UNRECOGNIZED:
            unknown[_printable(span.scope.name)] += length
        if span.scope.module and span.part is not Part.COMMUNICATION:
            passes[span.scope.is_backward][span.scope.module] += length
    transfers = _winners([span for span in spans if span.part is Part.COMMUNICATION], windows)
    return Profile(
        _printable(name, 4096),
        trace.rank,
        (trace.gpu or "GPU") if kernels else "CPU",
        tuple(sorted(steps)),
        {part.name.lower(): parts[part] * each for part in Part},
        {
            _printable(path): (passes[0][path] * each, passes[1][path] * each)
            for path, _ in (passes[0] + passes[1]).most_common()
        },
        {kernel: length * each for kernel, length in unknown.most_common()},
        sum(length for length, span in transfers if span.part is Part.COMMUNICATION) * each,
    )


def _printable(name: str, most: int = 300) -> str:
    return "".join(char if char.isprintable() else "?" for char in name[:most])


def _busiest(trace: Trace) -> Thread | None:
    return next((thread for thread, _ in Counter(one.thread for one in trace.operators).most_common(1)), None)


def _windows(trace: Trace, kernels: list[Event], steps: Mapping[int, Event]) -> list[tuple[int, int]]:
    """The host's steps. It may run ahead of the GPU, so the last ends with the last kernel that it launched."""
    if not steps:
        events = kernels or trace.operators
        return [(min(one.start for one in events), max(one.end for one in events))]
    *earlier, (start, end) = sorted((step.start, step.end) for step in steps.values())
    launched = {launch.correlation for launch in trace.launches if launch.start < end}
    return [*earlier, (start, max([end, *(kernel.end for kernel in kernels if kernel.correlation in launched)]))]


def _in_scope(part: Part, scope: Scope) -> Part:
    """Where work is done says more than its name does."""
    if part in (Part.COMMUNICATION, Part.QUANTIZING):
        return part
    return scope.marked or (module_part(scope.module) if scope.module else None) or part


def _kernel_spans(kernels: list[Event], host: Host) -> Iterator[_Span]:
    for kernel in kernels:
        scope = Scope() if kernel.correlation is None else host.launches.get(kernel.correlation, Scope())
        part = _in_scope(kernel_part(kernel.name), scope)
        priority = _COMMUNICATING if part is Part.COMMUNICATION else _COMPUTING
        yield _Span(kernel.start, kernel.end, priority, part, scope._replace(name=kernel.name))


def _host_spans(host: Host, loop: Thread | None, *, on_gpu: bool) -> Iterator[_Span]:
    """Beside a GPU, the host says only in which module the GPU was left idle. On a CPU, its operators are the work."""
    for thread, stretches in host.threads.items():
        for start, end, scope in stretches:
            waiting = _LOOP if thread == loop else _AUTOGRAD
            if on_gpu:
                if thread == loop or scope.is_backward:
                    yield _Span(start, end, waiting, Part.IDLE, scope)
            elif Part.COMMUNICATION in (scope.operator, scope.marked):
                yield _Span(start, end, _COMMUNICATING, Part.COMMUNICATION, scope)
            elif thread == loop or scope.is_backward:
                part = _in_scope(scope.operator or Part.IDLE, scope)
                yield _Span(start, end, _COMPUTING if scope.operator else waiting, part, scope)


def _winners(spans: list[_Span], windows: list[tuple[int, int]]) -> Iterator[tuple[int, _Span]]:
    """The windows, cut wherever the span that takes their time changes. Of equal ones, the earliest keeps it."""
    spans = sorted(spans, key=lambda span: span.start)
    nothing, running, index = _Span(0, 0, _LOOP, Part.IDLE, Scope()), list[tuple[int, int]](), 0
    for now, end in windows:
        while now < end:
            while index < len(spans) and spans[index].start <= now:
                heapq.heappush(running, (-spans[index].priority, index))
                index += 1
            while running and spans[running[0][1]].end <= now:
                heapq.heappop(running)
            span = spans[running[0][1]] if running else nothing
            until = min(end, span.end if running else end, spans[index].start if index < len(spans) else end)
            yield until - now, span
            now = until
