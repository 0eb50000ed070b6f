"""Causal attention that never builds the whole score matrix."""

import contextlib

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel.random import get_cuda_rng_tracker
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from perf_recipes.runtime.backends.portable.matmul import widened
from perf_recipes.runtime.backends.portable.tiled_attention import tiled_attention

_LONGEST_TILED = 2048  # beyond this, PyTorch's CPU kernel skips enough masked keys to be the faster one


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None, dropout: float = 0.0) -> Tensor:
    """Attention over ``[sequence, batch, heads, width]`` tensors, as ``[sequence, batch, heads * value width]``.

    Keys and values may have fewer heads than queries, and values another width.
    """
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    if query.is_cpu and len(query) <= _LONGEST_TILED and not dropout:
        return tiled_attention(query, key, value, scale).flatten(2)
    q, k, v = (widened(t).permute(1, 2, 0, 3) for t in (query, key, value))
    width = v.shape[-1]
    if q.is_cpu and width != q.shape[-1]:  # the CPU's fused kernel wants one width
        q, k, v = (F.pad(t, (0, max(width, query.shape[-1]) - t.shape[-1])) for t in (q, k, v))
    if q.is_cuda and q.dtype == torch.float32:  # the only fused CUDA kernel for FP32 shares no heads
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    grouped = k.shape[1] != q.shape[1]
    y = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True, scale=scale, enable_gqa=grouped)
    return y[..., :width].permute(2, 0, 1, 3).flatten(2).to(query.dtype)


class CausalAttention(nn.Module):
    """Megatron-Core's ``core_attention`` slot."""

    def __init__(self, config: TransformerConfig, softmax_scale: float | None = None, **_: object) -> None:
        super().__init__()
        lacking = {
            "context_parallel_size": config.context_parallel_size > 1,
            "window_size": config.window_size is not None,
            "softmax_type": config.softmax_type != "vanilla",
            "attn_logit_softcapping": config.attn_logit_softcapping is not None,
            "qk_clip": config.qk_clip,
            "log_max_attention_logit": config.log_max_attention_logit,
        }
        for name, is_set in lacking.items():
            if is_set:
                raise NotImplementedError(
                    f"The portable backend's attention cannot do model.{name}={getattr(config, name)}. "
                    "Unset it, or use the nvidia backend."
                )
        self.scale = softmax_scale
        self.dropout: float = config.attention_dropout
        self.sequence_parallel: bool = config.sequence_parallel

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        *,
        attention_bias: Tensor | None = None,
        packed_seq_params: object = None,
        **_: object,
    ) -> Tensor:
        """As in Transformer Engine, a causal layer does not read ``attention_mask``."""
        if attention_bias is not None or packed_seq_params is not None:
            raise NotImplementedError("The portable backend's attention takes no bias and no packed sequences.")
        dropout = self.dropout if self.training else 0.0
        # Ranks hold different heads, so they must drop differently. Sequence parallelism has forked already.
        with get_cuda_rng_tracker().fork() if dropout and not self.sequence_parallel else contextlib.nullcontext():
            return causal_attention(query, key, value, self.scale, dropout)
