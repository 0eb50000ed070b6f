"""Number formats that require one another."""

from collections.abc import Iterator

from perf_recipes.config import ConfigContainer
from perf_recipes.config.arithmetic import CP, PP, TP
from perf_recipes.findings import Rule
from perf_recipes.model.layers.attention import head_sizes
from perf_recipes.resolve.conflicts.conflict import (
    BF16,
    DISPATCHER,
    FP4,
    FP8,
    FSDP,
    RECOMPUTED,
    REUSE_GRAD_BUFFER,
    Conflict,
    requires,
    without,
)

QUANTIZED_NEEDS_BF16 = Rule("quantized-needs-bf16", "policy")
ATTENTION_BLOCKS = Rule("attention-blocks", "policy")
FP8_OR_FP4 = Rule("fp8-or-fp4", "impossible")
QUANTIZED_WEIGHTS = Rule("quantized-weights", "impossible")
NEEDS_QUANTIZATION = Rule("needs-quantization", "policy")
ROUTER_PADDING = Rule("router-padding", "impossible")
FP8_LM_HEAD = Rule("fp8-lm-head", "impossible")
MXFP8_GATHER_BUFFER = Rule("mxfp8-gather-buffer", "policy")
DELAYED_SCALING = Rule("delayed-scaling", "impossible")
BF16_EDGE_LAYERS = Rule("bf16-edge-layers", "impossible")

_RECIPE, _FP8_GATHER, _FP8_ATTENTION = f"{FP8}_recipe", f"{FP8}_param_gather", f"{FP8}_dot_product_attention"


def conflicts(cfg: ConfigContainer) -> Iterator[Conflict]:
    """FP8 and FP4, and then what is built on them."""
    precision = cfg.mixed_precision
    mxfp8 = bool(precision.fp8) and precision.fp8_recipe == "mxfp8"
    met = precision.bf16 or cfg.target.backend == "portable"  # whose quantizers take FP32 too
    for key in (FP8, FP4):
        yield from requires(cfg, QUANTIZED_NEEDS_BF16, key, met, "FP8 and FP4 training require BF16", BF16)
    if mxfp8:  # Context-parallel ranks attend to half of their positions at a time, unless they trade them for heads.
        ranks, length = cfg.model.context_parallel_size, cfg.model.seq_length
        unit = 128 if ranks == 1 or cfg.get("model.cp_comm_type") == "a2a" else 256 * ranks
        why = f"MXFP8 attention requires a sequence length that is a multiple of {unit}"
        yield from requires(cfg, ATTENTION_BLOCKS, _FP8_ATTENTION, length % unit == 0, why, "model.seq_length", CP)
        heads = max(cfg.model.num_query_groups // cfg.get(TP), 1)
        met = all(size % 32 == heads * size % 128 == 0 for size in head_sizes(cfg))
        why = "MXFP8 attention requires head sizes that are multiples of 32, and of 128 over a rank's heads"
        yield from requires(cfg, ATTENTION_BLOCKS, _FP8_ATTENTION, met, why, "model.num_query_groups", TP)
    if precision.fp8 and precision.fp4:
        yield Conflict(FP8_OR_FP4, "matmuls run in FP8 or in FP4, not both", {FP8: None, FP4: None})
    yield from _features(cfg, mxfp8)
    yield from _edge_layers(cfg)


def _features(cfg: ConfigContainer, mxfp8: bool) -> Iterator[Conflict]:
    precision = cfg.mixed_precision
    quantized = precision.fp8 or precision.fp4
    for key, name in ((FP8, "FP8"), (FP4, "FP4")):
        why = f"gathering weights in {name} requires {name} training"
        yield from requires(cfg, QUANTIZED_WEIGHTS, f"{key}_param_gather", cfg.get(key), why, key)
    for key, name in ((_FP8_ATTENTION, "FP8 attention"), ("model.quant_recipe", "per-module precision")):
        yield from requires(cfg, NEEDS_QUANTIZATION, key, quantized, f"{name} requires FP8 or FP4 training", FP8, FP4)

    key = "model.moe_router_padding_for_quantization"
    yield from requires(cfg, ROUTER_PADDING, key, quantized, "router padding requires FP8 or FP4 training", FP8, FP4)
    met, why = cfg.get(DISPATCHER) != "allgather", "router padding requires the alltoall or flex dispatcher"
    yield from requires(cfg, ROUTER_PADDING, key, met, why, DISPATCHER)

    key, tied = "model.fp8_output_proj", "model.share_embeddings_and_output_weights"
    why = "a quantized output layer requires MXFP8 or FP4 training"
    yield from requires(cfg, FP8_LM_HEAD, key, mxfp8 or precision.fp4, why, FP8, _RECIPE)
    why = "an MXFP8 output layer cannot share the embedding's weight"
    yield from requires(cfg, FP8_LM_HEAD, key, not (mxfp8 and cfg.get(tied)), why, tied)

    gathered = mxfp8 and precision.fp8_param_gather
    why = "the gradient buffer is reused only for gathering MXFP8 weights"
    yield from requires(cfg, MXFP8_GATHER_BUFFER, REUSE_GRAD_BUFFER, gathered, why, _RECIPE, _FP8_GATHER)
    if gathered and not cfg.get(REUSE_GRAD_BUFFER) and not cfg.get(FSDP):
        why = "without Megatron-FSDP, MXFP8 weights must be gathered through the gradient buffer"
        yield Conflict(MXFP8_GATHER_BUFFER, why, {REUSE_GRAD_BUFFER: True, _FP8_GATHER: False}, (_RECIPE,))


def _edge_layers(cfg: ConfigContainer) -> Iterator[Conflict]:
    precision = cfg.mixed_precision
    if precision.fp8 and precision.fp8_recipe == "delayed":
        why = "delayed scaling cannot leave the first or last layers in BF16"
        yield from requires(cfg, DELAYED_SCALING, "mixed_precision.first_last_layers_bf16", False, why, _RECIPE)
        if cfg.model.recompute_granularity == "selective":
            why = "delayed scaling cannot recompute moe_act or layernorm"
            yield from without(cfg, DELAYED_SCALING, RECOMPUTED, {"moe_act", "layernorm"}, why, _RECIPE)
    if precision.fp8 and precision.first_last_layers_bf16:
        most = cfg.model.num_layers // cfg.model.pipeline_model_parallel_size
        for key in ("mixed_precision.num_layers_at_start_in_bf16", "mixed_precision.num_layers_at_end_in_bf16"):
            if cfg.get(key) > most:
                why = f"a pipeline rank has only {most} layers"
                yield Conflict(BF16_EDGE_LAYERS, why, {key: most}, ("model.num_layers", PP))
