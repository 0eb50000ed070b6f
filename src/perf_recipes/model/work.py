"""Amounts of work, whatever the hardware: FLOPs, bytes of memory traffic, kernel launches and collectives."""

from collections.abc import Iterable
from typing import Literal, NamedTuple, Self


class Collective(NamedTuple):
    """An exchange among `ranks` ranks that are `stride` apart."""

    group: str
    """A name from `parallel.rank_groups`."""
    operation: Literal["all_gather", "reduce_scatter", "all_reduce", "alltoall", "sendrecv", "dispatch"]
    """NCCL's, or the all-to-all of DeepEP, HybridEP and NCCL EP."""
    ranks: int
    stride: int
    size: float
    """The bytes of a rank's larger buffer, as nccl-tests counts them."""
    payload: str = "activations"


class Work(dict[str | Collective, float]):
    """Amounts by name, and for each collective its number of calls.

    FLOPs: `matmul.FORMAT`, `grouped.FORMAT`, `fused.FORMAT`, `attention`, `attention.fp8`, and `softmax` in scores.
    Bytes: `operands`, `elementwise`, `quantizing`, `split_quantizing`, `routing`, `expert_bias`, `fused_bias`, `scan`
    and `scores`. Counts: `kernels`, `launches`, `expert_launches`, `host_reads`.
    """

    def __missing__(self, name: str | Collective) -> float:
        return 0.0

    def add(self, other: "Work", times: float = 1) -> Self:
        """Add `other` in place."""
        if times == 1 and not self:
            self.update(other)
            return self
        for name, amount in other.items():
            self[name] = self[name] + times * amount if name in self else times * amount
        return self

    def forward(self) -> "Work":
        """The forward pass of work that covers both: half the communication, and a third of the rest."""
        return Work({name: amount / (3 if isinstance(name, str) else 2) for name, amount in self.items()})


def total(parts: Iterable[Work]) -> Work:
    """The sum, as new work."""
    result = Work()
    for part in parts:
        result.add(part)
    return result
