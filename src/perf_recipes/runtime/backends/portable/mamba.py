"""What a Mamba-2 mixer does between its projections: convolution, scan, skip connection and gate."""

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from perf_recipes.runtime.backends.portable.convolution import causal_conv_silu
from perf_recipes.runtime.backends.portable.fusion import fused
from perf_recipes.runtime.backends.portable.matmul import widened
from perf_recipes.runtime.backends.portable.scan import chunked_scan

_CPU_CHUNK = 64  # the work within a chunk grows with its length, and a CPU gains nothing from larger matmuls


class ConvScan(nn.Module):
    """Megatron-Core's ``split_conv1d_scan`` slot."""

    def __init__(self, *, config: TransformerConfig, headdim: int, d_state: int, chunk_size: int, **_: object) -> None:
        super().__init__()
        if not config.use_mamba_mem_eff_path:
            raise NotImplementedError(
                "model.use_mamba_mem_eff_path=False needs mamba_ssm's kernels. Unset it, or use the nvidia backend."
            )
        self.head_width, self.state_size, self.chunk_size = headdim, d_state, chunk_size

    def forward(
        self,
        projected: Tensor,
        conv_weight: Tensor,
        conv_bias: Tensor,
        dt_bias: Tensor,
        rate: Tensor,
        D: Tensor,
        *,
        ngroups: int,
        seq_idx: Tensor | None = None,
        **_: object,
    ) -> Tensor:
        """From the input projection, ``[batch, length, gate + x + b + c + dt]``, to the gated output."""
        weights = (conv_weight, conv_bias, dt_bias, rate, D)
        if seq_idx is not None:  # one row of documents, each of which starts from an empty state
            documents = projected.split_with_sizes(seq_idx[0].bincount().tolist(), 1)
            return torch.cat([self(document, *weights, ngroups=ngroups) for document in documents], 1)
        heads, (batch, length, _width) = len(dt_bias), projected.shape
        inner, state = heads * self.head_width, ngroups * self.state_size
        gate, mixed, dt = projected.split_with_sizes([inner, inner + 2 * state, heads], -1)
        mixed = widened(causal_conv_silu(mixed, conv_weight, conv_bias))
        x, b, c = mixed.split_with_sizes([inner, state, state], -1)
        y = chunked_scan(
            x.view(batch, length, heads, -1),
            F.softplus(dt.float() + dt_bias),
            rate,
            b.view(batch, length, ngroups, -1),
            c.view(batch, length, ngroups, -1),
            D.view(heads, -1),
            min(self.chunk_size, _CPU_CHUNK) if x.is_cpu else self.chunk_size,
        )
        return _gated(gate, y.flatten(2))


@fused
def _gated(gate: Tensor, y: Tensor) -> Tensor:
    return F.silu(gate) * y.to(gate.dtype)
