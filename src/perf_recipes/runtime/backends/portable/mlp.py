"""Megatron-Core's dense MLP and shared experts, on this backend's activations."""

import torch.nn.functional as F
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from torch import Tensor

from perf_recipes.runtime.backends.portable.activation import activate
from perf_recipes.runtime.backends.portable.matmul import widened


class DenseMlp(MLP):
    """An MLP without biases."""

    def forward(self, hidden_states: Tensor, **_: object) -> tuple[Tensor, None]:
        inner, _bias = self.linear_fc1(hidden_states)
        output, _bias = self.linear_fc2(activate(inner, gated=self.config.gated_linear_unit))
        return output, None


class SharedExperts(SharedExpertMLP, DenseMlp):
    """Their gate's matmul, too, is widened where the CPU would be slow at it."""

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        output, _bias = DenseMlp.forward(self, hidden_states)
        if not self.use_shared_expert_gate:
            return output
        logits = F.linear(widened(hidden_states), widened(self.gate_weight))
        return output * logits.to(output.dtype).sigmoid()
