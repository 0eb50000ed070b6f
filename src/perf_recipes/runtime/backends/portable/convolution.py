"""Mamba's short causal convolution and the SiLU after it, as shifted sums.

``conv1d`` wants channels before positions, and transposing there and back costs more than the convolution.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from perf_recipes.runtime.backends.portable.fusion import fused


def _taps_by_delay(weight: Tensor) -> Tensor:
    """Row ``d`` multiplies the input ``d`` positions back."""
    return weight.T.flip(0).float().contiguous()


def _convolve(x: Tensor, taps: Tensor, bias: Tensor) -> Tensor:
    y = torch.addcmul(bias, x, taps[0])
    for delay in range(1, len(taps)):
        y[:, delay:].addcmul_(x[:, :-delay], taps[delay])
    return y


@fused
def _forward(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.silu(_convolve(x, _taps_by_delay(weight), bias), inplace=True).to(x.dtype)


@fused
def _backward(grad_y: Tensor, x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    taps = _taps_by_delay(weight)
    grad = torch.ops.aten.silu_backward(grad_y.float(), _convolve(x, taps, bias))
    grad_x, grad_taps = grad * taps[0], [(grad * x).sum((0, 1))]
    for delay in range(1, len(taps)):
        grad_x[:, :-delay].addcmul_(grad[:, delay:], taps[delay])
        grad_taps.append((grad[:, delay:] * x[:, :-delay]).sum((0, 1)))
    return grad_x.to(x.dtype), torch.stack(grad_taps[::-1], 1).to(weight.dtype), grad.sum((0, 1)).to(bias.dtype)


class _ConvSilu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        return _forward(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor, ...]:
        return _backward(grad_y, *ctx.saved_tensors)


def causal_conv_silu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """``x`` is ``[batch, length, channels]``, and each channel has its own taps: ``weight`` is ``[channels, taps]``."""
    y: Tensor = _ConvSilu.apply(x, weight, bias)
    return y
