"""The two grids of ranks: one for the dense layers and one for the experts. They share GPUs, and do not multiply."""

import math
from collections.abc import Iterator

from perf_recipes.config import ConfigContainer, expert_tensor_parallel_size
from perf_recipes.config.arithmetic import (
    CP,
    EP,
    ETP,
    PP,
    TP,
    data_parallel_size,
    expert_data_parallel_size,
    expert_grid_size,
    expert_weight_shards,
    model_parallel_size,
    weight_shards,
)
from perf_recipes.findings import Problem, Rule, nearest_multiples, rounded, setting
from perf_recipes.resolve.shape import WEIGHT_SHARDS

RANK_GRID = Rule("rank-grid", "impossible")
SEQUENCE_SPLIT = Rule("sequence-split", "impossible")
SHARD_COUNT = Rule("weight-shards", "impossible")
OPTIMIZER_INSTANCES = Rule("optimizer-instances", "impossible")

_EXPERT_SHARDS = "model.expert_tensor_parallel_num_weight_shards"


def problems(cfg: ConfigContainer) -> Iterator[Problem]:
    """Each grid must tile the GPUs, and the sequence must split over the ranks that share it."""
    gpus, model = cfg.target.num_gpus, cfg.model
    dense = {key: cfg.get(key) for key in (TP, PP, CP)}
    expert = {EP: cfg.get(EP), PP: cfg.get(PP), ETP: expert_tensor_parallel_size(cfg)}
    grids = {model_parallel_size(cfg): dense}
    grids.setdefault(expert_grid_size(cfg), expert)
    for size, factors in grids.items():
        if gpus % size:
            keys = [key for key, factor in factors.items() if factor > 1]
            product = " x ".join(f"{key}={factors[key]}" for key in keys)
            yield RANK_GRID.error(
                ("target.num_gpus", *keys),
                f"{product} needs a multiple of {size} GPUs, and the job has {gpus}. "
                f"Try -ng {nearest_multiples(gpus, size)}, or sizes whose product divides {gpus}.",
                *reversed(rounded("target.num_gpus", gpus, size)),
            )

    if not any(gpus % size for size in grids):
        yield from _sharding(cfg)

    pieces = {TP: model.tensor_model_parallel_size} if model.sequence_parallel else {}
    unit = pieces.get(TP, 1)
    if model.context_parallel_size > 1:  # Each rank takes one early and one late piece, to even out causal attention.
        pieces[CP] = model.context_parallel_size
        unit = model.context_parallel_size * (unit if unit % 2 == 0 else 2 * unit)
    if model.seq_length % unit:
        yield SEQUENCE_SPLIT.error(
            ("model.seq_length", *pieces),
            f"model.seq_length={model.seq_length} is not a multiple of {unit}, so it cannot be split for "
            f"{' and '.join(setting(cfg, key) for key in pieces)}. Try {nearest_multiples(model.seq_length, unit)}.",
            *rounded("model.seq_length", model.seq_length, unit),
        )


def _sharding(cfg: ConfigContainer) -> Iterator[Problem]:
    """Weights and optimizer state are sharded over parts of the data-parallel group."""
    replicas, expert_replicas = data_parallel_size(cfg), expert_data_parallel_size(cfg)
    for key, by, sharers, name, copies in (
        (WEIGHT_SHARDS, TP, weight_shards(cfg), "DP", replicas),
        (_EXPERT_SHARDS, ETP if cfg.get(ETP) else TP, expert_weight_shards(cfg), "expert DP", expert_replicas),
    ):
        if cfg.get(key) and (cfg.get(key) % cfg.get(by) or copies % sharers):
            fitting = math.gcd(sharers, copies) * cfg.get(by)
            message = f"{setting(cfg, key)} must be {setting(cfg, by)} times a divisor of {name}={copies}."
            yield SHARD_COUNT.error((key, by), f"{message} Try {fitting}.", {key: fitting})
    key, common = "ddp.num_distributed_optimizer_instances", math.gcd(replicas * cfg.get(CP), expert_replicas)
    if cfg.get(key) < 1 or common % cfg.get(key):
        fitting = math.gcd(cfg.get(key), common)
        message = (
            f"{setting(cfg, key)} must divide {common}, the data-parallel size that dense and expert layers share. "
            f"Try {fitting}."
        )
        yield OPTIMIZER_INSTANCES.error((key, "target.num_gpus"), message, {key: fitting})
