"""What `fabric bench` measures: a sweep over all ranks, or a recipe's own groups and messages."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from perf_recipes.config import ConfigContainer
from perf_recipes.config.arithmetic import (
    data_parallel_size,
    expert_data_parallel_size,
    expert_tensor_parallel_size,
    padded_vocab_size,
    weight_shards,
)
from perf_recipes.config.counts import layer_parameters
from perf_recipes.config.placement import stages
from perf_recipes.errors import ConfigError

BENCHED = ("all_reduce", "all_gather", "reduce_scatter", "alltoall", "sendrecv", "broadcast")


@dataclass(frozen=True, slots=True)
class Traffic:
    """One collective, which all of `groups` run at once. Sizes are nccl-tests': bytes of a rank's larger buffer."""

    collective: str
    groups: list[list[int]]
    sizes: list[int]
    label: str | None = None


def sweep_sizes(smallest: int, largest: int, factor: int = 2) -> list[int]:
    """From one to the other, by multiplying."""
    if not 0 < smallest <= largest or factor < 2:
        raise ConfigError("--min-bytes must be from 1 to --max-bytes, and --factor at least 2. Change one of them.")
    return [size for power in range(largest.bit_length()) if (size := smallest * factor**power) <= largest]


def rank_groups(cfg: ConfigContainer) -> dict[str, list[list[int]]]:
    """Megatron-Core's groups. The first axis of each grid varies fastest."""
    model, shards, split = cfg.model, weight_shards(cfg), expert_tensor_parallel_size(cfg)
    tp, cp, pp = model.tensor_model_parallel_size, model.context_parallel_size, model.pipeline_model_parallel_size
    dense = [tp, cp, shards, data_parallel_size(cfg) // shards, pp]
    axes = {"tp": [0], "cp": [1], "gtp": [2], "dp": [1, 3], "pp": [4]}
    groups = {name: _along(dense, along) for name, along in axes.items()}
    if model.num_moe_experts:
        shards = (cfg.get("model.expert_tensor_parallel_num_weight_shards") or split) // split
        experts = [split, model.expert_model_parallel_size, shards, expert_data_parallel_size(cfg) // shards, pp]
        groups |= {name: _along(experts, [axis]) for axis, name in enumerate(("etp", "ep", "egtp", "edp"))}
    return groups


def _along(grid: Sequence[int], axes: Sequence[int]) -> list[list[int]]:
    fixed = [(math.prod(grid[:axis]), size) for axis, size in enumerate(grid) if axis not in axes]
    groups: dict[tuple[int, ...], list[int]] = {}
    for rank in range(math.prod(grid)):
        groups.setdefault(tuple(rank // stride % size for stride, size in fixed), []).append(rank)
    return list(groups.values())


def recipe_traffic(cfg: ConfigContainer) -> list[Traffic]:
    """The main messages of a step, sized from the config, on each of its groups that has more than one rank."""
    groups = rank_groups(cfg)
    if (instances := cfg.get("ddp.num_distributed_optimizer_instances")) > 1:  # each shards over a run of the group
        for name in {"dp", "edp"} & set(groups):
            size = max(len(groups[name][0]) // instances, 1)
            groups[name] = [ranks[at : at + size] for ranks in groups[name] for at in range(0, len(ranks), size)]
    return [
        Traffic(collective, groups[name], [size], f"{name.upper()} {what}")
        for name, collective, size, what in _messages(cfg)
        if size and len(groups[name][0]) > 1
    ]


def _messages(cfg: ConfigContainer) -> Iterator[tuple[str, str, int, str]]:
    model, width = cfg.model, 2 if cfg.mixed_precision.bf16 else 4
    tp, split = model.tensor_model_parallel_size, expert_tensor_parallel_size(cfg)
    tokens = cfg.train.micro_batch_size * model.seq_length // model.context_parallel_size
    own_tokens = tokens // (tp if model.sequence_parallel else 1)
    for collective in ("all_gather", "reduce_scatter") if model.sequence_parallel else ("all_reduce",):
        yield "tp", collective, tokens * model.hidden_size * width, "activations"
    keys_values = 2 * model.num_query_groups * model.kv_channels
    if model.multi_latent_attention:
        keys_values = model.num_attention_heads * (model.qk_head_dim + model.qk_pos_emb_head_dim + model.v_head_dim)
    yield "cp", "sendrecv", tokens * keys_values // tp * width, "keys and values"
    yield "pp", "sendrecv", own_tokens * model.hidden_size * width, "activations"
    if model.num_moe_experts:
        routed = own_tokens * model.moe_router_topk * (model.moe_latent_size or model.hidden_size) * width
        yield "ep", "alltoall", routed, "tokens"
        yield "etp", "all_gather", routed * split, "tokens"

    symbols = "".join(stage.symbols for stage in stages(cfg) if stage.rank == 0)
    dense, experts = layer_parameters(cfg, symbols)
    layers = max(sum(stage.layers.stop - stage.layers.start for stage in stages(cfg) if stage.rank == 0), 1)
    tables = 1 if model.pipeline_model_parallel_size > 1 or model.share_embeddings_and_output_weights else 2
    dense_held = (dense + tables * padded_vocab_size(cfg) * model.hidden_size) // tp // weight_shards(cfg)
    experts //= split * model.expert_model_parallel_size
    yield "gtp", "all_gather", dense // tp // layers * width, "weights"
    yield "egtp", "all_gather", experts // layers * width, "weights"
    for name, held in (("dp", dense_held), ("edp", experts)):
        bucket = held // layers if cfg.ddp.use_megatron_fsdp else min(held, _bucket(cfg, dense_held + experts))
        gradients = bucket * (4 if cfg.ddp.grad_reduce_in_fp32 else width)
        if cfg.optimizer.use_distributed_optimizer or cfg.ddp.use_megatron_fsdp:
            yield name, "reduce_scatter", gradients, "gradients"
            yield name, "all_gather", bucket * width, "weights"
        else:
            yield name, "all_reduce", gradients, "gradients"


def _bucket(cfg: ConfigContainer, held: int) -> int:
    """Parameters in one bucket, by Megatron-Core's rule."""
    if not cfg.get("ddp.overlap_grad_reduce"):
        return held
    if count := cfg.get("ddp.num_buckets"):
        return int(held // count)
    return cfg.ddp.bucket_size or max(40, data_parallel_size(cfg)) * 1_000_000
