"""Token dispatchers, fused experts and combined 1F1B."""

import math
from collections.abc import Iterator

from perf_recipes.config import ConfigContainer, expert_tensor_parallel_size
from perf_recipes.config.arithmetic import EP, ETP, EXPERT_ROWS, VP, is_interleaved
from perf_recipes.resolve.conflicts.conflict import (
    BF16,
    COMBINED,
    DELAYED_WGRAD,
    DISPATCHER,
    FLEX_BACKEND,
    FUSER,
    GRANULARITY,
    RANK_CAPACITY,
    RECOMPUTED,
    STASH,
    Conflict,
    needs,
    without,
)

_CAPACITY = "model.moe_expert_capacity_factor"
_PADDED = "model.moe_pad_expert_input_to_capacity"
_GROUPED_GEMM = "model.moe_grouped_gemm"
_GROUPED_TENSOR = "model.moe_use_grouped_tensor"
_SHARED_OVERLAP = "model.moe_shared_expert_overlap"


def conflicts(cfg: ConfigContainer) -> Iterator[Conflict]:
    """Each group may need the one before it: the dispatcher, the kernels, then the fixed token budget."""
    for group in (_combined_1f1b, _dispatcher, _kernels, _token_budget):
        yield from group(cfg)


def _combined_1f1b(cfg: ConfigContainer) -> Iterator[Conflict]:
    model = cfg.model
    if cfg.get(COMBINED):
        repeated = (model.mtp_num_layers or 0) > 1 and (
            model.mtp_use_repeated_layer or model.recompute_granularity == "full"
        )
        unsafe = model.cuda_graph_impl != "none" or model.moe_paged_stash or model.fine_grained_activation_offloading
        unsafe = unsafe or bool(model.attention_dropout or model.hidden_dropout)
        for met, requirement, cause in (
            (model.expert_model_parallel_size > 1, "expert parallelism", EP),
            (model.pipeline_model_parallel_size == 1 or is_interleaved(cfg), "an interleaved pipeline, or none", VP),
            (cfg.mixed_precision.bf16, "BF16", BF16),
            (model.hybrid_layer_pattern is None, "a transformer, not a hybrid", "model.hybrid_layer_pattern"),
            (model.moe_token_dispatcher_type != "allgather", "the alltoall or flex dispatcher", DISPATCHER),
            ("moe" not in (model.recompute_modules or []), "MoE layers that are not recomputed", RECOMPUTED),
            (not repeated, "MTP depths that are neither shared nor recomputed", "model.mtp_num_layers"),
            (
                model.recompute_granularity != "full" or not unsafe,
                "full recompute to be free of graphs, offloading and dropout",
                GRANULARITY,
            ),
        ):
            yield from needs(cfg, "combined-1f1b", COMBINED, met, f"combined 1F1B needs {requirement}", cause)
        if model.moe_shared_expert_overlap:
            yield Conflict(
                "combined-1f1b",
                "combined 1F1B schedules the shared experts itself",
                {_SHARED_OVERLAP: False, COMBINED: False},
            )
    for key in (DELAYED_WGRAD, "model.ep_overlap_early_attn_memory_release"):
        yield from needs(cfg, "needs-combined-1f1b", key, cfg.get(COMBINED), "it needs combined 1F1B", COMBINED)


def _dispatcher(cfg: ConfigContainer) -> Iterator[Conflict]:
    model = cfg.model
    backend, flex = model.moe_flex_dispatcher_backend, model.moe_token_dispatcher_type == "flex"
    yield from needs(cfg, "flex-backend", FLEX_BACKEND, flex, "it is for the flex dispatcher", DISPATCHER)
    if flex and backend is None:
        yield Conflict(
            "flex-backend", "the flex dispatcher needs a backend", {FLEX_BACKEND: "hybridep", DISPATCHER: "alltoall"}
        )
    yield from needs(
        cfg, "expert-padding", _PADDED, cfg.get(_CAPACITY) is not None, "there is no capacity to pad to", _CAPACITY
    )
    if flex and model.num_moe_experts and backend not in (None, "hybridep"):
        if model.expert_model_parallel_size * expert_tensor_parallel_size(cfg) == 1:
            yield Conflict(
                "dispatcher-needs-ranks", f"{backend} needs more than one rank", {FLEX_BACKEND: "hybridep"}, (EP,)
            )
        if cfg.get(_PADDED) or (backend == "ncclep" and cfg.get(_CAPACITY) is not None):
            yield Conflict(
                "dispatcher-capacity",
                f"{backend} has no capacity for each expert",
                {FLEX_BACKEND: "hybridep"},
                (_CAPACITY,),
            )
    for key in ("model.moe_dispatch_fwd_dtype", "model.moe_combine_bwd_dtype"):
        if cfg.get(key) != "bf16" and not (backend == "ncclep" and cfg.get(FUSER)):
            why = "only NCCL EP sends quantized tokens, to fused experts"
            yield Conflict("quantized-dispatch", why, {key: "bf16"}, (FLEX_BACKEND, FUSER))
    if model.moe_shared_expert_intermediate_size and model.moe_latent_size:
        why = "it is not built for latent experts"
        yield from needs(cfg, "shared-expert-overlap", _SHARED_OVERLAP, False, why, "model.moe_latent_size")
    if model.moe_shared_expert_intermediate_size and model.moe_token_dispatcher_type == "allgather":
        yield from needs(
            cfg, "shared-expert-overlap", _SHARED_OVERLAP, False, "it needs the alltoall or flex dispatcher", DISPATCHER
        )


def _kernels(cfg: ConfigContainer) -> Iterator[Conflict]:
    model = cfg.model
    yield from needs(
        cfg, "grouped-tensor", _GROUPED_TENSOR, model.moe_grouped_gemm, "it is for grouped matmuls", _GROUPED_GEMM
    )
    if model.num_moe_experts and model.moe_grouped_gemm:
        yield from needs(
            cfg, "fused-experts", FUSER, expert_tensor_parallel_size(cfg) == 1, "fused experts cannot be split", ETP
        )
        gated = model.gated_linear_unit and model.activation_func in ("silu", "quick_gelu")
        squared = model.activation_func == "squared_relu" and model.use_fused_weighted_squared_relu
        met = gated or (squared and not model.gated_linear_unit)
        yield from needs(
            cfg, "fused-experts", FUSER, met, "fused experts do not have this activation", "model.activation_func"
        )
        if (
            cfg.get(FUSER)
            and cfg.get("model.deterministic_mode")
            and cfg.get(key := "model.moe_combine_bwd_dtype") != "bf16"
        ):
            why = "deterministic fused experts cannot take a quantized gradient"
            yield Conflict("fused-experts", why, {key: "bf16"}, (FUSER, "model.deterministic_mode"))
        if cfg.get(FUSER) and gated and model.recompute_granularity == "selective":
            why = "fused gated experts cannot recompute their activation"
            yield from without(cfg, "fused-experts", RECOMPUTED, {"moe_act"}, why, FUSER)
    met = cfg.mixed_precision.bf16 or not model.gated_linear_unit
    yield from needs(
        cfg, "interleaved-glu", "model.moe_mlp_glu_interleave_size", met, "it is not for FP32 weights", BF16
    )


def _token_budget(cfg: ConfigContainer) -> Iterator[Conflict]:
    model = cfg.model
    backend, fused = model.moe_flex_dispatcher_backend, model.use_transformer_engine_op_fuser
    yield from needs(
        cfg,
        "token-budget",
        RANK_CAPACITY,
        backend in ("hybridep", "ncclep"),
        "it needs HybridEP or NCCL EP",
        FLEX_BACKEND,
    )
    met = (fused and model.moe_grouped_gemm) or (backend == "hybridep" and (fused or model.moe_use_grouped_tensor))
    yield from needs(cfg, "token-budget", RANK_CAPACITY, met, "it needs fused experts", FUSER)
    yield from needs(
        cfg, "paged-stash", STASH, model.moe_expert_rank_capacity_factor, "it pages a fixed token budget", RANK_CAPACITY
    )
    plain = model.bias_activation_fusion and model.gated_linear_unit and not model.moe_mlp_glu_interleave_size
    yield from needs(cfg, "paged-stash", STASH, fused or plain, "it needs fused experts", FUSER)
    if met and (least := _budget_to_hold_padding(cfg)):
        why = f"each expert's tokens are padded to a multiple of {EXPERT_ROWS}, so every step would overflow its budget"
        yield Conflict("token-budget-padding", why, {RANK_CAPACITY: least}, ("model.seq_length", EP))


def _budget_to_hold_padding(cfg: ConfigContainer) -> float | None:
    """A capacity factor with room for evenly routed tokens and their padding, if the config's has not."""
    model, factor = cfg.model, cfg.model.moe_expert_rank_capacity_factor
    ranks = model.context_parallel_size * model.tensor_model_parallel_size
    routed = cfg.train.micro_batch_size * model.seq_length // ranks * model.moe_router_topk
    experts = (model.num_moe_experts or 0) // model.expert_model_parallel_size
    if not (factor and routed and experts):
        return None
    blocks = experts * math.ceil(routed / experts / EXPERT_ROWS)
    if blocks <= math.ceil(int(routed * factor) / EXPERT_ROWS):
        return None
    return math.ceil(4 * blocks * EXPERT_ROWS / routed) / 4
