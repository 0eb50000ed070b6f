"""Recompute and offloading."""

from collections.abc import Iterator

from perf_recipes.config import ConfigContainer
from perf_recipes.config.arithmetic import PP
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
    needs,
    without,
)

_LAYER_OFFLOAD = "model.cpu_offloading"
_IN_EXPERTS = {"expert_fc1", "moe_act", "fused_group_mlp"}


def conflicts(cfg: ConfigContainer) -> Iterator[Conflict]:
    """An activation is kept, recomputed, offloaded or stashed: only one of them."""
    for group in (_recompute, _layer_offload, _module_offload):
        yield from group(cfg)


def _recompute(cfg: ConfigContainer) -> Iterator[Conflict]:
    model = cfg.model
    full, selective = model.recompute_granularity == "full", model.recompute_granularity == "selective"
    for key, usual in (("model.recompute_num_layers", 1), ("model.recompute_method", "uniform")):
        yield from needs(cfg, "recompute-unused", key, full, "it is for full recompute", GRANULARITY)
        if full and cfg.get(key) is None:
            yield Conflict("full-recompute", "full recompute needs it", {key: usual}, (GRANULARITY,))
    yield from needs(cfg, "recompute-unused", RECOMPUTED, selective, "it is for selective recompute", GRANULARITY)
    for module, needed in (("mla_up_proj", "model.multi_latent_attention"), ("moe_act", "model.moe_grouped_gemm")):
        if not cfg.get(needed):
            yield from without(
                cfg, "recompute-module", RECOMPUTED, {module}, f"recomputing {module} needs {needed}", needed
            )
    if model.moe_shared_expert_overlap and model.moe_shared_expert_intermediate_size:
        why = "overlapped shared experts cannot be recomputed"
        yield from without(
            cfg, "recompute-module", RECOMPUTED, {"shared_experts"}, why, "model.moe_shared_expert_overlap"
        )


def _layer_offload(cfg: ConfigContainer) -> Iterator[Conflict]:
    model, layers = cfg.model, f"{_LAYER_OFFLOAD}_num_layers"
    if not model.cpu_offloading:
        if model.cpu_offloading_num_layers:
            yield Conflict("offload-unused", "offloading is off", {layers: 0}, (_LAYER_OFFLOAD,))
        return
    yield from needs(
        cfg,
        "layer-offload",
        _LAYER_OFFLOAD,
        model.pipeline_model_parallel_size == 1,
        "it does not work in a pipeline",
        PP,
    )
    for key, off in ((GRANULARITY, None), (FINE_OFFLOAD, False), (STASH, False)):
        if cfg.get(key):
            yield Conflict(
                "layer-offload", "offloading whole layers leaves nothing for it", {_LAYER_OFFLOAD: False, key: off}
            )
    if model.cuda_graph_impl in ("local", "transformer_engine"):
        yield Conflict("layer-offload", "per-layer graphs cannot offload", {_LAYER_OFFLOAD: False, GRAPHS: "none"})
    if model.cpu_offloading_num_layers >= model.num_layers:
        yield Conflict(
            "offloaded-layers",
            "the last layer is needed at once",
            {layers: model.num_layers - 1},
            ("model.num_layers",),
        )


def _module_offload(cfg: ConfigContainer) -> Iterator[Conflict]:
    model, modules = cfg.model, set(cfg.model.offload_modules or [])
    if not model.fine_grained_activation_offloading:
        if modules:
            yield Conflict("offload-unused", "offloading is off", {OFFLOADED: []}, (FINE_OFFLOAD,))
        return
    rule = "module-offload"
    yield from needs(cfg, rule, FINE_OFFLOAD, modules, "there is no module to offload", OFFLOADED)
    if "core_attn" not in modules:
        yield from without(
            cfg, rule, OFFLOADED, {"attn_proj"}, "attn_proj is offloaded only with core_attn, whose output it reads"
        )
    if "moe" in (model.recompute_modules or []):
        yield from without(
            cfg, rule, OFFLOADED, _IN_EXPERTS, "a recomputed MoE layer keeps nothing to offload", RECOMPUTED
        )
    if model.moe_paged_stash:
        yield from without(cfg, rule, OFFLOADED, _IN_EXPERTS, "the paged stash holds the experts' activations", STASH)
    if not model.use_transformer_engine_op_fuser:
        yield from without(cfg, rule, OFFLOADED, {"fused_group_mlp"}, "the experts are not fused", FUSER)
    elif "fused_group_mlp" in modules:
        yield from without(cfg, rule, OFFLOADED, {"expert_fc1", "moe_act"}, "fused_group_mlp covers the whole expert")
    if cfg.get(COMBINED) and model.moe_flex_dispatcher_backend == "ncclep":
        yield from without(
            cfg,
            rule,
            OFFLOADED,
            {"expert_fc1"},
            "NCCL EP reuses that buffer under combined 1F1B",
            FLEX_BACKEND,
            COMBINED,
        )
