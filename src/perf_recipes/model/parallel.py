"""Which ranks form each parallel group, and among how many of them weights, gradients and optimizer state are sharded.

Ranks are in Megatron-Core's order: tensor, context, data, pipeline; and for experts, tensor, expert, data, pipeline.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from perf_recipes.config import ConfigContainer, arithmetic


class Replicas(NamedTuple):
    """The `ranks` ranks, `stride` apart, that compute with the same parameters, and how many share one copy of each."""

    ranks: int
    stride: int
    weight_shards: int
    gradient_shards: int
    optimizer_shards: int


def replicas(cfg: ConfigContainer, *, routed: bool) -> Replicas:
    """Of the routed experts' parameters, or of all others. The strategies are ZeRO's (Rajbhandari et al. 2020)."""
    model = cfg.model
    if routed:
        ranks, shards = arithmetic.expert_data_parallel_size(cfg), _expert_weight_shards(cfg)
        stride = arithmetic.expert_tensor_parallel_size(cfg) * model.expert_model_parallel_size
    else:
        ranks, shards = arithmetic.data_parallel_size(cfg) * model.context_parallel_size, arithmetic.weight_shards(cfg)
        stride = model.tensor_model_parallel_size
    ranks = max(ranks, shards)
    instance = max(ranks // cfg.get("ddp.num_distributed_optimizer_instances"), shards)
    if not cfg.ddp.use_megatron_fsdp:
        return Replicas(ranks, stride, shards, shards, instance if cfg.optimizer.use_distributed_optimizer else shards)
    own = cfg.get("ddp.expert_data_parallel_sharding_strategy") if routed else None
    strategy = own or cfg.ddp.data_parallel_sharding_strategy
    states = ranks if cfg.get("ddp.outer_dp_sharding_strategy") == "optim" else instance
    sharded = {"params": instance, "grads": instance, "optim": states}
    return Replicas(ranks, stride, *(count if part in strategy else 1 for part, count in sharded.items()))


def rank_groups(cfg: ConfigContainer) -> dict[str, list[list[int]]]:
    """The ranks of each group, by the group's kind."""
    model, shards, ranks = cfg.model, arithmetic.weight_shards(cfg), cfg.model.pipeline_model_parallel_size
    tp, cp = model.tensor_model_parallel_size, model.context_parallel_size
    dense = [tp, cp, shards, arithmetic.data_parallel_size(cfg) // shards, ranks]
    axes = {"tp": [0], "cp": [1], "gtp": [2], "dp": [1, 3], "pp": [4]}
    groups = {name: _along(dense, along) for name, along in axes.items()}
    if model.num_moe_experts:
        split, shards = arithmetic.expert_tensor_parallel_size(cfg), _expert_weight_shards(cfg)
        copies = arithmetic.expert_data_parallel_size(cfg) // shards
        experts = [split, model.expert_model_parallel_size, shards, copies, ranks]
        groups |= {name: _along(experts, [axis]) for axis, name in enumerate(("etp", "ep", "egtp", "edp"))}
    return groups


def _expert_weight_shards(cfg: ConfigContainer) -> int:
    shards: int = cfg.get("model.expert_tensor_parallel_num_weight_shards") or 1
    return max(shards // arithmetic.expert_tensor_parallel_size(cfg), 1)


def _along(grid: Sequence[int], axes: Sequence[int]) -> list[list[int]]:
    """The first axis of the grid varies fastest."""
    fixed = [(math.prod(grid[:axis]), size) for axis, size in enumerate(grid) if axis not in axes]
    groups: dict[tuple[int, ...], list[int]] = {}
    for rank in range(math.prod(grid)):
        groups.setdefault(tuple(rank // stride % size for stride, size in fixed), []).append(rank)
    return list(groups.values())
