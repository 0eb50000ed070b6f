"""Megatron-Core's compressed attention, on its own PyTorch kernels and this backend's linears."""

import copy
import warnings
from typing import Any

import torch
from megatron.core.transformer import MLATransformerConfig
from megatron.core.transformer.experimental_attention_variant.deepseek_v4_hybrid_attention import (
    DSv4HybridSelfAttention,
)
from torch import Tensor

from perf_recipes.runtime.backends.portable import matmul


class CompressedAttention(DSv4HybridSelfAttention):
    """Its parent asks for Transformer Engine by name, but builds whatever its spec gives it."""

    def __init__(self, config: MLATransformerConfig, **arguments: Any) -> None:
        config = copy.copy(config)
        config.transformer_impl = "transformer_engine"
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*BatchedLinear is unavailable")
            super().__init__(config, **arguments)

    def _apply_linear_o_group_proj(self, input_: Tensor) -> Tensor:
        wide = matmul.widened(input_)
        weight = self.linear_o_group_proj.unflatten(0, (input_.shape[-2], -1))
        return torch.einsum("...gi,goi->...go", wide, weight.to(wide.dtype)).to(input_.dtype)
