"""CUDA graphs: what a capture cannot hold."""

from collections.abc import Iterator

from perf_recipes.config import GPUS, ConfigContainer
from perf_recipes.config.arithmetic import PP, weight_shards
from perf_recipes.config.layers import MEGAKERNEL, decoder_symbols, layer_symbols, mtp_symbols
from perf_recipes.findings import Rule
from perf_recipes.resolve.conflicts.conflict import (
    CAPACITY,
    COMBINED,
    DELAYED_WGRAD,
    FINE_OFFLOAD,
    FP4,
    FP8,
    FUSER,
    GATHER_OVERLAP,
    GRANULARITY,
    GRAPHED,
    GRAPHS,
    OFFLOADED,
    RANK_CAPACITY,
    RECOMPUTED,
    REDUCE_OVERLAP,
    STASH,
    STEP_OVERLAP,
    Conflict,
    requires,
    without,
)
from perf_recipes.resolve.conflicts.experts import PAGED_STASH
from perf_recipes.resolve.conflicts.parallel import SHARDED_WEIGHTS
from perf_recipes.resolve.shape import WEIGHT_SHARDS

GRAPH_SCOPE = Rule("graph-scope", "policy")
GRAPH_RNG = Rule("graph-rng", "policy")
GRAPH_DROPOUT = Rule("graph-dropout", "impossible")
GRAPH_HOST_READ = Rule("graph-host-read", "policy")
GRAPH_STEP_OVERLAP = Rule("graph-step-overlap", "policy")
GRAPH_WARMUP = Rule("graph-warmup", "policy")
GRAPH_DROPLESS = Rule("graph-dropless", "policy")
GRAPH_DELAYED_WGRAD = Rule("graph-delayed-wgrad", "policy")
GRAPH_LOCAL = Rule("graph-local", "policy")
GRAPH_OFFLOAD = Rule("graph-offload", "impossible")
GRAPH_RECOMPUTE = Rule("graph-recompute", "impossible")
GRAPH_MODULES = Rule("graph-modules", "impossible")

_WARMUP = "model.cuda_graph_warmup_steps"
_ROUTER = {"moe_router", "moe_preprocess"}
_ALL_BUT_EXPERTS = ["attn", "moe_router", "moe_preprocess"]


def conflicts(cfg: ConfigContainer) -> Iterator[Conflict]:
    """A graph replays fixed kernels on fixed shapes, and never waits for the host."""
    model = cfg.model
    if "full_iteration" in model.cuda_graph_modules:
        why = f"full_iteration is chosen by {GRAPHS}, and takes no modules"
        yield from without(cfg, GRAPH_SCOPE, GRAPHED, {"full_iteration"}, why, GRAPHS)
    elif model.cuda_graph_modules and model.cuda_graph_impl in ("none", "full_iteration"):
        why = "capturing single modules requires per-layer CUDA graphs"
        yield Conflict(GRAPH_SCOPE, why, {GRAPHED: [], GRAPHS: "transformer_engine"})
    if model.cuda_graph_impl == "none":
        return
    if not model.use_te_rng_tracker:
        why = "CUDA graphs require Transformer Engine's RNG tracker"
        yield Conflict(GRAPH_RNG, why, {"model.use_te_rng_tracker": True}, (GRAPHS,))
    if model.cuda_graph_impl == "full_iteration":
        yield from _whole_step(cfg)
    else:
        yield from _expert_scopes(cfg)
        yield from _each_layer(cfg)
    if model.cuda_graph_impl == "local":
        yield from _local(cfg)
    yield from _warmup(cfg)
    if model.moe_token_dispatcher_type == "alltoall" and _has_experts(cfg) and _captures(cfg, "moe_preprocess"):
        key, why = (
            "model.moe_router_padding_for_quantization",
            "router padding reads token counts on the host in moe_preprocess",
        )
        yield from requires(cfg, GRAPH_HOST_READ, key, _drops_and_pads(cfg), why, GRAPHS, GRAPHED)
    for module, scope, dropout in (
        ("core_attn", "attn", "attention"),
        ("mlp", "mlp", "hidden"),
        ("moe", "moe", "hidden"),
    ):
        if cfg.get(key := f"model.{dropout}_dropout") and _captures(cfg, scope):
            why = f"a CUDA graph cannot recompute {module} with dropout"
            yield from without(cfg, GRAPH_DROPOUT, RECOMPUTED, {module}, why, key, GRAPHS)
            if module == "core_attn" and model.recompute_granularity == "selective" and model.recompute_modules is None:
                yield Conflict(GRAPH_DROPOUT, why, {GRANULARITY: None, GRAPHS: "none"}, (key,))  # it is the default


def _warmup(cfg: ConfigContainer) -> Iterator[Conflict]:
    model, whole = cfg.model, cfg.model.cuda_graph_impl == "full_iteration"
    routed = model.cuda_graph_impl != "local" and _has_experts(cfg)
    for rule, key, applies, least, why in (
        (GRAPH_OFFLOAD, FINE_OFFLOAD, True, 1, "fine-grained offloading requires a warm-up step before the capture"),
        (GRAPH_WARMUP, STASH, whole, 2, "moe_paged_stash requires two warm-up steps before the capture"),
        (GRAPH_WARMUP, GATHER_OVERLAP, whole, 1, "the first step gathers no weights, so a graph of it never would"),
        (GRAPH_WARMUP, FP8, whole, 1, "FP8 training requires a warm-up step before the capture"),
        (GRAPH_WARMUP, FP4, whole, 1, "FP4 training requires a warm-up step before the capture"),
        (GRAPH_WARMUP, "model.num_moe_experts", routed, 1, "MoE layers require a warm-up step before the capture"),
    ):
        if applies and cfg.get(key) and model.cuda_graph_warmup_steps < least:
            yield Conflict(rule, why, {_WARMUP: least}, (GRAPHS, key))


def _has_experts(cfg: ConfigContainer) -> bool:
    return "E" in layer_symbols(cfg)


def _captures(cfg: ConfigContainer, *modules: str) -> bool:
    """Whether any of them is in a graph. With no modules listed, all are."""
    return not cfg.model.cuda_graph_modules or any(module in modules for module in cfg.model.cuda_graph_modules)


def _local(cfg: ConfigContainer) -> Iterator[Conflict]:
    """Megatron-Core's own graphs capture a transformer's layer whole, whichever of its modules is named."""
    model, by_engine = cfg.model, dict[str, object]({GRAPHS: "transformer_engine"})
    if model.hybrid_layer_pattern is None and _has_experts(cfg):
        if _captures(cfg, "attn") and not _drops_and_pads(cfg):
            why = "a local CUDA graph of attn includes the layer's experts, which must be padded to a capacity"
            yield Conflict(GRAPH_DROPLESS, why, by_engine, (GRAPHED, CAPACITY))
        elif "mlp" in model.cuda_graph_modules and "attn" not in model.cuda_graph_modules:
            yield Conflict(
                GRAPH_MODULES, "local CUDA graphs cannot capture mlp in a model with experts", by_engine, (GRAPHED,)
            )
    if model.moe_shared_expert_intermediate_size and _has_experts(cfg) and _ROUTER & set(model.cuda_graph_modules):
        why = "a local CUDA graph of the router does not support shared-expert overlap"
        yield from requires(cfg, GRAPH_LOCAL, "model.moe_shared_expert_overlap", False, why, GRAPHS)
    repeated = (model.mtp_num_layers or 0) > 1 and model.mtp_use_repeated_layer and "E" in mtp_symbols(cfg)
    if repeated and cfg.get(REDUCE_OVERLAP) and _ROUTER & set(model.cuda_graph_modules):
        why = "a local CUDA graph of a repeated MTP layer's router cannot recompute its norm"
        yield from without(cfg, GRAPH_LOCAL, RECOMPUTED, {"layernorm"}, why, GRAPHS, "model.mtp_use_repeated_layer")
    shares_rotary = model.position_embedding_type != "none" and not model.multi_latent_attention
    if cfg.get(PP) > 1 and shares_rotary and _captures(cfg, "attn", "mlp"):
        why = "local CUDA graphs cannot share rotary embeddings among the microbatches of a pipeline"
        yield Conflict(GRAPH_LOCAL, why, by_engine, (PP,))


def _drops_and_pads(cfg: ConfigContainer) -> bool:
    return cfg.get(CAPACITY) is not None and cfg.get("model.moe_pad_expert_input_to_capacity")


def _whole_step(cfg: ConfigContainer) -> Iterator[Conflict]:
    model = cfg.model
    for key in ("rerun_state_machine.check_for_nan_in_loss", "ddp.check_for_nan_in_grad", "ddp.check_for_large_grads"):
        why = "a full-iteration CUDA graph cannot read a value on the host"
        yield from requires(cfg, GRAPH_HOST_READ, key, False, why, GRAPHS)
    why = "a full-iteration CUDA graph cannot wait for a gather that starts before it"
    yield from requires(cfg, GRAPH_STEP_OVERLAP, STEP_OVERLAP, False, why, GRAPHS)
    fixed_shapes = model.moe_expert_rank_capacity_factor is not None or _drops_and_pads(cfg) or cfg.get(MEGAKERNEL)
    if not fixed_shapes and _has_experts(cfg):
        why = "dropless experts read their token counts on the host, which a full-iteration CUDA graph cannot"
        yield Conflict(GRAPH_DROPLESS, why, {GRAPHS: "none"}, (RANK_CAPACITY,))
    recipe, on_hopper = cfg.mixed_precision.fp8_recipe, cfg.target.gpu and GPUS[cfg.target.gpu].architecture == "Hopper"
    if (
        _has_experts(cfg)
        and cfg.get(FUSER)
        and cfg.get(FP8)
        and (recipe == "delayed" or (recipe == "blockwise" and not on_hopper))
    ):
        why = f"with {recipe} scaling, the op fuser's experts read their token counts on the host"
        yield Conflict(GRAPH_DROPLESS, why, {GRAPHS: "none"}, (f"{FP8}_recipe", FUSER))
    limit = "model.fine_grained_offloading_max_inflight_offloads"
    if model.fine_grained_activation_offloading and cfg.get(limit) is None:
        why = "a full-iteration CUDA graph requires a limit on offloads in flight"
        yield Conflict(GRAPH_OFFLOAD, why, {limit: 1}, (GRAPHS, FINE_OFFLOAD))


def _expert_scopes(cfg: ConfigContainer) -> Iterator[Conflict]:
    model, scopes, rule = cfg.model, set(cfg.model.cuda_graph_modules), GRAPH_MODULES
    if model.recompute_granularity == "full":
        why = "per-layer CUDA graphs do not support full recompute"
        yield Conflict(GRAPH_RECOMPUTE, why, {GRAPHS: "none", GRANULARITY: None})
    if (model.num_moe_experts or 0) <= 1:
        yield from without(
            cfg, rule, GRAPHED, {"moe", *_ROUTER}, "the model has no MoE layer to capture", "model.num_moe_experts"
        )
        return
    if (mask := model.moe_layer_freq) == 1 or (isinstance(mask, list) and 0 not in mask):
        yield from without(cfg, rule, GRAPHED, {"mlp"}, "the model has no dense MLP to capture", "model.moe_layer_freq")
    if _drops_and_pads(cfg):
        return
    if not scopes and model.moe_expert_rank_capacity_factor is None and "E" in decoder_symbols(cfg):
        why = "dropless experts read their token counts on the host, which a CUDA graph of the whole layer cannot"
        yield Conflict(GRAPH_DROPLESS, why, {GRAPHED: _ALL_BUT_EXPERTS, GRAPHS: "none"})
    yield from without(
        cfg, rule, GRAPHED, {"moe"}, "capturing moe requires experts that are padded to a capacity", CAPACITY
    )
    if model.moe_token_dispatcher_type == "alltoall" and cfg.get(CAPACITY) is not None:
        why = "moe_preprocess reads the host when it drops tokens without padding"
        yield from without(cfg, rule, GRAPHED, {"moe_preprocess"}, why, CAPACITY)


def _each_layer(cfg: ConfigContainer) -> Iterator[Conflict]:
    model, scopes, rule = cfg.model, set(cfg.model.cuda_graph_modules), GRAPH_MODULES
    by_engine = model.cuda_graph_impl == "transformer_engine"
    if weight_shards(cfg) > 1 and cfg.get(REDUCE_OVERLAP) and (by_engine or model.hybrid_layer_pattern is None):
        why = "with sharded weights, only a hybrid's local CUDA graphs can overlap the gradient reduction"
        yield Conflict(SHARDED_WEIGHTS, why, {GRAPHS: "none"}, (WEIGHT_SHARDS, REDUCE_OVERLAP))
    if "moe" in scopes:
        yield from without(cfg, rule, GRAPHED, _ROUTER, "moe already includes moe_router and moe_preprocess")
    if by_engine and model.moe_paged_stash and not scopes:
        why = "moe_paged_stash does not support a CUDA graph of the whole layer"
        yield Conflict(PAGED_STASH, why, {GRAPHED: _ALL_BUT_EXPERTS, STASH: False}, (GRAPHS,))
    if by_engine:  # Local graphs complete the pair themselves.
        if "moe_router" not in scopes:
            yield from without(cfg, rule, GRAPHED, {"moe_preprocess"}, "capturing moe_preprocess requires moe_router")
        if "moe" in (model.recompute_modules or []):
            why = "the router of a recomputed MoE layer cannot be captured"
            yield from without(cfg, GRAPH_RECOMPUTE, GRAPHED, _ROUTER, why, RECOMPUTED)
        overlapped = model.moe_shared_expert_intermediate_size and model.moe_shared_expert_overlap and _has_experts(cfg)
        if overlapped and model.moe_token_dispatcher_type == "alltoall":
            why = (
                "with the alltoall dispatcher, shared-expert overlap starts in moe_preprocess, which cannot be captured"
            )
            yield from without(cfg, rule, GRAPHED, {"moe_preprocess"}, why, "model.moe_shared_expert_overlap")
        if cfg.get(COMBINED):
            why = "combined 1F1B splits the MLP, so mlp and moe cannot be captured"
            yield from without(cfg, rule, GRAPHED, {"moe", "mlp"}, why, COMBINED)
    shared = (
        "moe_router" in scopes and model.moe_shared_expert_intermediate_size and not model.moe_shared_expert_overlap
    )
    if ("attn" in scopes or shared) and cfg.get(REDUCE_OVERLAP):
        fusion, why = "model.gradient_accumulation_fusion", "delayed weight gradients in a CUDA graph"
        yield from requires(
            cfg, GRAPH_DELAYED_WGRAD, DELAYED_WGRAD, cfg.get(fusion), f"{why} require {fusion}", fusion, GRAPHED
        )
        for bias in ("model.add_bias_linear", "model.add_qkv_bias") if "attn" in scopes else ():
            met = not cfg.get(bias)
            yield from requires(
                cfg, GRAPH_DELAYED_WGRAD, DELAYED_WGRAD, met, f"{why} do not support attention biases", bias, GRAPHED
            )
    if model.fine_grained_activation_offloading:
        why = "a CUDA graph of the whole MoE layer cannot offload"
        yield from without(cfg, GRAPH_OFFLOAD, GRAPHED, {"moe"}, why, FINE_OFFLOAD)
        if not by_engine and (
            not scopes or set(model.offload_modules or []) - {"expert_fc1", "moe_act", "fused_group_mlp"}
        ):
            why = "local CUDA graphs can offload only experts that they do not capture"
            yield Conflict(GRAPH_OFFLOAD, why, {GRAPHS: "transformer_engine", FINE_OFFLOAD: False}, (OFFLOADED,))
