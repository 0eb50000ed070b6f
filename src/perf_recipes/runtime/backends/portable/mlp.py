"""Megatron-Core's dense MLP and shared experts, on this backend's activations."""

from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from torch import Tensor

from perf_recipes.runtime.backends.portable.activation import activate


class DenseMlp(MLP):
    """An MLP without biases."""

    def forward(self, hidden_states: Tensor, **_: object) -> tuple[Tensor, None]:
        inner, _bias = self.linear_fc1(hidden_states)
        output, _bias = self.linear_fc2(activate(inner, gated=self.config.gated_linear_unit))
        return output, None


class SharedExperts(SharedExpertMLP, DenseMlp):
    """``SharedExpertMLP`` hands its MLP work to the next base class, which here is :class:`DenseMlp`."""
