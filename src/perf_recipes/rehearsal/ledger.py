"""What a rehearsed rank has done so far. Each rehearsal has a process of its own, and so one ledger."""

import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Literal, NamedTuple

Role = Literal["forward", "recompute", "input gradient", "weight gradient", "padding", "optimizer"]
Phase = Literal["forward", "backward", "optimizer", "loop"]
Call = Literal["kernel", "op", "collective", "wait", "host read", "host wait", "graph", "group"]


class Matmul(NamedTuple):
    """A kind of matrix product. `weight` is the shape, outputs by inputs, of the weight that it serves, if any."""

    kind: Literal["linear", "experts", "attention", "scan", "Newton-Schulz"]
    weight: tuple[int, int] | None
    role: Role
    precision: str


class Collective(NamedTuple):
    """A kind of communication, and the process group that it runs in."""

    op: str
    group: str
    group_size: int


class HostRead(NamedTuple):
    """A place where the host waits for the GPU."""

    phase: Phase
    place: str


class Transfer(NamedTuple):
    """One send or receive. `peer` is a rank of the whole job."""

    direction: Literal["send", "recv"]
    peer: int
    group: str
    bytes: int


@dataclass(slots=True)
class Tally:
    """The work of one step, or of one CUDA graph."""

    flops: Counter[Matmul] = field(default_factory=Counter)
    collective_calls: Counter[Collective] = field(default_factory=Counter)
    collective_bytes: Counter[Collective] = field(default_factory=Counter)
    host_reads: Counter[HostRead] = field(default_factory=Counter)
    kernels: Counter[str] = field(default_factory=Counter)
    """Calls of each stand-in."""
    events: Counter[str] = field(default_factory=Counter)
    """"graph captures", "graph replays" and "bytes offloaded"."""
    transfers: list[Transfer] = field(default_factory=list)

    def counters(self) -> dict[str, Counter[object]]:
        """Every field that adds up, by name."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__ if name != "transfers"}

    def add(self, other: "Tally") -> None:
        """Count `other` as well."""
        for name, counter in other.counters().items():
            getattr(self, name).update(counter)
        self.transfers += other.transfers


@dataclass(slots=True, eq=False)
class Pool:
    """The private memory of CUDA graphs. It holds the most that their captures needed, for as long as they exist."""

    live: int = 0
    held: int = 0
    graphs: int = 0


class Ledger:
    """Bytes on the GPU, and the tally of the work since the last `take`."""

    def __init__(self) -> None:
        self.live = self.peak = 0
        self.tally = Tally()
        self.stand_ins: set[str] = set()
        self.capturing = False
        self.pool: Pool | None = None
        """Where new tensors go, if not to ordinary memory."""
        self.routed_rows: int | None = None
        """How many of the rows that this rank's experts were last given are tokens. The rest are padding."""
        self.observer: Callable[[Call, str, tuple[Any, ...]], None] | None = None
        """Hears of each call to the GPU, in order, with its name and arguments."""
        self._deferred: Counter[Pool | None] | None = None

    def take(self) -> tuple[Tally, int]:
        """The tally and the peak bytes since the last call."""
        taken = self.tally, self.peak
        self.tally, self.peak = Tally(), self.live
        return taken

    def allocate(self, size: int, pool: Pool | None) -> None:
        """Take `size` bytes, or give them back if it is negative."""
        if self._deferred is not None:
            self._deferred[pool] += size
            return
        if pool is not None:
            pool.live += size
            held = max(pool.held, pool.live) if pool.graphs else pool.live
            size, pool.held = held - pool.held, held
        self.live += size
        if self.live > self.peak:
            self.peak = self.live

    @contextlib.contextmanager
    def in_one_kernel(self) -> Iterator[None]:
        """Count only the memory that outlasts the block."""
        outer, net = self._deferred, Counter[Pool | None]()
        self._deferred = net
        try:
            yield
        finally:
            self._deferred = outer
            for pool, size in net.items():
                self.allocate(size, pool)

    def issued(self, kind: Call, name: str, *arguments: Any) -> None:
        """Tell the observer, if there is one."""
        if self.observer:
            self.observer(kind, name, arguments)

    def used(self, stand_in: str, *arguments: Any) -> None:
        """Note one call of a stand-in."""
        self.issued("kernel", stand_in, *arguments)
        self.stand_ins.add(stand_in)
        self.tally.kernels[stand_in] += 1

    def communicated(self, collective: Collective, size: int, *details: Any) -> None:
        """Note one collective, whose larger buffer has `size` bytes."""
        self.issued("collective", f"{collective.op} in {collective.group}", collective.group_size, size, *details)
        self.tally.collective_calls[collective] += 1
        self.tally.collective_bytes[collective] += size

    def multiplied(self, matmul: Matmul, flops: int) -> None:
        """Note one product. A forward one that runs inside the backward pass is recompute."""
        if matmul.role == "forward" and _in_backward():
            matmul = matmul._replace(role="recompute")
        self.tally.flops[matmul] += flops

    def multiplied_by_experts(self, rows: int, weight: tuple[int, int], role: Role, precision: str) -> None:
        """Note the products of all local experts, which share `rows` among them."""
        tokens, each = min(rows, self.routed_rows or rows), 2 * weight[0] * weight[1]
        self.multiplied(Matmul("experts", weight, role, precision), tokens * each)
        if rows > tokens:
            self.multiplied(Matmul("experts", weight, "padding", precision), (rows - tokens) * each)

    def read_on_host(self) -> None:
        """Note that the host waits for the GPU here, which CUDA forbids while a graph is captured."""
        self.refuse_in_capture()
        self.issued("host read", "")
        self.tally.host_reads[_where(sys._getframe(1))] += 1

    def refuse_in_capture(self) -> None:
        """Fail as CUDA does when the host waits for a stream that is being captured."""
        if self.capturing:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")


def _in_backward() -> bool:
    return bool(sys.modules["torch"]._C._current_graph_task_id() != -1)


def in_optimizer() -> bool:
    """Whether the caller is a part of the optimizer's step."""
    return _where(sys._getframe(1)).phase == "optimizer"


def _where(frame: FrameType | None) -> HostRead:
    place, phase = "", "loop"
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if not place and not module.startswith(("torch.", "perf_recipes.rehearsal.", "contextlib")):
            place = f"{module}.{frame.f_code.co_qualname}"
        if module == "megatron.core.pipeline_parallel.schedules":
            return HostRead("backward" if _in_backward() else "forward", place)
        if module.startswith("megatron.core.optimizer"):
            phase = "optimizer"
        frame = frame.f_back
    return HostRead("optimizer" if phase == "optimizer" else "loop", place)


LEDGER = Ledger()
