"""What a traced rank did, as plain data."""

from dataclasses import dataclass, field
from typing import NamedTuple

START_UP, STEADY, TEARDOWN = "start-up", "steady step", "teardown"


class Event(NamedTuple):
    """One call to the GPU."""

    kind: str
    """One of the rehearsal ledger's: a library's "kernel", torch's "op", "collective", "wait", "host read"..."""
    name: str
    arguments: str
    stream: str
    place: str

    def __str__(self) -> str:
        return f"{self.kind} {self.name}({self.arguments}) on {self.stream}, in {self.place}"


@dataclass(slots=True)
class Phase:
    """Start-up, one step, or teardown."""

    library: list[Event] = field(default_factory=list)
    """What Megatron-Core and Transformer Engine issued for the model and the optimizer, in order."""
    loop: list[Event] = field(default_factory=list)
    """What the loop issued itself: for batches, the loss, the log and timers."""
    loop_bytes: int = 0
    """The size of the largest tensor that the loop's own ops were given."""
    host_reads: int = 0
    collectives: int = 0
    """Like `host_reads`, of the libraries and the loop together, with those that a graph replays."""
    peak_bytes: int = 0


@dataclass(slots=True)
class Trace:
    """One rank of one loop."""

    facts: dict[str, str] = field(default_factory=dict)
    """Config fields, variables, parameters and so on, by dotted names such as `model.num_layers`."""
    replaced: dict[str, tuple[str, str]] = field(default_factory=dict)
    """For each key of which Bridge was given our value: that, and its own."""
    phases: dict[str, Phase] = field(default_factory=dict)

    @property
    def peak_bytes(self) -> int:
        return max(phase.peak_bytes for phase in self.phases.values())
