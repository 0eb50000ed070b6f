"""One collective on buffers whose right answer is known at every position."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

_PERIOD = 251
"""A prime, so that a block in the wrong place does not hold the right values."""
_CHUNK = 1 << 24
_MARKS = 1024
"""Each rank adds its place modulo this, which keeps sums over 20,000 ranks exact in FP32."""


class Collective:
    """FP32 buffers for `size` bytes, rounded down to divide among `ranks`, of which this process is one."""

    def __init__(self, name: str, size: int, ranks: list[int], group: Any, device: torch.device) -> None:
        self.name, self.ranks, self.group, self.place = name, ranks, group, ranks.index(dist.get_rank())
        parts = len(ranks) if name in ("all_gather", "reduce_scatter", "alltoall") else 1
        self.count = max(size // 4 // parts, 1)
        self.size = 4 * self.count * parts
        self.sent = torch.zeros(self.count * (1 if name == "all_gather" else parts), device=device)
        self.received = self.sent
        if name not in ("all_reduce", "broadcast"):
            self.received = torch.zeros(self.count * (1 if name == "reduce_scatter" else parts), device=device)

    def __call__(self) -> None:
        """Run it once."""
        ranks, group = self.ranks, self.group
        if self.name == "all_reduce":
            dist.all_reduce(self.sent, group=group)
        elif self.name == "broadcast":
            dist.broadcast(self.sent, ranks[0], group=group)
        elif self.name == "all_gather":  # Newer torch has renamed these two.
            getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(self.received, self.sent, group=group)
        elif self.name == "reduce_scatter":
            getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)(self.received, self.sent, group=group)
        elif self.name == "alltoall":
            dist.all_to_all_single(self.received, self.sent, group=group)
        else:
            send = dist.P2POp(dist.isend, self.sent, ranks[(self.place + 1) % len(ranks)], group)
            receive = dist.P2POp(dist.irecv, self.received, ranks[self.place - 1], group)
            for request in dist.batch_isend_irecv([send, receive]):
                request.wait()

    def wrong_values(self) -> int:
        """Run it on known values, and count the elements that differ from the answer."""
        self.received.fill_(-1)
        for chunk, positions in _chunks(self.sent):
            chunk.copy_(positions % _PERIOD + self.place % _MARKS)
        self()
        wrong = sum(int((chunk != self._answer(positions)).sum()) for chunk, positions in _chunks(self.received))
        self.sent.zero_()  # or repeated sums would overflow
        return wrong

    def _answer(self, positions: torch.Tensor) -> torch.Tensor:
        ranks, own = len(self.ranks), self.place * self.count
        if self.name in ("all_reduce", "reduce_scatter"):
            start = own if self.name == "reduce_scatter" else 0
            return (positions + start) % _PERIOD * ranks + sum(place % _MARKS for place in range(ranks))
        if self.name in ("all_gather", "alltoall"):
            start = own if self.name == "alltoall" else 0
            return (positions % self.count + start) % _PERIOD + positions // self.count % _MARKS
        return positions % _PERIOD + (0 if self.name == "broadcast" else (self.place - 1) % ranks % _MARKS)


def _chunks(buffer: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    for start in range(0, len(buffer), _CHUNK):
        chunk = buffer[start : start + _CHUNK]
        yield chunk, torch.arange(start, start + len(chunk), device=buffer.device)
