"""A matrix, or one for each expert, cut into square blocks and padded with zeros to fill them."""

import enum
import functools
import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from perf_recipes.config.arithmetic import round_up


class Along(enum.IntEnum):
    """The direction in which a matmul sums over a matrix. Each is that axis of `Blocking.cut`'s result."""

    ROWS = 3
    COLUMNS = 1


class Blocking:
    """Consecutive runs of rows, each of which is a matrix with its own scales and shares no block with the next."""

    def __init__(self, counts: list[int], block: int, device: torch.device) -> None:
        self.counts, self.block, self.device = counts, block, device
        self.padded = [round_up(count, block) for count in counts]

    def cut(self, rows: Tensor) -> Tensor:
        """In FP32, as ``[blocks down, block, blocks across, block]``. It may share memory with ``rows``."""
        if missing := -rows.shape[1] % self.block:
            rows = F.pad(rows, (0, missing))
        if self.padded != self.counts:
            zeros = rows.new_zeros(self.block, rows.shape[1])
            rows = torch.cat(
                [part for run in rows.split_with_sizes(self.counts) for part in (run, zeros[: -len(run) % self.block])]
            )
        return rows.float().reshape(len(rows) // self.block, self.block, rows.shape[1] // self.block, self.block)

    def unpadded(self, rows: Tensor, width: int) -> Tensor:
        """The values that stand where `cut` was given some."""
        if self.padded == self.counts:
            return rows[:, :width]
        starts = itertools.accumulate(self.padded, initial=0)
        return torch.cat(
            [rows[start : start + count, :width] for start, count in zip(starts, self.counts, strict=False)]
        )

    def largest(self, magnitudes: Tensor) -> Tensor:
        """Each matrix's largest, or zero if it is empty. The first axis of ``magnitudes`` counts blocks down."""
        if len(self.counts) == 1 and len(magnitudes):
            return magnitudes.amax().view(1)
        found = magnitudes.new_zeros(len(self.counts))
        return found.scatter_reduce_(0, self._owners, magnitudes.amax((1, 2, 3)), "amax")

    def spread(self, values: Tensor) -> Tensor:
        """One value for each matrix, shaped to multiply its blocks."""
        return (values if len(self.counts) == 1 else values[self._owners]).view(-1, 1, 1, 1)

    @functools.cached_property
    def _owners(self) -> Tensor:
        owners = [index for index, rows in enumerate(self.padded) for _ in range(rows // self.block)]
        return torch.tensor(owners, dtype=torch.int64, device=self.device)
