"""What the Mixture-of-Kittens megakernel requires: Megatron-Core's conditions, and the library's own."""

from collections.abc import Iterator

from perf_recipes.config import ConfigContainer, expert_tensor_parallel_size
from perf_recipes.config.arithmetic import CP, EP, ETP, TP, weight_shards
from perf_recipes.config.layers import MEGAKERNEL
from perf_recipes.findings import Rule
from perf_recipes.model.layers.megakernel import OPTIONS
from perf_recipes.resolve.conflicts.conflict import (
    BF16,
    CAPACITY,
    COMBINED,
    FP4,
    FP8,
    FSDP,
    FUSER,
    GRAPHED,
    RANK_CAPACITY,
    RECOMPUTED,
    Conflict,
    requires,
    without,
)
from perf_recipes.resolve.shape import WEIGHT_SHARDS

EXPERT_MEGAKERNEL = Rule("expert-megakernel", "impossible")

_OPTIONS = """fwd_num_comm_sms bwd_num_comm_sms minibatch_size macrobatch_size schedule_capacity_multiplier
    all_gather_top_experts_chunk_bytes"""
_REPLACED = (
    FUSER,
    RANK_CAPACITY,
    CAPACITY,
    COMBINED,
    "model.moe_mlp_glu_interleave_size",
    "model.moe_shared_expert_overlap",
)


def conflicts(cfg: ConfigContainer) -> Iterator[Conflict]:
    """It gives way to sizes and precisions. What it replaces gives way to it."""
    model, rule = cfg.model, EXPERT_MEGAKERNEL
    yield from requires(cfg, rule, OPTIONS, cfg.get(MEGAKERNEL), f"requires {MEGAKERNEL}", MEGAKERNEL)
    if not cfg.get(MEGAKERNEL):
        return
    options = cfg.get(OPTIONS) or {}
    known = {name: value for name, value in options.items() if name in _OPTIONS.split() and value > 0}
    if known != options:
        yield Conflict(rule, f"its options are {', '.join(_OPTIONS.split())}, each above 0", {OPTIONS: known})
    tokens = cfg.train.micro_batch_size * model.seq_length // cfg.get(CP)
    width, shared = model.moe_ffn_hidden_size or model.ffn_hidden_size, "model.moe_shared_expert_intermediate_size"
    in_mxfp8 = cfg.get(f"{FP8}_recipe") == "mxfp8" and cfg.get(f"{FP8}_param_gather")
    swiglu = model.gated_linear_unit and model.activation_func == "silu" and not model.glu_linear_offset
    fusion = "model.gradient_accumulation_fusion"
    for met, requirement, *causes in (
        (cfg.get(BF16) and not cfg.get(FP4) and (in_mxfp8 or not cfg.get(FP8)), "BF16, or weights kept in MXFP8", FP8),
        (cfg.get(TP) == expert_tensor_parallel_size(cfg) == 1, "no tensor parallelism", TP, ETP),
        (weight_shards(cfg) == 1 and not cfg.get(FSDP), "whole weights", WEIGHT_SHARDS, FSDP),
        (cfg.get(EP) in (1, 4, 8, 16, 32, 64), "1, 4, 8, 16, 32 or 64 expert-parallel ranks", EP),
        (model.num_moe_experts and cfg.get(shared) == width, "a shared expert as wide as the others", shared),
        (
            swiglu and not (model.add_bias_linear or model.moe_latent_size),
            "plain SwiGLU experts",
            "model.activation_func",
        ),
        (model.hidden_size % 256 == width % 256 == 0, "widths that are multiples of 256", "model.hidden_size"),
        (
            tokens >= 512 and tokens % 256 == 0,
            "a rank's tokens to be a multiple of 256, from 512 up",
            "model.seq_length",
        ),
        (cfg.get(fusion) and model.moe_grouped_gemm, "fused gradient accumulation and grouped GEMMs", fusion),
        (model.moe_router_dtype != "fp64", "a router in FP32 or BF16", "model.moe_router_dtype"),
    ):
        yield from requires(cfg, rule, MEGAKERNEL, met, f"the megakernel requires {requirement}", *causes)
    why = "the megakernel dispatches tokens and runs all experts itself"
    for key in filter(cfg.get, _REPLACED):
        yield Conflict(rule, why, {key: False if cfg.get(key) is True else None, MEGAKERNEL: None})
    yield from without(cfg, rule, RECOMPUTED, {"shared_experts", "moe_act"}, why, MEGAKERNEL)
    yield from without(cfg, rule, GRAPHED, {"moe_router", "moe_preprocess"}, why, MEGAKERNEL)
