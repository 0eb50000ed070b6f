"""Token dispatchers, fused experts and combined 1F1B."""

import math
from collections.abc import Iterator

from perf_recipes.config import GPUS, ConfigContainer, expert_tensor_parallel_size
from perf_recipes.config.arithmetic import EP, ETP, EXPERT_ROWS, PP, VP, expert_weight_shards, is_interleaved
from perf_recipes.config.layers import decoder_symbols, layer_symbols, mtp_symbols
from perf_recipes.findings import Rule
from perf_recipes.model.context import quant_exception
from perf_recipes.model.layers.moe_constraints import NO_EXPERTS
from perf_recipes.resolve.conflicts.conflict import (
    BF16,
    CAPACITY,
    COMBINED,
    DELAYED_WGRAD,
    DISPATCHER,
    FLEX_BACKEND,
    FP8,
    FUSER,
    GRANULARITY,
    RANK_CAPACITY,
    RECOMPUTED,
    STASH,
    Conflict,
    requires,
    without,
)

COMBINED_1F1B = Rule("combined-1f1b", "impossible")
NEEDS_COMBINED_1F1B = Rule("needs-combined-1f1b", "impossible")
FLEX_DISPATCHER = Rule("flex-backend", "policy")
EXPERT_PADDING = Rule("expert-padding", "impossible")
DISPATCHER_NEEDS_RANKS = Rule("dispatcher-needs-ranks", "impossible")
DISPATCHER_PRECISION = Rule("dispatcher-precision", "impossible")
DISPATCHER_CAPACITY = Rule("dispatcher-capacity", "impossible")
QUANTIZED_DISPATCH = Rule("quantized-dispatch", "impossible")
SHARED_EXPERT_OVERLAP = Rule("shared-expert-overlap", "impossible")
GROUPED_TENSOR = Rule("grouped-tensor", "impossible")
GROUPED_BIAS = Rule("grouped-bias", "impossible")
FUSED_EXPERTS = Rule("fused-experts", "impossible")
INTERLEAVED_GLU = Rule("interleaved-glu", "impossible")
TOKEN_BUDGET = Rule("token-budget", "impossible")
TOKEN_BUDGET_PADDING = Rule("token-budget-padding", "policy")
PAGED_STASH = Rule("paged-stash", "impossible")

_PADDED = "model.moe_pad_expert_input_to_capacity"
_GROUPED_GEMM = "model.moe_grouped_gemm"
_GROUPED_TENSOR = "model.moe_use_grouped_tensor"
_SHARED_OVERLAP = "model.moe_shared_expert_overlap"
_INTERLEAVE = "model.moe_mlp_glu_interleave_size"
_GRADIENT_PAYLOAD = "model.moe_combine_bwd_dtype"


def conflicts(cfg: ConfigContainer) -> Iterator[Conflict]:
    """Each group may need the one before it: the dispatcher, the kernels, then the fixed token budget."""
    for group in (_combined_1f1b, _dispatcher, _payloads, _kernels, _token_budget):
        yield from group(cfg)


def _combined_1f1b(cfg: ConfigContainer) -> Iterator[Conflict]:
    model, precision = cfg.model, cfg.mixed_precision
    if cfg.get(COMBINED):
        full = model.recompute_granularity == "full"
        repeated = (model.mtp_num_layers or 0) > 1 and (model.mtp_use_repeated_layer or full)
        unsafe = model.cuda_graph_impl != "none" or model.moe_paged_stash or model.fine_grained_activation_offloading
        unsafe = unsafe or bool(model.attention_dropout or model.hidden_dropout)
        unsafe = unsafe or bool(precision.fp8 and precision.fp8_recipe == "delayed")
        for met, requirement, cause in (
            (model.expert_model_parallel_size > 1, "requires expert parallelism", EP),
            (cfg.get(PP) == 1 or is_interleaved(cfg), "requires an interleaved pipeline, or no pipeline", VP),
            (precision.bf16, "requires BF16", BF16),
            (model.hybrid_layer_pattern is None, "does not support hybrid models", "model.hybrid_layer_pattern"),
            (model.moe_token_dispatcher_type != "allgather", "requires the alltoall or flex dispatcher", DISPATCHER),
            ("moe" not in (model.recompute_modules or []), "cannot recompute the moe module", RECOMPUTED),
            ("-" not in mtp_symbols(cfg), "requires MTP layers that have experts", "model.mtp_num_layers"),
            (not repeated, "cannot share or recompute several MTP layers", "model.mtp_num_layers"),
            (
                not (full and unsafe),
                "with full recompute does not support CUDA graphs, offloading, dropout or delayed FP8 scaling",
                GRANULARITY,
            ),
        ):
            yield from requires(cfg, COMBINED_1F1B, COMBINED, met, f"combined 1F1B {requirement}", cause)
        if model.moe_shared_expert_overlap:
            why = "combined 1F1B schedules the shared experts itself"
            yield Conflict(COMBINED_1F1B, why, {_SHARED_OVERLAP: False, COMBINED: False})
    for key in (DELAYED_WGRAD, "model.ep_overlap_early_attn_memory_release"):
        yield from requires(cfg, NEEDS_COMBINED_1F1B, key, cfg.get(COMBINED), "requires combined 1F1B", COMBINED)


def _dispatcher(cfg: ConfigContainer) -> Iterator[Conflict]:
    model, capped = cfg.model, cfg.get(CAPACITY) is not None
    key, experts = "model.moe_router_group_topk", "model.num_moe_experts"
    yield from requires(cfg, NO_EXPERTS, key, model.num_moe_experts, "group-limited routing requires experts", experts)
    backend, flex = model.moe_flex_dispatcher_backend, model.moe_token_dispatcher_type == "flex"
    yield from requires(cfg, FLEX_DISPATCHER, FLEX_BACKEND, flex, "requires the flex dispatcher", DISPATCHER)
    if flex and backend is None:
        why = "the flex dispatcher requires a backend"
        yield Conflict(FLEX_DISPATCHER, why, {FLEX_BACKEND: "hybridep", DISPATCHER: "alltoall"})
    why = "padding to capacity requires moe_expert_capacity_factor"
    yield from requires(cfg, EXPERT_PADDING, _PADDED, capped and cfg.get(CAPACITY) >= 0, why, CAPACITY)
    if flex and model.num_moe_experts and backend not in (None, "hybridep"):
        if model.expert_model_parallel_size * expert_tensor_parallel_size(cfg) == 1:
            why = f"{backend} requires experts on more than one rank"
            yield Conflict(DISPATCHER_NEEDS_RANKS, why, {FLEX_BACKEND: "hybridep"}, (EP,))
        if cfg.get(_PADDED) or (backend == "ncclep" and capped):
            why = f"{backend} does not support a fixed capacity for each expert"
            yield Conflict(DISPATCHER_CAPACITY, why, {FLEX_BACKEND: "hybridep"}, (CAPACITY,))
    if flex and backend and not cfg.mixed_precision.bf16 and "E" in layer_symbols(cfg):
        yield Conflict(DISPATCHER_PRECISION, f"{backend} requires BF16 tokens", {DISPATCHER: "alltoall"}, (BF16,))
    latent = model.moe_latent_size and "E" in layer_symbols(cfg)
    gathered = model.moe_shared_expert_intermediate_size and model.moe_token_dispatcher_type == "allgather"
    for broken, requirement, cause in (
        (latent, "does not support latent experts", "model.moe_latent_size"),
        (gathered, "requires the alltoall or flex dispatcher", DISPATCHER),
    ):
        why = f"shared-expert overlap {requirement}"
        yield from requires(cfg, SHARED_EXPERT_OVERLAP, _SHARED_OVERLAP, not broken, why, cause)


def _payloads(cfg: ConfigContainer) -> Iterator[Conflict]:
    width = "model.moe_latent_size" if cfg.model.moe_latent_size else "model.hidden_size"
    for key in ("model.moe_dispatch_fwd_dtype", _GRADIENT_PAYLOAD):
        if cfg.get(key) == "bf16":
            continue
        if not (cfg.get(FLEX_BACKEND) == "ncclep" and cfg.get(FUSER) and cfg.get(_GROUPED_GEMM)):
            why = "sending quantized tokens requires NCCL EP and the op fuser's grouped experts"
            yield Conflict(QUANTIZED_DISPATCH, why, {key: "bf16"}, (FLEX_BACKEND, FUSER))
        if cfg.get(key) == "mxfp8" and cfg.model.num_moe_experts and cfg.get(width) % 512:
            why = "sending MXFP8 tokens requires a width that is a multiple of 512"
            yield Conflict(QUANTIZED_DISPATCH, why, {key: "bf16"}, (width,))
        if cfg.get(key) == "nvfp4":
            yield Conflict(
                QUANTIZED_DISPATCH, "Transformer Engine 2.20 sends only BF16 and MXFP8 tokens", {key: "bf16"}
            )


def _kernels(cfg: ConfigContainer) -> Iterator[Conflict]:
    model, mode = cfg.model, "model.deterministic_mode"
    why = "grouped tensors require grouped GEMMs"
    yield from requires(cfg, GROUPED_TENSOR, _GROUPED_TENSOR, model.moe_grouped_gemm, why, _GROUPED_GEMM)
    if "E" in layer_symbols(cfg) and cfg.target.backend != "portable":
        if model.add_bias_linear and not model.moe_grouped_gemm and model.hybrid_layer_pattern is None:
            why = "experts with biases require grouped GEMMs"
            yield Conflict(GROUPED_BIAS, why, {_GROUPED_GEMM: True}, ("model.add_bias_linear",))
        blockwise = cfg.get(FP8) and cfg.get(recipe := f"{FP8}_recipe") == "blockwise"
        if blockwise and not cfg.get(FUSER) and cfg.target.gpu and GPUS[cfg.target.gpu].architecture != "Hopper":
            why = "grouped tensors support FP8 block scaling only on Hopper"
            yield from requires(cfg, GROUPED_TENSOR, _GROUPED_TENSOR, False, why, recipe)
    if model.num_moe_experts and model.moe_grouped_gemm:
        why = "the op fuser's experts do not support expert tensor parallelism"
        yield from requires(cfg, FUSED_EXPERTS, FUSER, expert_tensor_parallel_size(cfg) == 1, why, ETP)
        gated = model.gated_linear_unit and model.activation_func in ("silu", "quick_gelu")
        squared = model.activation_func == "squared_relu" and model.use_fused_weighted_squared_relu
        met = gated or (squared and not model.gated_linear_unit)
        why = "the op fuser's experts do not support this activation"
        yield from requires(cfg, FUSED_EXPERTS, FUSER, met, why, "model.activation_func")
        first, second = (quant_exception(cfg, f"decoder.layers.0.mlp.experts.linear_fc{n}") for n in (1, 2))
        why = "the op fuser requires one precision for both matmuls of an expert"
        if cfg.get(FUSER) and "E" in decoder_symbols(cfg) and first != second:
            yield Conflict(FUSED_EXPERTS, why, {FUSER: False, "model.quant_recipe": None})
        if cfg.get(FUSER) and cfg.get(mode) and cfg.get(_GRADIENT_PAYLOAD) != "bf16":
            why = "in deterministic mode, the op fuser's experts cannot take a quantized gradient"
            yield Conflict(FUSED_EXPERTS, why, {_GRADIENT_PAYLOAD: "bf16"}, (FUSER, mode))
        if cfg.get(FUSER) and gated and model.recompute_granularity == "selective":
            why = "the op fuser's gated experts cannot recompute moe_act"
            yield from without(cfg, FUSED_EXPERTS, RECOMPUTED, {"moe_act"}, why, FUSER)
    if model.gated_linear_unit:
        why = "interleaved GLU weights require BF16"
        yield from requires(cfg, INTERLEAVED_GLU, _INTERLEAVE, cfg.mixed_precision.bf16, why, BF16)
        shards, why = "model.expert_tensor_parallel_num_weight_shards", "interleaved GLU weights cannot be sharded"
        yield from requires(cfg, INTERLEAVED_GLU, _INTERLEAVE, expert_weight_shards(cfg) == 1, why, shards)


def _token_budget(cfg: ConfigContainer) -> Iterator[Conflict]:
    model = cfg.model
    backend, fused = model.moe_flex_dispatcher_backend, model.use_transformer_engine_op_fuser
    why = "a fixed token budget requires the hybridep or ncclep dispatcher"
    yield from requires(cfg, TOKEN_BUDGET, RANK_CAPACITY, backend in ("hybridep", "ncclep"), why, FLEX_BACKEND)
    met = (fused and model.moe_grouped_gemm) or (backend == "hybridep" and (fused or model.moe_use_grouped_tensor))
    yield from requires(cfg, TOKEN_BUDGET, RANK_CAPACITY, met, "a fixed token budget requires the op fuser", FUSER)
    why = "moe_paged_stash requires moe_expert_rank_capacity_factor"
    yield from requires(cfg, PAGED_STASH, STASH, model.moe_expert_rank_capacity_factor, why, RANK_CAPACITY)
    plain = model.bias_activation_fusion and model.gated_linear_unit and not model.moe_mlp_glu_interleave_size
    plain = plain and model.activation_func in ("silu", "quick_gelu")
    yield from requires(cfg, PAGED_STASH, STASH, fused or plain, "moe_paged_stash requires the op fuser", FUSER)
    if backend == "hybridep" and cfg.get(_PADDED) and (factor := cfg.get(CAPACITY)) and model.num_moe_experts:
        capacity = math.ceil(_routed_tokens(cfg) / model.num_moe_experts * factor)
        rows = capacity * model.expert_model_parallel_size * expert_tensor_parallel_size(cfg)
        why = f"the op fuser requires each expert's padded tokens, here {rows}, to be a multiple of {EXPERT_ROWS}"
        yield from requires(cfg, TOKEN_BUDGET_PADDING, FUSER, rows % EXPERT_ROWS == 0, why, CAPACITY, _PADDED)
    if met and (least := _budget_to_hold_padding(cfg)):
        why = f"each expert's tokens are padded to a multiple of {EXPERT_ROWS}, so every step would exceed the budget"
        yield Conflict(TOKEN_BUDGET_PADDING, why, {RANK_CAPACITY: least}, ("model.seq_length", EP))


def _routed_tokens(cfg: ConfigContainer) -> int:
    """A rank's tokens in one microbatch, once for each expert that they go to."""
    model = cfg.model
    ranks = model.context_parallel_size * model.tensor_model_parallel_size
    return cfg.train.micro_batch_size * model.seq_length // ranks * model.moe_router_topk


def _budget_to_hold_padding(cfg: ConfigContainer) -> float | None:
    """A capacity factor with room for evenly routed tokens and their padding, if the config's has not."""
    model, factor = cfg.model, cfg.model.moe_expert_rank_capacity_factor
    routed = _routed_tokens(cfg)
    experts = (model.num_moe_experts or 0) // model.expert_model_parallel_size
    if not (factor and routed and experts):
        return None
    blocks = experts * math.ceil(routed / experts / EXPERT_ROWS)
    if blocks <= math.ceil(int(routed * factor) / EXPERT_ROWS):
        return None
    return math.ceil(4 * blocks * EXPERT_ROWS / routed) / 4
