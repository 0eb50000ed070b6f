"""One run of a collective benchmark, whichever format it was read from."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from perf_recipes.logs.failures import Failure

COLLECTIVES = (
    *("all_reduce", "all_gather", "reduce_scatter", "alltoall", "sendrecv"),
    *("broadcast", "reduce", "gather", "scatter", "hypercube"),
)


def bus_factor(collective: str, ranks: int) -> float:
    """Bus bandwidth over algorithm bandwidth, as nccl-tests defines it."""
    if collective == "all_reduce":
        return 2 * (ranks - 1) / ranks
    return 1 if collective in ("broadcast", "reduce", "sendrecv", "hypercube") else (ranks - 1) / ranks


def size_text(size: float) -> str:
    """Bytes in binary units."""
    unit = min(max(int(size * 1.001).bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**unit:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[unit]}"


class Timing(NamedTuple):
    """Half of a row. Bandwidths are in GB/s, and `wrong` is `None` where results were not checked."""

    time_us: float
    algbw: float
    busbw: float
    wrong: float | None


class Row(NamedTuple):
    """One message size. `halves` holds the out-of-place timing, then the in-place one."""

    size: int
    elements: int
    dtype: str
    redop: str | None
    root: int | None
    halves: tuple[Timing, ...]

    @property
    def busbw(self) -> float:
        """That of the slower half."""
        return min(half.busbw for half in self.halves)


class Device(NamedTuple):
    """A `Rank` line."""

    rank: int
    group: int
    host: str
    name: str
    process: str = ""
    bus: str = ""


@dataclass(slots=True)
class Run:
    """What a log says of one run. A row of a table of pairs has a single `Row`, whose size is 0 for unknown."""

    source: str
    collective: str | None = None
    named: Literal["log", "user", "inferred", "guessed"] | None = None
    """Where the collective's name is from. It is guessed when the rows fit more than one."""
    version: str | None = None
    label: str | None = None
    """Which of a recipe's groups `fabric bench` measured."""
    ranks: int | None = None
    """The size of one communicator."""
    devices: list[Device] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    out_of_bounds: int | None = None
    avg_busbw: float | None = None
    ended: bool = False
    below_own_limit: bool = False
    """The footer says that the average is under NCCL_TESTS_MIN_BW."""
    error: str | None = None
    failed_host: str | None = None
    trouble: Failure | None = None
    """An error that another program printed among its lines, such as the driver's Xid."""
    is_table_row: bool = False

    @property
    def status(self) -> Literal["complete", "failed", "truncated"]:
        """Whether it ended, not whether it was fast."""
        return "failed" if self.error else "complete" if self.ended else "truncated"

    @property
    def largest(self) -> Row | None:
        """The row of the largest message: the slowest, if that size was run several times."""
        return max(self.rows, key=lambda row: (row.size, -row.busbw), default=None)

    @property
    def products(self) -> list[str]:
        """The GPUs' names, but for the one that early drivers give to all."""
        return sorted({device.name for device in self.devices} - {"", "NVIDIA Graphics Device"})

    @property
    def hosts(self) -> list[str]:
        """Sorted. It is empty unless the log lists its ranks from the first."""
        listed = self.devices and self.devices[0].rank == 0 and self.devices[-1].rank == len(self.devices) - 1
        return sorted({device.host for device in self.devices}) if listed else []
