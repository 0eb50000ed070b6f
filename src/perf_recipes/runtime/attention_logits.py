"""The largest attention logit of a step, and QK clipping (Kimi K2, section 2.1), which holds it down."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.transformer.attention import Attention

from perf_recipes.runtime.optimizer import has_one_owner, optimizer_parts

_QUERY_AND_KEY_PROJECTIONS = ("linear_qkv", "linear_q_proj", "linear_q_up_proj", "linear_kv_up_proj")


class AttentionLogits:
    """Each layer's core attention keeps the largest logit of each of its heads, until it is reset."""

    def __init__(self, chunks: list[Any], optimizer: Any, groups: Any, device: torch.device) -> None:
        self._layers = [module for chunk in chunks for module in chunk.modules() if isinstance(module, Attention)]
        self._optimizers = optimizer_parts(optimizer)
        self._replicas, self._device = groups.dp_cp, device

    def reset(self) -> None:
        """Before a step, so that an evaluation's logits do not count."""
        for layer in self._layers:
            layer.core_attention.current_max_attn_logits = None

    @torch.no_grad()
    def settle(self, clip: bool) -> float:
        """After the optimizer's step, on every rank. The result is the largest logit in the job, before clipping."""
        largest = torch.full((), -torch.inf, device=self._device)
        for layer in self._layers:
            by_head = layer.core_attention.current_max_attn_logits
            dist.all_reduce(by_head, dist.ReduceOp.MAX, self._replicas)
            largest = largest.maximum(by_head.max())
            if clip:
                with self._whole_main_weights(layer):
                    layer.clip_qk()
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        return largest.item()

    @contextlib.contextmanager
    def _whole_main_weights(self, layer: Any) -> Iterator[None]:
        """Megatron-Core scales rows of a weight and of its FP32 copy, of which a rank may hold only a flat shard.

        So it is given a column of ones for that copy, and the scales that it leaves there are applied to the shard.
        """
        weights = [getattr(layer, name).weight for name in _QUERY_AND_KEY_PROJECTIONS if hasattr(layer, name)]
        sharded = (one for one in weights if getattr(one, "main_param_sharded", False) and not has_one_owner(one))
        shards = {weight: weight.main_param for weight in sharded}
        for weight in shards:
            weight.main_param = torch.ones(len(weight), 1, device=self._device)
        yield
        for weight, shard in shards.items():
            scales, weight.main_param = weight.main_param, shard
            for part in self._optimizers:
                if weight in getattr(part, "model_param_gbuf_map", ()):
                    owned = part._get_model_param_range_map(weight)["param"]
                    shard.mul_(scales.expand_as(weight).flatten()[owned.start : owned.end])
