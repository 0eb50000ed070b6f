"""Userbuffers, through which a tensor-parallel collective runs under its matmul."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from perf_recipes.rehearsal.gpu.driver import Stream, nothing
from perf_recipes.rehearsal.gpu.memory import empty, unowned
from perf_recipes.rehearsal.ledger import LEDGER, Collective
from perf_recipes.rehearsal.stand_ins.library import require


class CommOverlap:
    """One registered buffer. It lies outside torch's allocator, but on the GPU, and so is counted."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, helper: Any, tp_size: int, *args: Any, **tuning: Any):
        LEDGER.used(f"transformer_engine_torch.{type(self).__name__}", shape, dtype, tp_size, args, tuning)
        self._buffer, self._ranks = empty(shape, dtype), tp_size
        self._is_atomic = bool(tuning.get("atomic_gemm"))

    def _check(self, elements: int, local_chunk: bool) -> None:
        require(
            elements * (self._ranks if local_chunk else 1) == self._buffer.numel(),
            f"Invalid shape for a Userbuffers buffer (requested size={elements}, local_chunk={local_chunk}, "
            f"tensor_parallel_size={self._ranks}, ubuf_size={self._buffer.numel()})",
        )

    def copy_into_buffer(self, tensor: torch.Tensor, local_chunk: bool = False) -> None:
        require(
            tensor.element_size() == self._buffer.element_size(),
            "Tried to copy data into a Userbuffers buffer but dtypes are not compatible",
        )
        self._check(tensor.numel(), local_chunk)

    def get_buffer(self, local_chunk: bool = False, shape: Sequence[int] | None = None) -> torch.Tensor:
        rows, columns = self._buffer.shape
        shape = shape or (rows // self._ranks if local_chunk else rows, columns)
        self._check(math.prod(shape), local_chunk)
        return unowned(self._buffer.view(-1)[: math.prod(shape)].view(tuple(shape)))

    def overlap(self, kind: str) -> None:
        """Enter the collective that a matmul runs through this buffer."""
        op = "userbuffers_all_gather" if kind == "AG" else "userbuffers_reduce_scatter"
        LEDGER.communicated(Collective(op, "tensor_model_parallel", self._ranks), self._buffer.nbytes)

    def get_communication_stream(self) -> tuple[Stream, Stream]:
        return Stream(), Stream()

    def get_tp_size(self) -> int:
        return self._ranks

    def is_fp8_ubuf(self) -> bool:
        return self._buffer.element_size() == 1

    def is_atomic_gemm(self) -> bool:
        return self._is_atomic

    def is_p2p_overlap(self) -> bool:
        return isinstance(self, CommOverlapP2P)

    def with_cublasmp(self) -> bool:
        return False


class CommOverlapP2P(CommOverlap):
    """A buffer whose collective is a ring of sends."""


TYPES: dict[str, Any] = {
    "CommOverlap": CommOverlap,
    "CommOverlapP2P": CommOverlapP2P,
    "CommOverlapHelper": type("CommOverlapHelper", (), {"__init__": nothing}),
    "bulk_overlap_ag_with_external_gemm": lambda buffer, *streams: buffer.overlap("AG"),
}
