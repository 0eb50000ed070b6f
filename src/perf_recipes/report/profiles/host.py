"""What each of the host's threads was doing at each instant: in which module, which pass and which operator."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from perf_recipes.report.profiles.parts import Part, operator_part
from perf_recipes.report.profiles.trace import Event, Thread, Trace
from perf_recipes.results import marks

_BACKWARD_NODE = "autograd::engine::evaluate_function"
_OWN_PARTS = {marks.OPTIMIZER: Part.OPTIMIZER, marks.QUANTIZE: Part.QUANTIZING, marks.PIPELINE_WAIT: Part.COMMUNICATION}
_RANGE, _FORWARD_END, _BACKWARD_END, _LAUNCH = range(4)


class Scope(NamedTuple):
    """What holds an instant.

    Attributes:
        marked: The part that a range gives to all within it, such as the optimizer's.
        operator: The part of the operator that is running, if one is.
        name: That operator's.
    """

    module: str | None = None
    is_backward: bool = False
    marked: Part | None = None
    operator: Part | None = None
    name: str = ""

    def entering(self, name: str) -> "Scope":
        """The scope inside a range or an operator."""
        if name.startswith(marks.MODULE):
            return self._replace(module=name.removeprefix(marks.MODULE))
        if name == marks.BACKWARD or name.startswith(_BACKWARD_NODE):
            return self._replace(is_backward=True)
        if marked := _OWN_PARTS.get(marks.OPTIMIZER if name.startswith("Optimizer.step#") else name):
            return self._replace(marked=marked)
        part = operator_part(name)
        if part and self.operator in (None, Part.MEMORY_BOUND):  # aten::linear holds aten::mm, which holds copies
            return self._replace(operator=part, name=name)
        return self


@dataclass(slots=True)
class _Frame:
    end: int
    name: str
    scope: Scope


@dataclass(slots=True)
class _Stack:
    """One thread's open ranges, and its time so far as stretches of one scope each."""

    frames: list[_Frame] = field(default_factory=list)
    stretches: list[tuple[int, int, Scope]] = field(default_factory=list)
    now: int = 0

    @property
    def scope(self) -> Scope:
        return self.frames[-1].scope if self.frames else Scope()

    def advance(self, time: int, *, closing: bool = True) -> None:
        """Without `closing`, a range that ends at this very time stays open."""
        while self.frames and self.frames[-1].end < time + closing:
            self._pass(self.frames[-1].end)
            self.frames.pop()
        self._pass(time)

    def _pass(self, time: int) -> None:
        if self.frames and time > self.now:
            if self.stretches and self.stretches[-1][1:] == (self.now, self.scope):
                self.now = self.stretches.pop()[0]
            self.stretches.append((self.now, time, self.scope))
        self.now = max(self.now, time)

    def link(self, module: str | None) -> None:
        """The innermost autograd node is the backward pass of an operator of `module`."""
        for frame in reversed(self.frames):
            frame.scope = frame.scope._replace(module=module)
            if frame.name.startswith(_BACKWARD_NODE):
                return


class Host(NamedTuple):
    """The stretches of each thread, and the scope of each kernel's launch by its correlation."""

    threads: dict[Thread, list[tuple[int, int, Scope]]]
    launches: dict[int, Scope]


def _in_order(trace: Trace) -> Iterator[tuple[int, Event]]:
    """Of those that start together, the longer holds the shorter, and instants come last."""
    kinds = {
        _RANGE: [*trace.ranges, *trace.operators],
        _FORWARD_END: trace.forward_ends,
        _BACKWARD_END: trace.backward_ends,
        _LAUNCH: trace.launches,
    }
    events = itertools.chain.from_iterable(((kind, event) for event in found) for kind, found in kinds.items())
    return iter(sorted(events, key=lambda one: (one[1].start, one[0], -one[1].end)))


def follow_host(trace: Trace) -> Host:
    """One pass in order of time, so that an operator's module is known before its backward pass comes."""
    stacks, launches, modules = defaultdict[Thread, _Stack](_Stack), {}, {}
    for kind, event in _in_order(trace):
        stack = stacks[event.thread]
        stack.advance(event.start, closing=kind == _RANGE)
        if kind == _RANGE:
            stack.frames.append(_Frame(event.end, event.name, stack.scope.entering(event.name)))
        elif kind == _LAUNCH and event.correlation is not None:
            launches[event.correlation] = stack.scope
        elif kind == _FORWARD_END:
            modules[event.correlation] = stack.scope.module
        elif kind == _BACKWARD_END and stack.scope.is_backward:
            stack.link(modules.pop(event.correlation, None))
    for stack in stacks.values():
        stack.advance(max((frame.end for frame in stack.frames), default=0))
    return Host({thread: stack.stretches for thread, stack in stacks.items()}, launches)
