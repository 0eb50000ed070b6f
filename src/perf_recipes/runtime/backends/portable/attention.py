"""Causal attention that never builds the whole score matrix."""

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel.layers import set_tensor_model_parallel_attributes
from megatron.core.tensor_parallel.random import get_cuda_rng_tracker
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.utils import is_layer_window_attention, make_sharded_tensors_for_checkpoint
from torch import Tensor, nn

from perf_recipes.runtime.backends.portable.context_parallel import attend_together
from perf_recipes.runtime.backends.portable.matmul import compiles_each_shape, widened
from perf_recipes.runtime.backends.portable.parameters import training_device
from perf_recipes.runtime.backends.portable.tiled_attention import tiled_attention
from perf_recipes.runtime.backends.portable.windows_and_sinks import windowed_attention, with_sink

_LONGEST_TILED = 2048  # beyond this, PyTorch's CPU kernel skips enough masked keys to be the faster one
_ROWS_OF_SCORES = 256


def _fused_attention(query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float) -> Tensor:
    q, k, v = (widened(t).permute(1, 2, 0, 3) for t in (query, key, value))
    width = v.shape[-1]
    if q.is_cpu and width != q.shape[-1]:  # the CPU's fused kernel wants one width
        q, k, v = (F.pad(t, (0, max(width, query.shape[-1]) - t.shape[-1])) for t in (q, k, v))
    if q.is_cuda and q.dtype == torch.float32:  # the only fused CUDA kernel for FP32 shares no heads
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    grouped = k.shape[1] != q.shape[1]
    y = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True, scale=scale, enable_gqa=grouped)
    return y[..., :width].permute(2, 0, 1, 3).to(query.dtype)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float | None,
    dropout: float = 0.0,
    *,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Causal attention over ``[sequence, batch, heads, width]`` tensors, as ``[sequence, batch, heads * value width]``.

    Keys and values may have fewer heads than queries, and values another width. A query sees only the last ``window``
    keys, and ``sinks`` has a score for each head that takes no value.
    """
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    length, width = len(query), value.shape[-1]
    window = window if window and window < length else None
    if query.is_cpu and length <= _LONGEST_TILED and not dropout:
        return tiled_attention(query, key, value, scale, window, sinks).flatten(2)
    if sinks is not None:
        query, key, value = with_sink(query, key, value, sinks, scale)
    if window is not None:
        y = windowed_attention(query, key, value, scale, dropout, window=window, sink=sinks is not None)
    else:
        y = _fused_attention(query, key, value, scale, dropout)
    return y.flatten(2) if sinks is None else y[-length:, ..., :width].flatten(2)


@torch.no_grad()
def largest_logits(query: Tensor, key: Tensor, scale: float | None, window: int | None) -> Tensor:
    """Each head's largest score among those that the mask leaves. A few rows of scores exist at a time."""
    q, k = (t.float().permute(1, 2, 0, 3) for t in (query, key))
    k, found = k.repeat_interleave(q.shape[1] // k.shape[1], 1), []
    positions = torch.arange(len(query), device=q.device)
    for start in range(0, len(query), _ROWS_OF_SCORES):
        rows = positions[start : start + _ROWS_OF_SCORES]
        distance = rows[:, None] - positions
        hidden = (distance < 0) | (distance >= (window or len(query)))
        found.append((q[:, :, rows] @ k.mT).masked_fill_(hidden, -torch.inf).amax((0, 2, 3)))
    largest: Tensor = torch.stack(found).amax(0) * (query.shape[-1] ** -0.5 if scale is None else scale)
    return largest


class CausalAttention(nn.Module):
    """Megatron-Core's ``core_attention`` slot."""

    def __init__(
        self,
        config: TransformerConfig,
        layer_number: int = 1,
        softmax_scale: float | None = None,
        pg_collection: ProcessGroupCollection | None = None,
        **_: object,
    ) -> None:
        super().__init__()
        lacking = {
            "window_size": config.window_size is not None and config.window_size[1] != 0,  # it would see ahead
            "attn_logit_softcapping": config.attn_logit_softcapping is not None,
        }
        for name, is_set in lacking.items():
            if is_set:
                raise NotImplementedError(
                    f"The portable backend's attention does not support model.{name}={getattr(config, name)}. Unset "
                    "it, or use the nvidia backend."
                )
        self.scale = softmax_scale
        self.tracks_logits: bool = config.qk_clip or config.log_max_attention_logit
        self.current_max_attn_logits: Tensor | None = None
        self.dropout: float = config.attention_dropout
        self.sequence_parallel: bool = config.sequence_parallel
        windowed = is_layer_window_attention(config.window_size, config.window_attn_skip_freq, layer_number)
        self.window: int | None = config.window_size[0] + 1 if windowed and config.window_size[0] >= 0 else None
        self.tp_group = pg_collection.tp if pg_collection else None
        self.cp_group = pg_collection.cp if pg_collection and config.context_parallel_size > 1 else None
        self.softmax_offset: Tensor | None = None
        if config.softmax_type != "vanilla":  # an "off-by-one" softmax is a sink that stays at zero
            heads = config.num_attention_heads // config.tensor_model_parallel_size
            sinks = torch.zeros(heads, dtype=config.params_dtype, device=training_device())
            self.softmax_offset = nn.Parameter(sinks) if config.softmax_type == "learnable" else sinks
            set_tensor_model_parallel_attributes(self.softmax_offset, True, 0, 1)

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple[Any, ...] = (), metadata: dict[str, Any] | None = None
    ) -> Any:
        return make_sharded_tensors_for_checkpoint(
            self.state_dict(keep_vars=True),
            prefix,
            {"softmax_offset": 0},
            sharded_offsets,
            tp_group=self.tp_group,
            dp_cp_group=(metadata or {}).get("dp_cp_group"),
        )

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        *,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
        **_: object,
    ) -> Tensor:
        """As in Transformer Engine, a causal layer does not read ``attention_mask``."""
        if attention_bias is not None:
            raise NotImplementedError("The portable backend's attention does not support attention bias.")
        if packed_seq_params is None:
            return self._attend(query, key, value)
        if self.cp_group is not None:
            raise NotImplementedError("The portable backend cannot split packed sequences by context parallelism.")
        lengths = packed_seq_params.cu_seqlens_q.diff().tolist()
        whole = (tensor.float() if compiles_each_shape(tensor) else tensor for tensor in (query, key, value))
        documents = zip(*(tensor[:, None].split_with_sizes(lengths) for tensor in whole), strict=True)
        return torch.cat([self._attend(*document) for document in documents])[:, 0].to(query.dtype)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        if self.tracks_logits:
            largest, earlier = largest_logits(query, key, self.scale, self.window), self.current_max_attn_logits
            self.current_max_attn_logits = largest if earlier is None else largest.maximum(earlier)

        def attend(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
            return attention(query, key, value, self.scale, dropout, window=self.window, sinks=sinks)

        # Ranks hold different heads, so they must drop differently. Sequence parallelism has forked already.
        with get_cuda_rng_tracker().fork() if dropout and not self.sequence_parallel else contextlib.nullcontext():
            if self.cp_group is None:
                return attend(query, key, value, self.softmax_offset)
            return attend_together(attend, query, key, value, self.softmax_offset, self.cp_group)
