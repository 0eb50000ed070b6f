"""Megatron-Core's gated delta net, with this backend's convolution and delta rule between its projections."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.ssm.gated_delta_net import GatedDeltaNet
from megatron.core.ssm.gated_delta_net.common import get_parameter_local_cp
from torch import Tensor

from perf_recipes.runtime.backends.portable.convolution import causal_conv_silu
from perf_recipes.runtime.backends.portable.delta_rule import chunked_delta_rule
from perf_recipes.runtime.backends.portable.norm import rms_norm

_UNIT_EPS = 1e-6  # under the root of a query's or key's squared length, as in flash-linear-attention


def _documents(tensor: Tensor, bounds: Tensor | None) -> tuple[Tensor, ...]:
    """Each starts from an empty state."""
    return (tensor,) if bounds is None else tensor.split_with_sizes(bounds.diff().tolist(), 1)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def _delta_rule(*, cu_seqlens: Tensor | None, **inputs: Any) -> tuple[Tensor, None]:
    operands = (_documents(inputs[name], cu_seqlens) for name in ("q", "k", "v", "g", "beta"))
    return _joined([chunked_delta_rule(*document) for document in zip(*operands, strict=True)]), None


class DeltaNet(GatedDeltaNet):
    """Queries and keys reach the rule with their own heads, not repeated for each value head."""

    def _setup_variant_attrs(self) -> None:
        super()._setup_variant_attrs()
        self.gated_delta_rule = _delta_rule

    def pre_gated_delta_rule(
        self, qkvzba: Tensor, batch: int, seq_len: int, cp_size: int, cp_group: Any, cu_seqlens_q: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """Queries, keys, values, the output's gate, each write's strength, and the log of each decay."""
        mixed, gate, beta, alpha = self._split_projection(qkvzba.transpose(0, 1), batch, seq_len, cp_size)
        keys, values = self.qk_dim_local_tp, self.v_dim_local_tp
        taps = get_parameter_local_cp(self.conv1d.weight, 0, cp_group, [keys, keys, values]).squeeze(1)
        no_bias = taps.new_zeros(len(taps), dtype=torch.float32)
        mixed = _joined([causal_conv_silu(document, taps, no_bias) for document in _documents(mixed, cu_seqlens_q)])
        both, value = mixed.split_with_sizes([2 * keys // cp_size, values // cp_size], -1)
        width = self.key_head_dim  # A unit vector is an RMS-normed one, over the root of its width.
        both = rms_norm(
            torch.unflatten(both, -1, (-1, width)), no_bias.new_full([width], width**-0.5), _UNIT_EPS / width
        )
        rate, shift = (get_parameter_local_cp(one, 0, cp_group).float() for one in (self.A_log, self.dt_bias))
        decay = -rate.exp() * F.softplus(alpha.float() + shift)
        value = torch.unflatten(value, -1, (-1, self.value_head_dim))
        return *both.chunk(2, 2), value, gate, beta.float().sigmoid(), decay
