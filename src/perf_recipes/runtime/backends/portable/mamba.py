"""What a Mamba-2 mixer does between its projections: convolution, scan, skip connection and gate."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from perf_recipes.runtime.backends.portable.matmul import widened
from perf_recipes.runtime.backends.portable.scan import chunked_scan


def causal_conv(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A depthwise causal convolution along ``[batch, length, channels]``; ``weight`` is ``[channels, taps]``."""
    y = F.conv1d(x.mT, weight[:, None], bias, padding=weight.shape[1] - 1, groups=len(weight))
    return y[..., : x.shape[1]].mT


class ConvScan(nn.Module):
    """Megatron-Core's ``split_conv1d_scan`` slot."""

    def __init__(self, *, headdim: int, d_state: int, chunk_size: int, **_: object) -> None:
        super().__init__()
        self.head_width, self.state_size, self.chunk_size = headdim, d_state, chunk_size

    def forward(
        self,
        projected: Tensor,
        conv_weight: Tensor,
        conv_bias: Tensor,
        dt_bias: Tensor,
        log_decay_rate: Tensor,
        D: Tensor,
        *,
        ngroups: int,
        seq_idx: Tensor | None = None,
        **_: object,
    ) -> Tensor:
        """From the input projection, ``[batch, length, gate + x + b + c + dt]``, to the gated output."""
        if seq_idx is not None:
            raise NotImplementedError("The portable backend's Mamba scan takes no packed sequences.")
        heads, (batch, length, _width) = len(dt_bias), projected.shape
        inner, state = heads * self.head_width, ngroups * self.state_size
        gate, mixed, dt = widened(projected).split_with_sizes([inner, inner + 2 * state, heads], -1)
        mixed = F.silu(causal_conv(mixed, widened(conv_weight), widened(conv_bias)))
        x, b, c = mixed.split_with_sizes([inner, state, state], -1)
        x = x.view(batch, length, heads, -1)
        b, c = b.view(batch, length, ngroups, -1), c.view(batch, length, ngroups, -1)
        y = chunked_scan(x, F.softplus(dt.float() + dt_bias), log_decay_rate, b, c, self.chunk_size)
        y = torch.addcmul(y, x, D.view(heads, -1).to(x.dtype))
        return (y.flatten(2) * F.silu(gate)).to(projected.dtype)
