"""`--proxy local`: the same kinds of layer and of parallelism, at sizes that train on a laptop.

Each size is chosen from the values that stand when its turn comes, so that it fits whatever the user typed.
"""

import itertools
import math
from typing import Any

from perf_recipes.config import ConfigContainer
from perf_recipes.config.arithmetic import (
    data_parallel_size,
    expert_grid_size,
    expert_tensor_parallel_size,
    model_parallel_size,
    pipeline_stages,
)
from perf_recipes.config.layers import decoder_symbols
from perf_recipes.resolve.resolution import Resolution

_TP, _PP, _VP = "tensor_model_parallel_size", "pipeline_model_parallel_size", "virtual_pipeline_model_parallel_size"
_EP, _CP = "expert_model_parallel_size", "context_parallel_size"
_SMALL = "a local proxy is small"


def shrink_to_local(resolution: Resolution, nproc: int) -> None:
    """Shrink every inherited size, for `nproc` ranks on one machine, and note what that leaves unrepresented."""
    _share_ranks(resolution, nproc)
    _shrink_depth(resolution)
    _shrink_widths(resolution)
    if resolution.config.model.num_moe_experts:
        _shrink_experts(resolution)
    _shrink_batch(resolution)
    _tune_for_learning(resolution)
    resolution.notes.append(_not_represented(resolution.original, resolution.config))


def _adapt_model(resolution: Resolution, why: str, **values: Any) -> None:
    for name, value in values.items():
        resolution.adapt(f"model.{name}", value, why)


def _share_ranks(resolution: Resolution, nproc: int) -> None:
    """Double each kind of parallelism in turn, up to the recipe's size, while both rank grids divide `nproc`."""
    model, trial = resolution.config.model, resolution.config.copy()
    wants_pipeline = any(
        resolution.is_typed(f"model.{name}") and getattr(model, name)
        for name in (_VP, "pipeline_model_parallel_layout")
    )
    free = [name for name in (_EP, _TP, _PP, _CP) if not resolution.is_typed(f"model.{name}")]
    trial.model.update(**dict.fromkeys(free, 1))
    if not resolution.is_typed("model.expert_tensor_parallel_size") and model.expert_tensor_parallel_size:
        trial.model.expert_tensor_parallel_size = 1
    fixed = _CP if trial.target.backend == "nvidia" else None  # its attention needs more key heads than a proxy has
    growing = sorted((name for name in free if name != fixed), key=lambda name: not (wants_pipeline and name == _PP))
    for name in growing * nproc.bit_length():
        size = getattr(trial.model, name)
        if 2 * size <= getattr(model, name):
            setattr(trial.model, name, 2 * size)
            if not _fits(resolution, trial, nproc):
                setattr(trial.model, name, size)
    why = f"as much of the recipe's parallelism as {nproc} rank{'s' * (nproc > 1)} can hold"
    _adapt_model(
        resolution, why, **{name: getattr(trial.model, name) for name in [*free, "expert_tensor_parallel_size"]}
    )
    if getattr(model, _VP):
        _adapt_model(resolution, why, **{_VP: 2 if getattr(model, _PP) > 1 else None})


def _fits(resolution: Resolution, trial: ConfigContainer, nproc: int) -> bool:
    model = trial.model
    shared_out = {
        "num_moe_experts": model.expert_model_parallel_size,
        "num_attention_heads": model.tensor_model_parallel_size,
        "seq_length": _sequence_unit(trial),
    }
    typed = {name: ranks for name, ranks in shared_out.items() if resolution.is_typed(f"model.{name}")}
    return (
        nproc % model_parallel_size(trial) == 0
        and nproc % expert_grid_size(trial) == 0
        and all((getattr(model, name) or 1) % ranks == 0 for name, ranks in typed.items())
    )


def _sequence_unit(cfg: ConfigContainer) -> int:
    """A context-parallel rank takes two pieces, and sequence parallelism divides those."""
    ranks = cfg.model.context_parallel_size
    return cfg.model.tensor_model_parallel_size * (2 * ranks if ranks > 1 else 1)


def _shrink_depth(resolution: Resolution) -> None:
    cfg = resolution.config
    model, stages = cfg.model, pipeline_stages(cfg)
    if model.hybrid_layer_pattern is not None and resolution.is_typed("model.hybrid_layer_pattern"):
        return
    _adapt_model(resolution, _SMALL, num_layers=_round_up(4, stages))
    if model.hybrid_layer_pattern is not None:
        kinds = itertools.cycle(dict.fromkeys(decoder_symbols(cfg)))
        pattern = "".join(itertools.islice(kinds, model.num_layers))
        _adapt_model(resolution, "each kind of layer, in the order of the full model", hybrid_layer_pattern=pattern)
    elif isinstance(model.moe_layer_freq, list):
        dense = int(0 in model.moe_layer_freq and model.num_layers > 1)
        mask = [0] * dense + [1] * (model.num_layers - dense)
        _adapt_model(resolution, "dense and MoE layers, in the order of the full model", moe_layer_freq=mask)
    if model.recompute_num_layers:
        per_stage = max(model.num_layers // stages, 1)
        _adapt_model(resolution, _SMALL, recompute_num_layers=min(model.recompute_num_layers, per_stage))


def _shrink_widths(resolution: Resolution) -> None:
    model = resolution.config.model
    tp = model.tensor_model_parallel_size
    grouped = model.num_query_groups < model.num_attention_heads
    if resolution.is_typed("model.num_query_groups"):
        heads = math.lcm(model.num_query_groups * (1 + grouped), tp)
    else:
        heads = math.lcm(4, tp * (1 + grouped))
    _adapt_model(
        resolution,
        _SMALL,
        hidden_size=_round_up(128, tp),
        ffn_hidden_size=_round_up(384, tp),
        num_attention_heads=heads,
        kv_channels=32,
        seq_length=_round_up(128, _sequence_unit(resolution.config)),
    )
    heads = model.num_attention_heads
    _adapt_model(resolution, _SMALL, num_query_groups=heads // 2 if grouped and heads % (2 * tp) == 0 else heads)
    if resolution.config.dataset.kind != "indexed":  # whose token ids need the whole vocabulary
        divisor = max(256 // tp, 1)
        _adapt_model(resolution, "one token for each byte", vocab_size=256, make_vocab_size_divisible_by=divisor)
    if model.window_size and model.window_size[0] >= (window := max(model.seq_length // 4, 1)):
        _adapt_model(resolution, "the window stays shorter than the sequence", window_size=[window - 1, 0])
    if model.multi_latent_attention:
        ranks = {"q_lora_rank": model.q_lora_rank and 64, "kv_lora_rank": 32}
        _adapt_model(resolution, _SMALL, **ranks, qk_head_dim=32, qk_pos_emb_head_dim=16, v_head_dim=32)
    if model.hybrid_layer_pattern is not None:
        _adapt_model(resolution, _SMALL, mamba_num_groups=math.lcm(2, tp), mamba_head_dim=32, mamba_state_dim=16)
        _adapt_model(
            resolution, _SMALL, mamba_num_heads=_round_up(8, model.mamba_num_groups * model.context_parallel_size)
        )


def _shrink_experts(resolution: Resolution) -> None:
    cfg = resolution.config
    model = cfg.model
    experts = model.num_moe_experts or 1
    if (model.moe_router_num_groups or 1) > 1:
        # A group is scored by its best two experts, so a typed expert count may allow fewer groups.
        groups = math.gcd(4, experts // 2) if resolution.is_typed("model.num_moe_experts") else 4
        _adapt_model(resolution, _SMALL, moe_router_num_groups=groups)
        _adapt_model(resolution, _SMALL, moe_router_group_topk=max((model.moe_router_num_groups or 1) // 2, 1))
    groups, chosen = model.moe_router_num_groups or 1, model.moe_router_group_topk or 1
    _adapt_model(
        resolution, _SMALL, num_moe_experts=_round_up(16, math.lcm(2 * groups, model.expert_model_parallel_size))
    )
    within_reach = (model.num_moe_experts or 1) // groups * chosen
    _adapt_model(
        resolution,
        _SMALL,
        moe_router_topk=min(model.moe_router_topk, 4, within_reach),
        moe_ffn_hidden_size=_round_up(64, expert_tensor_parallel_size(cfg)),
        moe_shared_expert_intermediate_size=model.moe_shared_expert_intermediate_size
        and _round_up(64, model.tensor_model_parallel_size),
        moe_latent_size=model.moe_latent_size and 64,
    )


def _shrink_batch(resolution: Resolution) -> None:
    cfg = resolution.config
    replicas, stages = max(data_parallel_size(cfg), 1), cfg.model.pipeline_model_parallel_size
    micro_batch = 4
    if resolution.is_typed("train.global_batch_size"):
        micro_batch = math.gcd(4, max(cfg.train.global_batch_size // (replicas * stages), 1))
    resolution.adapt("train.micro_batch_size", micro_batch, _SMALL)
    # At least two microbatches, so that gradients accumulate, and enough to fill the pipeline.
    # One size for most layouts, so that a checkpoint goes on under another --nproc.
    least = cfg.train.micro_batch_size * replicas * max(2, stages)
    resolution.adapt("train.global_batch_size", _round_up(16, least), _SMALL)


def _tune_for_learning(resolution: Resolution) -> None:
    cfg, why = resolution.config, "a narrow model learns best with larger steps"
    resolution.adapt("optimizer.lr", 3e-3, why)
    resolution.adapt("optimizer.min_lr", float(f"{cfg.optimizer.lr / 10:.6g}"), why)
    resolution.adapt("model.init_method_std", 0.02, "the usual value for a narrow model")
    if cfg.dataset.kind != "mock":
        resolution.adapt("model.moe_router_force_load_balancing", False, "on real data the router should learn")


def _not_represented(recipe: ConfigContainer, proxy: ConfigContainer) -> str:
    missing = ["the recipe's speed, memory use and convergence", "Transformer Engine's kernels"]
    precision = recipe.mixed_precision
    if precision.fp4 or precision.fp8:
        name = "NVFP4" if precision.fp4 else "MXFP8" if precision.fp8_recipe == "mxfp8" else "FP8"
        missing.append(
            f"its quantized precision ({name}; this trains in {'BF16' if proxy.mixed_precision.bf16 else 'FP32'})"
        )
    if recipe.model.cuda_graph_impl != "none":
        missing.append("CUDA graphs")
    if recipe.model.num_moe_experts and recipe.model.moe_token_dispatcher_type == "flex":
        missing.append(f"the {recipe.model.moe_flex_dispatcher_backend} dispatcher")
    if recipe.ddp.use_megatron_fsdp and not proxy.ddp.use_megatron_fsdp:
        missing.append("Megatron-FSDP")
    kinds = {_TP: "tensor", _PP: "pipeline", _CP: "context", _EP: "expert"}
    lost = [kind for name, kind in kinds.items() if getattr(proxy.model, name) == 1 < getattr(recipe.model, name)]
    missing += [f"{kind} parallelism" for kind in lost]
    return f"This proxy does not represent {'; '.join(missing)}."


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
