"""Megatron-Core's compressed attention, on its own PyTorch kernels and this backend's linears."""

import copy
import warnings
from typing import Any

from megatron.core.transformer import MLATransformerConfig
from megatron.core.transformer.experimental_attention_variant.deepseek_v4_hybrid_attention import (
    DSv4HybridSelfAttention,
)


class CompressedAttention(DSv4HybridSelfAttention):
    """Its parent asks for Transformer Engine by name, but builds whatever its spec gives it."""

    def __init__(self, config: MLATransformerConfig, **arguments: Any) -> None:
        config = copy.copy(config)
        config.transformer_impl = "transformer_engine"
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*BatchedLinear is unavailable")
            super().__init__(config, **arguments)
