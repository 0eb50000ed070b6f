"""`--proxy N`: the recipe's own layers and kernels on fewer of its GPUs.

Each GPU keeps its work for one layer: the same shapes, the same microbatch, and as many experts. What goes is the
pipeline, the width of the expert groups, and depth.
"""

import math

from perf_recipes.config import GPUS, ConfigContainer, data_parallel_size, num_microbatches
from perf_recipes.config.arithmetic import CP, EP, PP, TP, expert_tensor_parallel_size, weight_shards
from perf_recipes.config.layers import decoder_symbols, pattern_units
from perf_recipes.memory import estimate_memory, state_gib
from perf_recipes.resolve import shape
from perf_recipes.resolve.resolution import Resolution
from perf_recipes.resolve.shape import WEIGHT_SHARDS


def shrink_to_cluster(resolution: Resolution) -> None:
    """Fit every inherited size to `target.num_gpus`, and note what that leaves unrepresented."""
    cfg = resolution.config
    if cfg.target.num_gpus % resolution.original.target.num_gpus:
        _share_gpus(resolution)
        if cfg.model.num_moe_experts:
            _keep_experts_per_rank(resolution)
        _share_weights(resolution)
        _shrink_depth(resolution)
    batch = num_microbatches(resolution.original) * cfg.train.micro_batch_size * max(data_parallel_size(cfg), 1)
    resolution.adapt("train.global_batch_size", batch, "each rank keeps the recipe's number of microbatches")
    resolution.notes.append(_not_represented(resolution.original, cfg))


def _share_gpus(resolution: Resolution) -> None:
    cfg, gpus = resolution.config, resolution.config.target.num_gpus
    resolution.adapt(PP, 1, "a proxy has no pipeline")
    left, why = max(gpus // cfg.get(PP), 1), f"scaled down to {gpus} GPUs"
    resolution.adapt(TP, math.gcd(cfg.get(TP), left), why)
    resolution.adapt(CP, math.gcd(cfg.get(CP), max(left // cfg.get(TP), 1)), why)
    resolution.adapt(EP, math.gcd(cfg.get(EP), max(left // expert_tensor_parallel_size(cfg), 1)), why)


def _keep_experts_per_rank(resolution: Resolution) -> None:
    model, tuned_for = resolution.config.model, resolution.original.get(EP)
    each = max((model.num_moe_experts or 1) // tuned_for, 1)
    experts = each * model.expert_model_parallel_size
    resolution.adapt("model.num_moe_experts", experts, f"each rank keeps its {each} experts")
    experts = model.num_moe_experts or 1
    why = f"the router has {experts} experts to choose from"
    resolution.adapt("model.moe_router_topk", min(model.moe_router_topk, experts), why)
    groups, chosen = model.moe_router_num_groups, model.moe_router_group_topk
    if groups and chosen and (experts % groups or experts // groups * chosen < model.moe_router_topk):
        resolution.adapt("model.moe_router_num_groups", 1, why)
        resolution.adapt("model.moe_router_group_topk", 1, why)
    if model.moe_router_topk == 1 and model.moe_router_score_function == "softmax":
        resolution.adapt("model.moe_router_pre_softmax", True, "top-1 routing requires the softmax before the top-k")


def _share_weights(resolution: Resolution) -> None:
    cfg, why = resolution.config, "must divide the data-parallel size"
    replicas = max(data_parallel_size(cfg), 1)
    if cfg.get(WEIGHT_SHARDS):
        resolution.adapt(WEIGHT_SHARDS, math.gcd(weight_shards(cfg), replicas) * cfg.get(TP), why)


def _shrink_depth(resolution: Resolution) -> None:
    """As many layers as a GPU of the recipe has, or fewer if they would not fit or their state would grow."""
    cfg = resolution.config
    if resolution.is_typed("model.num_layers") or resolution.is_typed(shape.PATTERN):
        return
    units = set(pattern_units(decoder_symbols(cfg)))
    ranks, kinds, step = cfg.get(PP), sum(map(len, units)), min(map(len, units), default=1)
    high = min(-(-cfg.model.num_layers // resolution.original.get(PP)) * ranks, cfg.model.num_layers)
    low = min(max(kinds, ranks), high)
    room = max(state_gib(resolution.original), GPUS[cfg.target.gpu].memory_gib / 3 if cfg.target.gpu else 0)
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if _fits_at(cfg, middle, room) else (low, middle - 1)
    resolution.adapt(
        "model.num_layers", low - low % step, "about as many layers for each GPU as in the recipe, where they fit"
    )


def _fits_at(cfg: ConfigContainer, depth: int, room_for_state: float) -> bool:
    trial = Resolution(cfg.copy())
    trial.config.model.update(num_layers=depth, pipeline_model_parallel_layout=None)
    shape.follow_depth(trial)
    shape.follow_parallelism(trial)
    return state_gib(trial.config) <= room_for_state and estimate_memory(trial.config).fits


def _not_represented(recipe: ConfigContainer, proxy: ConfigContainer) -> str:
    missing = []
    if recipe.get(PP) > proxy.get(PP):
        missing.append("pipeline traffic and bubbles")
    for key, what in ((EP, "token exchange"), (TP, "tensor parallelism"), (CP, "context parallelism")):
        if recipe.get(key) > proxy.get(key):
            missing.append(f"{what} among {recipe.get(key)} ranks (it has {proxy.get(key)})")
    if recipe.get(TP) * recipe.get(CP) > proxy.get(TP) * proxy.get(CP):
        missing.append("the matmul shapes that go with that split")
    for key, noun in (("model.num_moe_experts", "experts"), ("model.num_layers", "layers")):
        if (recipe.get(key) or 0) > (proxy.get(key) or 0):
            missing.append(f"the convergence or step time of {recipe.get(key)} {noun} (it has {proxy.get(key)})")
    if recipe.target.num_gpus > proxy.target.num_gpus:
        missing.append(f"collectives and memory use on {recipe.target.num_gpus} GPUs")
    return (
        f"This proxy does not represent {'; '.join(missing)}."
        if missing
        else "The whole recipe fits, so nothing was scaled down."
    )
