"""Mamba's short causal convolution and the SiLU after it, as shifted sums.

``conv1d`` wants channels before positions, and transposing there and back costs more than the convolution.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from perf_recipes.runtime.backends.portable.fusion import fused, fused_on_cuda


def _shifted(x: Tensor, count: int, *, ahead: bool = False) -> list[Tensor]:
    """For each tap, the FP32 input that it multiplies; or, ``ahead``, the output that it reaches."""
    padded = F.pad(x.float(), (0, 0, 0, count - 1) if ahead else (0, 0, count - 1, 0))
    return [padded[:, start : start + x.shape[1]] for start in range(count)[:: -1 if ahead else 1]]


def _weighted(shifted: list[Tensor], taps: Tensor) -> Tensor:
    total = shifted[0] * taps[0]
    for index in range(1, len(shifted)):
        total.addcmul_(shifted[index], taps[index])
    return total


@fused
def _forward(x: Tensor, taps: Tensor, bias: Tensor) -> Tensor:
    return F.silu(_weighted(_shifted(x, len(taps)), taps).add_(bias), inplace=True).to(x.dtype)


@fused_on_cuda
def _backward(grad_y: Tensor, x: Tensor, taps: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    inputs = _shifted(x, len(taps))
    grad = torch.ops.aten.silu_backward(grad_y.float(), _weighted(inputs, taps).add_(bias))
    grad_taps = torch.stack([(grad * one).sum((0, 1)) for one in inputs])
    grad_x = _weighted(_shifted(grad, len(taps), ahead=True), taps)
    return grad_x.to(x.dtype), grad_taps, grad.sum((0, 1)).to(bias.dtype)


class _ConvSilu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, taps, bias)
        return _forward(x, taps, bias)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor, ...]:
        return _backward(grad_y, *ctx.saved_tensors)


def causal_conv_silu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """``x`` is ``[batch, length, channels]``, and each channel has its own taps: ``weight`` is ``[channels, taps]``."""
    y: Tensor = _ConvSilu.apply(x, weight.T.float().contiguous(), bias)
    return y
