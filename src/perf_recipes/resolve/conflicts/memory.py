"""Recompute and offloading."""

from collections.abc import Iterator

from perf_recipes.config import ConfigContainer
from perf_recipes.config.arithmetic import PP
from perf_recipes.config.layers import layer_symbols
from perf_recipes.findings import Rule
from perf_recipes.resolve.conflicts.conflict import (
    COMBINED,
    FINE_OFFLOAD,
    FLEX_BACKEND,
    FUSER,
    GRANULARITY,
    GRAPHS,
    OFFLOADED,
    RECOMPUTED,
    STASH,
    Conflict,
    requires,
    without,
)

RECOMPUTE_UNUSED = Rule("recompute-unused", "policy")
FULL_RECOMPUTE = Rule("full-recompute", "impossible")
MTP_RECOMPUTE = Rule("mtp-recompute", "impossible")
RECOMPUTE_MODULE = Rule("recompute-module", "impossible")
RECOMPUTE_HAZARD = Rule("recompute-hazard", "policy")
OFFLOAD_UNUSED = Rule("offload-unused", "policy")
LAYER_OFFLOAD = Rule("layer-offload", "impossible")
OFFLOADED_LAYERS = Rule("offloaded-layers", "impossible")
MODULE_OFFLOAD = Rule("module-offload", "impossible")

_OFFLOAD = "model.cpu_offloading"
_LAYERS, _METHOD = "model.recompute_num_layers", "model.recompute_method"
_IN_EXPERTS = {"expert_fc1", "moe_act", "fused_group_mlp"}


def conflicts(cfg: ConfigContainer) -> Iterator[Conflict]:
    """An activation is kept, recomputed, offloaded or stashed: only one of them."""
    for group in (_recompute, _layer_offload, _module_offload):
        yield from group(cfg)


def _recompute(cfg: ConfigContainer) -> Iterator[Conflict]:
    model = cfg.model
    full, selective = model.recompute_granularity == "full", model.recompute_granularity == "selective"
    for key, usual in ((_LAYERS, 1), (_METHOD, "uniform")):
        yield from requires(cfg, RECOMPUTE_UNUSED, key, full, "requires full recompute", GRANULARITY)
        if full and cfg.get(key) is None:
            why = "full recompute requires a method and a number of layers"
            yield Conflict(FULL_RECOMPUTE, why, {key: usual}, (GRANULARITY,))
    if full and model.mtp_num_layers and model.recompute_method == "uniform" and (model.recompute_num_layers or 1) > 1:
        why = "with MTP layers, uniform recompute requires recompute_num_layers=1"
        yield Conflict(MTP_RECOMPUTE, why, {_LAYERS: 1, _METHOD: "block"}, ("model.mtp_num_layers",))
    yield from requires(cfg, RECOMPUTE_UNUSED, RECOMPUTED, selective, "requires selective recompute", GRANULARITY)
    for module, needed in (("mla_up_proj", "model.multi_latent_attention"), ("moe_act", "model.moe_grouped_gemm")):
        if not cfg.get(needed):
            why = f"recomputing {module} requires {needed}"
            yield from without(cfg, RECOMPUTE_MODULE, RECOMPUTED, {module}, why, needed)
    if model.add_bias_linear and "-" in layer_symbols(cfg) and cfg.target.backend != "portable":
        why = "recomputing a dense MLP with biases fails or hangs in the backward pass"
        yield from without(cfg, RECOMPUTE_HAZARD, RECOMPUTED, {"mlp"}, why, "model.add_bias_linear")
    if model.moe_shared_expert_overlap and model.moe_shared_expert_intermediate_size:
        why = "overlapped shared experts cannot be recomputed"
        yield from without(
            cfg, RECOMPUTE_MODULE, RECOMPUTED, {"shared_experts"}, why, "model.moe_shared_expert_overlap"
        )


def _layer_offload(cfg: ConfigContainer) -> Iterator[Conflict]:
    model, layers = cfg.model, f"{_OFFLOAD}_num_layers"
    if not model.cpu_offloading:
        if model.cpu_offloading_num_layers:
            yield Conflict(OFFLOAD_UNUSED, "requires model.cpu_offloading", {layers: 0}, (_OFFLOAD,))
        return
    pattern, why = "model.hybrid_layer_pattern", "hybrid models do not support layer offloading"
    yield from requires(cfg, OFFLOAD_UNUSED, _OFFLOAD, cfg.get(pattern) is None, why, pattern)
    why = "layer offloading does not support pipeline parallelism"
    yield from requires(cfg, LAYER_OFFLOAD, _OFFLOAD, model.pipeline_model_parallel_size == 1, why, PP)
    for key, off, name in (
        (GRANULARITY, None, "recompute"),
        (FINE_OFFLOAD, False, "fine-grained offloading"),
        (STASH, False, "moe_paged_stash"),
    ):
        if cfg.get(key):
            why = f"layer offloading cannot be combined with {name}"
            yield Conflict(LAYER_OFFLOAD, why, {_OFFLOAD: False, key: off})
    if model.cuda_graph_impl in ("local", "transformer_engine"):
        yield Conflict(
            LAYER_OFFLOAD, "layer offloading does not support per-layer CUDA graphs", {_OFFLOAD: False, GRAPHS: "none"}
        )
    if model.cpu_offloading_num_layers >= model.num_layers:
        why = "the last layer cannot be offloaded, since the backward pass starts with it"
        yield Conflict(OFFLOADED_LAYERS, why, {layers: model.num_layers - 1}, ("model.num_layers",))


def _module_offload(cfg: ConfigContainer) -> Iterator[Conflict]:
    model, modules, rule = cfg.model, set(cfg.model.offload_modules or []), MODULE_OFFLOAD
    if not model.fine_grained_activation_offloading:
        if modules:
            yield Conflict(OFFLOAD_UNUSED, "requires fine-grained offloading", {OFFLOADED: []}, (FINE_OFFLOAD,))
        return
    yield from requires(
        cfg, rule, FINE_OFFLOAD, modules, "fine-grained offloading requires a module to offload", OFFLOADED
    )
    met = not (model.recompute_granularity == "full" and cfg.get(PP) > 1)
    why = "in a pipeline, fine-grained offloading does not support full recompute"
    yield from requires(cfg, RECOMPUTE_HAZARD, FINE_OFFLOAD, met, why, GRANULARITY, PP)
    if "mla_up_proj" in (model.recompute_modules or []):
        why = "recomputing mla_up_proj needs the activations that qkv_linear would offload"
        yield from without(cfg, RECOMPUTE_HAZARD, OFFLOADED, {"qkv_linear"}, why, RECOMPUTED)
    if "core_attn" not in modules:
        yield from without(cfg, rule, OFFLOADED, {"attn_proj"}, "offloading attn_proj requires offloading core_attn")
    if "moe" in (model.recompute_modules or []):
        why = "a recomputed MoE layer keeps no activations to offload"
        yield from without(cfg, rule, OFFLOADED, _IN_EXPERTS, why, RECOMPUTED)
    if model.moe_paged_stash:
        why = "moe_paged_stash already holds the experts' activations"
        yield from without(cfg, rule, OFFLOADED, _IN_EXPERTS, why, STASH)
    if not model.use_transformer_engine_op_fuser:
        yield from without(cfg, rule, OFFLOADED, {"fused_group_mlp"}, "fused_group_mlp requires the op fuser", FUSER)
    elif "fused_group_mlp" in modules:
        why = "fused_group_mlp already includes expert_fc1 and moe_act"
        yield from without(cfg, rule, OFFLOADED, {"expert_fc1", "moe_act"}, why)
    if cfg.get(COMBINED) and model.moe_flex_dispatcher_backend == "ncclep":
        why = "under combined 1F1B, NCCL EP reuses the buffer that expert_fc1 would offload"
        yield from without(cfg, rule, OFFLOADED, {"expert_fc1"}, why, FLEX_BACKEND, COMBINED)
