"""What differs between our trace of a rank and Bridge's."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from comparison.trace import STEADY, Event, Phase, Trace

MEMORY_MARGIN = 0.01
_LARGEST_BATCH = 16 * 2**20  # bytes of tokens and labels that a rank may need for a traced step
_ONLY_IF_OURS = ("model.", "ddp.", "optimizer.")  # Bridge's configs are subclasses, with fields of their own


class Difference(NamedTuple):
    """`subject` is the name of a fact, or a phase and what was done in it. A side that lacks it has `None`."""

    subject: str
    ours: str | None
    bridge: str | None

    def __str__(self) -> str:
        return f"{self.subject}: ours {self.ours}, Bridge's {self.bridge}"


def between(ours: Trace, bridge: Trace) -> Iterator[Difference]:
    for key in ours.facts | bridge.facts:
        if ours.facts.get(key) != bridge.facts.get(key) and (key in ours.facts or not key.startswith(_ONLY_IF_OURS)):
            yield Difference(key, ours.facts.get(key), bridge.facts.get(key))
    if STEADY not in ours.phases:
        return
    for name, phase in ours.phases.items():
        yield from _library_calls(name, phase.library, bridge.phases[name].library)
        yield from _own_work(name, phase, bridge.phases[name])
    if ours.peak_bytes > (1 + MEMORY_MARGIN) * bridge.peak_bytes:
        yield Difference("peak memory", *(f"{trace.peak_bytes / 2**30:.2f} GiB" for trace in (ours, bridge)))


def _library_calls(phase: str, ours: list[Event], bridge: list[Event]) -> Iterator[Difference]:
    """Calls that one loop makes more often than the other; then the first that is out of order among the rest."""
    if ours == bridge:
        return
    counts = Counter(ours), Counter(bridge)
    for event in dict.fromkeys(ours + bridge):
        if counts[0][event] != counts[1][event]:
            yield Difference(
                f"{phase}: {event}", *(f"{count[event]} times" if count[event] else None for count in counts)
            )
    shared = [[event for event in events if counts[0][event] == counts[1][event]] for events in (ours, bridge)]
    for index, (left, right) in enumerate(zip(*shared, strict=True)):
        if left != right:
            yield Difference(f"{phase}: order of calls, from call {index + 1}", str(left), str(right))
            return


def _own_work(name: str, ours: Phase, bridge: Phase) -> Iterator[Difference]:
    """The loops keep their books differently. That is a difference only where ours costs more."""
    for what, measure in {
        "host reads": lambda phase: phase.host_reads,
        "collectives": lambda phase: phase.collectives,
        "the loop's waits for the GPU": lambda phase: sum(event.kind.startswith("host") for event in phase.loop),
        "the loop's own kernels": lambda phase: sum(event.kind in ("op", "kernel") for event in phase.loop),
        "bytes of the loop's largest tensor": lambda phase: max(phase.loop_bytes, _LARGEST_BATCH),
    }.items():
        if measure(ours) > measure(bridge):
            yield Difference(f"{name}: {what}", str(measure(ours)), str(measure(bridge)))
