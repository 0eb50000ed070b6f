"""What follows from the model's depth and its parallel sizes: per-layer lists, the pipeline layout and its flags."""

from itertools import cycle, islice

from perf_recipes.config import ConfigContainer, balanced_layout, parse_layout
from perf_recipes.config.arithmetic import PP, TP, VP, is_interleaved, pipeline_stages
from perf_recipes.config.layers import decoder_symbols, has_compressed_attention, mtp_symbols, pattern_units
from perf_recipes.config.layout import LAYOUT_KEY
from perf_recipes.errors import ConfigError
from perf_recipes.model.layers.moe_constraints import hashable_layers
from perf_recipes.resolve.resolution import Resolution

WEIGHT_SHARDS = "model.tensor_parallel_num_weight_shards"
PATTERN = "model.hybrid_layer_pattern"
UNEVEN_SPLITS = (
    "model.num_layers_in_first_pipeline_stage",
    "model.num_layers_in_last_pipeline_stage",
    "model.account_for_embedding_in_pipeline_split",
    "model.account_for_loss_in_pipeline_split",
)
"""Megatron-Core's other ways to split layers unevenly, none of which goes with a layout."""


def follow_depth(resolution: Resolution) -> None:
    """Keep the per-layer descriptions as long as the model is deep."""
    model = resolution.config.model
    if model.hybrid_layer_pattern is not None:
        _follow_pattern(resolution, model.hybrid_layer_pattern)
    resolution.adapt("model.is_hybrid_model", model.hybrid_layer_pattern is not None, f"follows {PATTERN}")
    if resolution.dense_layers is not None:
        _set_dense_layers(resolution, resolution.dense_layers)
    if isinstance(mask := model.moe_layer_freq, list) and mask and len(mask) != model.num_layers:
        resized = (mask + mask[-1:] * model.num_layers)[: model.num_layers]
        resized[-1] = mask[-1]  # However shallow the model, it stays a mixture of experts.
        resolution.adapt("model.moe_layer_freq", resized, f"one entry for each of the {model.num_layers} layers")
    for key in ("model.window_attn_skip_freq", "model.linear_attention_freq"):
        if isinstance(entries := resolution.config.get(key), list) and entries:
            repeated = list(islice(cycle(entries), model.num_layers))
            if key == "model.linear_attention_freq" and len(entries) != model.num_layers:
                repeated[-1] = entries[-1]  # which multi-token prediction copies
            resolution.adapt(key, repeated, f"one entry for each of the {model.num_layers} layers")
    if "G" in mtp_symbols(resolution.config):
        resolution.adapt("model.mtp_num_layers", 0, "multi-token prediction cannot copy a gated delta net")
    for key in ("model.cpu_offloading_num_layers", "mixed_precision.num_layers_at_end_in_bf16"):
        before, depth = resolution.original.get(key), resolution.original.model.num_layers
        if before > 1 and model.num_layers < depth and resolution.config.get(key):
            resolution.adapt(key, before * model.num_layers // depth, f"scaled to {model.num_layers} layers")
    if model.multi_latent_attention and not has_compressed_attention(resolution.config):
        why = "latent attention has a key-value head for each query head"
        resolution.adapt("model.num_query_groups", model.num_attention_heads, why)


def _set_dense_layers(resolution: Resolution, dense: int) -> None:
    model, flag = resolution.config.model, "--first_k_dense_replace"
    if model.num_moe_experts is None or model.hybrid_layer_pattern is not None:
        raise ConfigError(
            f"{flag} requires a transformer with MoE layers, and this model is not one. Remove the flag.", [flag]
        )
    if not 0 <= dense <= model.num_layers:
        raise ConfigError(f"{flag} {dense} must be from 0 to model.num_layers={model.num_layers}.", [flag])
    resolution.set_typed("model.moe_layer_freq", [0] * dense + [1] * (model.num_layers - dense), flag)


def _follow_pattern(resolution: Resolution, pattern: str) -> None:
    model, layers = resolution.config.model, decoder_symbols(resolution.config)
    if depths := pattern.split("/")[1:]:
        resolution.adapt("model.mtp_num_layers", len(depths), f"follows {PATTERN}")
        resolution.adapt("model.mtp_hybrid_override_pattern", depths[0], f"follows {PATTERN}")
    if not layers or len(layers) == model.num_layers:
        return
    if resolution.changed(PATTERN) and resolution.adapt("model.num_layers", len(layers), f"follows {PATTERN}"):
        return
    units = pattern_units(layers)
    resized = pattern_units("".join(islice(cycle(layers), model.num_layers)))
    for kind in dict.fromkeys(units):  # A kind that the cut lost takes the place of the last repeated one.
        repeated = [
            index for index, other in enumerate(resized) if resized.count(other) > 1 and len(other) == len(kind)
        ]
        if kind not in resized and repeated:
            resized[repeated[-1]] = kind
    resolution.adapt(PATTERN, "".join(resized), f"one symbol for each of the {model.num_layers} layers")


def follow_parallelism(resolution: Resolution) -> None:
    """Fit sequence parallelism, the vocabulary and the pipeline to the parallel sizes."""
    cfg = resolution.config
    model = cfg.model
    if resolution.changed(TP):
        resolution.adapt("model.sequence_parallel", model.tensor_model_parallel_size > 1, f"follows {TP}")
    follow_vocabulary(resolution)
    _follow_chunks(resolution)
    if model.hybrid_layer_pattern is None:
        _follow_layout(resolution)
    elif model.hybrid_layer_pattern.count("|") + 1 != pipeline_stages(cfg):
        _follow_splits(resolution)
    if model.moe_num_hash_layers and model.hybrid_layer_pattern and resolution.changed("model.num_layers"):
        room = min(model.moe_num_hash_layers, hashable_layers(cfg))
        resolution.adapt("model.moe_num_hash_layers", room, "only the first pipeline stage has the tokens' ids")
    if resolution.changed(PP, VP):
        why = "an interleaved pipeline overlaps sends and receives, and a plain one batches them"
        resolution.adapt("model.overlap_p2p_comm", is_interleaved(cfg), why)
        resolution.adapt("model.batch_p2p_comm", pipeline_stages(cfg) > 1 and not model.overlap_p2p_comm, why)
        resolution.adapt(
            "ddp.align_param_gather", is_interleaved(cfg), "only an interleaved pipeline aligns its gathers"
        )


def follow_vocabulary(resolution: Resolution) -> None:
    """Recipes leave their vocabularies unpadded, which suits only those that split into aligned shares."""
    model = resolution.config.model
    if model.moe_num_hash_layers:
        resolution.adapt("model.hash_moe_vocab_size", model.vocab_size, "follows model.vocab_size")
    unit = model.tensor_model_parallel_size * (32 if model.fp8_output_proj else 16)
    if model.vocab_size % model.make_vocab_size_divisible_by or model.vocab_size % unit:
        resolution.adapt("model.should_pad_vocab", True, "the output layer's matmuls require aligned sizes")


def _follow_chunks(resolution: Resolution) -> None:
    """Choose the number of chunks on each pipeline rank."""
    model = resolution.config.model
    ranks, chunks = model.pipeline_model_parallel_size, model.virtual_pipeline_model_parallel_size or 1
    stages = _typed_stages(resolution)
    if model.virtual_pipeline_model_parallel_size == 1:
        model.virtual_pipeline_model_parallel_size = None  # Megatron-Core's spelling of one chunk.
    if ranks == 1:
        resolution.adapt(VP, None, "interleaving requires pipeline parallelism")
    elif stages and stages % ranks == 0:
        resolution.adapt(VP, stages // ranks if stages > ranks else None, f"the given layout has {stages} stages")
    elif ranks * chunks > model.num_layers and resolution.changed(PP, "model.num_layers"):
        chunks = model.num_layers // ranks
        resolution.adapt(VP, chunks if chunks > 1 else None, f"{model.num_layers} layers cannot fill more stages")


def _typed_stages(resolution: Resolution) -> int | None:
    model = resolution.config.model
    if resolution.is_typed(LAYOUT_KEY) and model.pipeline_model_parallel_layout is not None:
        return len(parse_layout(model.pipeline_model_parallel_layout))
    if resolution.is_typed(PATTERN) and "|" in (pattern := model.hybrid_layer_pattern or ""):
        return pattern.count("|") + 1
    return None


def _follow_layout(resolution: Resolution) -> None:
    cfg = resolution.config
    layers, mtp, stages = cfg.model.num_layers, cfg.model.mtp_num_layers or 0, pipeline_stages(cfg)
    counted_in, laid_out = UNEVEN_SPLITS[2:], resolution.is_typed(LAYOUT_KEY) and cfg.get(LAYOUT_KEY)
    if laid_out or (layers + sum(map(cfg.get, counted_in))) % stages or any(map(cfg.get, UNEVEN_SPLITS[:2])):
        for key in counted_in:
            resolution.adapt(key, False, "the layers are split by a layout or by other keys")
    if cfg.model.pipeline_model_parallel_size == 1:
        resolution.adapt(LAYOUT_KEY, None, "a layout requires pipeline parallelism")
    elif any(cfg.get(key) for key in UNEVEN_SPLITS):
        resolution.adapt(LAYOUT_KEY, None, "the layers are split by other keys")
    elif not _layout_fits(cfg):
        layout = balanced_layout(layers, mtp, stages) if stages <= layers + 1 else None
        resolution.adapt(LAYOUT_KEY, layout, f"{layers} layers are spread over {stages} stages")


def _layout_fits(cfg: ConfigContainer) -> bool:
    model = cfg.model
    if model.pipeline_model_parallel_layout is None:
        return model.num_layers % pipeline_stages(cfg) == 0
    stages = parse_layout(model.pipeline_model_parallel_layout)
    found = len(stages), "".join(stages).count("t"), "".join(stages).count("m")
    return found == (pipeline_stages(cfg), model.num_layers, model.mtp_num_layers or 0)


def _follow_splits(resolution: Resolution) -> None:
    """A hybrid's pattern is its layout. Megatron-Core splits it unaided only evenly, and without interleaving."""
    cfg = resolution.config
    layers, stages = decoder_symbols(cfg), pipeline_stages(cfg)
    unaided = not is_interleaved(cfg) and (len(layers) % stages == 0 or any(cfg.get(key) for key in UNEVEN_SPLITS))
    if not unaided and stages <= len(layers):
        layers = split_pattern(layers, stages)
    _, slash, mtp = (cfg.model.hybrid_layer_pattern or "").partition("/")
    resolution.adapt(PATTERN, layers + slash + mtp, f"the layers are spread over {stages} stages")


def split_pattern(layers: str, stages: int) -> str:
    """Put a | between `stages` nearly equal runs of layers. The last, which also computes the loss, is a short one."""
    cuts = [-(-len(layers) * stage // stages) for stage in range(stages + 1)]
    return "|".join(layers[cuts[stage] : cuts[stage + 1]] for stage in range(stages))
