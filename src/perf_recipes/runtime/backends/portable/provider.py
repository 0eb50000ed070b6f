"""This backend's answers to Megatron-Core's questions about which module fills each slot."""

from collections.abc import Callable
from typing import Any

from megatron.core.models.backends import LocalSpecProvider
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from perf_recipes.runtime.backends.portable.activation import expert_activation, has_tuned_activation
from perf_recipes.runtime.backends.portable.attention import CausalAttention
from perf_recipes.runtime.backends.portable.cross_entropy import cross_entropy
from perf_recipes.runtime.backends.portable.experts import GroupedExperts
from perf_recipes.runtime.backends.portable.linear import ReplicatedLinear
from perf_recipes.runtime.backends.portable.mlp import DenseMlp
from perf_recipes.runtime.backends.portable.norm import Norm


class PortableSpecProvider(LocalSpecProvider):
    """The parallel linears stay Megatron-Core's own; ``patches.kernels`` gives them this backend's matmul."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.tuned_mlp = has_tuned_activation(config)
        self.tuned_experts = expert_activation(config) is not None

    def linear(self) -> type:
        return ReplicatedLinear

    def layer_norm(self, rms_norm: bool = False, for_qk: bool = False, has_residual: bool = False) -> type:
        return Norm

    def core_attention(self) -> type:
        return CausalAttention

    def mlp_module(self, grouped: bool = False) -> Any:
        return DenseMlp if self.tuned_mlp else super().mlp_module()

    def grouped_mlp_modules(self, moe_use_grouped_gemm: bool) -> Any:
        return GroupedExperts if moe_use_grouped_gemm and self.tuned_experts else super().grouped_mlp_modules(False)

    def vocab_parallel_cross_entropy(self) -> Callable[..., Tensor]:
        return cross_entropy
