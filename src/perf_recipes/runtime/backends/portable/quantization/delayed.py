"""Delayed scaling: a tensor's scale comes from the largest values of those that came before it."""

import collections
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from perf_recipes.config import ConfigContainer
from perf_recipes.runtime.backends.portable.quantization.blocks import Along, Blocking
from perf_recipes.runtime.backends.portable.quantization.quantizers import (
    FP32_MAX,
    PerTensor,
    Quantized,
    Quantizer,
    quotient,
)
from perf_recipes.runtime.backends.portable.quantization.rounding import Element


class Delayed(Quantizer):
    """The history has an entry for each tensor, which is its largest value on any rank of ``group``.

    Args:
        module: The linear whose operand this is. While it is evaluating, the history stands still.
        matrices: How many the operand has: one, or one for each local expert.
        is_forward: Whether the operand is of the forward pass, and so may be recomputed.
    """

    def __init__(
        self,
        element: Element,
        cfg: ConfigContainer,
        module: nn.Module,
        matrices: int,
        group: dist.ProcessGroup | None,
        device: torch.device,
        *,
        is_forward: bool,
    ) -> None:
        self.element, self.module, self.group, self.is_forward = element, module, group, is_forward
        self.margin, self.uses_max = cfg.get("model.fp8_margin"), cfg.model.fp8_amax_compute_algo == "max"
        self.history = torch.zeros(cfg.model.fp8_amax_history_len if self.uses_max else 1, matrices, device=device)
        self.scales = torch.ones(matrices, device=device)
        self._pending: tuple[Tensor, Any] | None = None
        self._to_recompute = collections.deque[Tensor]()

    def for_tensor(self, rows: Tensor, blocking: Blocking) -> Quantizer:
        if self.is_forward and self._to_recompute and torch._C._current_graph_task_id() != -1:
            return PerTensor(self.element, self._to_recompute.popleft())  # a forward pass inside a backward one
        self._update()
        if self.module.training:
            if self.is_forward:
                self._to_recompute.append(self.scales)
            amax = blocking.largest(blocking.cut(rows).abs())
            reducing = None
            if self.group is not None and self.group.size() > 1:
                reducing = dist.all_reduce(amax, dist.ReduceOp.MAX, self.group, async_op=True)
            self._pending = amax, reducing
        return PerTensor(self.element, self.scales)

    def __call__(self, blocks: Tensor, blocking: Blocking, along: Along, dtype: torch.dtype) -> Quantized:
        return PerTensor(self.element, self.scales)(blocks, blocking, along, dtype)

    def end_step(self) -> None:
        """Afterwards ``history`` and ``scales`` are all of its state."""
        self._update()
        self._to_recompute.clear()

    def _update(self) -> None:
        if self._pending is None:
            return
        (newest, reducing), self._pending = self._pending, None
        if reducing is not None:
            reducing.wait()
        self.history = torch.cat([self.history[1:], newest[None]])
        amax = self.history.amax(0)
        scales = quotient(self.element.largest, amax).div_(2.0**self.margin).clamp_(max=FP32_MAX)
        self.scales = torch.where((amax > 0) & amax.isfinite(), scales, self.scales)
