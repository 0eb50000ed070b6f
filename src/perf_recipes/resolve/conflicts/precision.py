"""Number formats that need one another."""

from collections.abc import Iterator

from perf_recipes.config import ConfigContainer
from perf_recipes.config.arithmetic import PP
from perf_recipes.resolve.conflicts.conflict import (
    BF16,
    DISPATCHER,
    FP4,
    FP8,
    RECOMPUTED,
    REUSE_GRAD_BUFFER,
    Conflict,
    needs,
    without,
)


def conflicts(cfg: ConfigContainer) -> Iterator[Conflict]:
    """FP8 and FP4, and what is built on them."""
    precision, recipe = cfg.mixed_precision, f"{FP8}_recipe"
    quantized, mxfp8 = precision.fp8 or precision.fp4, precision.fp8 and precision.fp8_recipe == "mxfp8"
    for key in (FP8, FP4):
        yield from needs(
            cfg, "quantized-needs-bf16", key, precision.bf16, "quantized training starts from BF16 weights", BF16
        )
    if mxfp8:  # Context-parallel ranks attend to half of their positions at a time, unless they trade them for heads.
        ranks, length = cfg.model.context_parallel_size, cfg.model.seq_length
        met = length % (128 if ranks == 1 or cfg.get("model.cp_comm_type") == "a2a" else 256 * ranks) == 0
        key, why = f"{FP8}_dot_product_attention", "MXFP8 attention takes positions in blocks of 128"
        yield from needs(cfg, "attention-blocks", key, met, why, "model.seq_length", "model.context_parallel_size")
    if precision.fp8 and precision.fp4:
        yield Conflict("fp8-or-fp4", "matmuls are in FP8 or in FP4, not both", {FP8: None, FP4: None})
    yield from needs(
        cfg, "quantized-weights", f"{FP8}_param_gather", precision.fp8, "FP8 weights need FP8 training", FP8
    )
    yield from needs(
        cfg, "quantized-weights", f"{FP4}_param_gather", precision.fp4, "FP4 weights need FP4 training", FP4
    )
    for key in (f"{FP8}_dot_product_attention", "model.quant_recipe"):
        yield from needs(cfg, "needs-quantization", key, quantized, "it needs FP8 or FP4 training", FP8, FP4)
    padding = "model.moe_router_padding_for_quantization"
    yield from needs(cfg, "router-padding", padding, quantized, "it needs FP8 or FP4 training", FP8, FP4)
    met = cfg.model.moe_token_dispatcher_type != "allgather"
    yield from needs(cfg, "router-padding", padding, met, "the allgather dispatcher does not pad", DISPATCHER)
    yield from needs(
        cfg, "fp8-lm-head", "model.fp8_output_proj", mxfp8 or precision.fp4, "it needs MXFP8 or FP4", FP8, recipe
    )
    tied = "model.share_embeddings_and_output_weights"
    met, why = not (mxfp8 and cfg.get(tied)), "a quantized LM head has its own weight"
    yield from needs(cfg, "fp8-lm-head", "model.fp8_output_proj", met, why, tied)
    met = bool(mxfp8 and precision.fp8_param_gather)
    yield from needs(
        cfg,
        "mxfp8-gather-buffer",
        REUSE_GRAD_BUFFER,
        met,
        "it is for gathering MXFP8 weights",
        recipe,
        f"{FP8}_param_gather",
    )
    if precision.fp8 and precision.fp8_recipe == "delayed":
        why = "delayed scaling keeps one history for the whole forward pass"
        yield from needs(cfg, "delayed-scaling", "mixed_precision.first_last_layers_bf16", False, why, recipe)
        if cfg.model.recompute_granularity == "selective":
            yield from without(cfg, "delayed-scaling", RECOMPUTED, {"moe_act", "layernorm"}, why, recipe)
    if precision.fp8 and precision.first_last_layers_bf16:
        most = cfg.model.num_layers // cfg.model.pipeline_model_parallel_size
        for key in ("mixed_precision.num_layers_at_start_in_bf16", "mixed_precision.num_layers_at_end_in_bf16"):
            if cfg.get(key) > most:
                yield Conflict(
                    "bf16-edge-layers", f"a pipeline rank has {most} layers", {key: most}, ("model.num_layers", PP)
                )
