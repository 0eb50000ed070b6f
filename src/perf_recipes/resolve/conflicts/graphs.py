"""CUDA graphs: what a capture cannot hold."""

from collections.abc import Iterator

from perf_recipes.config import ConfigContainer
from perf_recipes.config.layers import decoder_symbols, mtp_symbols
from perf_recipes.resolve.conflicts.conflict import (
    COMBINED,
    FINE_OFFLOAD,
    GATHER_OVERLAP,
    GRANULARITY,
    GRAPHS,
    OFFLOADED,
    RANK_CAPACITY,
    RECOMPUTED,
    STASH,
    STEP_OVERLAP,
    Conflict,
    needs,
    without,
)

_MODULES = "model.cuda_graph_modules"


def conflicts(cfg: ConfigContainer) -> Iterator[Conflict]:
    """A graph replays fixed kernels on fixed shapes, and never waits for the host."""
    model = cfg.model
    if "full_iteration" in model.cuda_graph_modules:
        why = f"the full_iteration scope stands alone, with {GRAPHS}=full_iteration"
        yield from without(cfg, "graph-scope", _MODULES, {"full_iteration"}, why, GRAPHS)
    elif model.cuda_graph_modules and model.cuda_graph_impl in ("none", "full_iteration"):
        yield Conflict(
            "graph-scope", "only per-layer graphs capture modules", {_MODULES: [], GRAPHS: "transformer_engine"}
        )
    if model.cuda_graph_impl == "none":
        return
    if not model.use_te_rng_tracker:
        yield Conflict(
            "graph-rng", "graphs need Transformer Engine's RNG tracker", {"model.use_te_rng_tracker": True}, (GRAPHS,)
        )
    yield from _whole_step(cfg) if model.cuda_graph_impl == "full_iteration" else _each_layer(cfg)
    whole = not model.cuda_graph_modules
    for module, scope, dropout in (
        ("core_attn", "attn", "attention"),
        ("mlp", "mlp", "hidden"),
        ("moe", "moe", "hidden"),
    ):
        if cfg.get(key := f"model.{dropout}_dropout") and (whole or scope in model.cuda_graph_modules):
            yield from without(
                cfg, "graph-dropout", RECOMPUTED, {module}, "a graph cannot replay dropout for recompute", key, GRAPHS
            )


def _drops_and_pads(cfg: ConfigContainer) -> bool:
    return cfg.get("model.moe_expert_capacity_factor") is not None and cfg.get("model.moe_pad_expert_input_to_capacity")


def _whole_step(cfg: ConfigContainer) -> Iterator[Conflict]:
    model = cfg.model
    for key in ("rerun_state_machine.check_for_nan_in_loss", "ddp.check_for_nan_in_grad", "ddp.check_for_large_grads"):
        yield from needs(cfg, "graph-host-read", key, False, "a captured step cannot read a value on the host", GRAPHS)
    yield from needs(
        cfg,
        "graph-step-overlap",
        STEP_OVERLAP,
        False,
        "a captured step cannot wait for a gather from outside it",
        GRAPHS,
    )
    if model.cuda_graph_warmup_steps == 0 and cfg.get(GATHER_OVERLAP):
        why = "the first step gathers no weights, so a graph of it would never gather them"
        yield Conflict("graph-warmup", why, {"model.cuda_graph_warmup_steps": 1}, (GRAPHS, GATHER_OVERLAP))
    fixed_shapes = model.moe_expert_rank_capacity_factor is not None or _drops_and_pads(cfg)
    if not fixed_shapes and "E" in decoder_symbols(cfg) + mtp_symbols(cfg):
        yield Conflict(
            "graph-dropless", "dropless experts read their token counts on the host", {GRAPHS: "none"}, (RANK_CAPACITY,)
        )
    limit = "model.fine_grained_offloading_max_inflight_offloads"
    if model.fine_grained_activation_offloading and cfg.get(limit) is None:
        yield Conflict("graph-offload", "a captured step must bound its offloads", {limit: 1}, (GRAPHS, FINE_OFFLOAD))


def _each_layer(cfg: ConfigContainer) -> Iterator[Conflict]:
    model, scopes = cfg.model, set(cfg.model.cuda_graph_modules)
    by_engine, rule = model.cuda_graph_impl == "transformer_engine", "graph-modules"
    if model.recompute_granularity == "full":
        yield Conflict(
            "graph-recompute", "per-layer graphs cannot hold full recompute", {GRAPHS: "none", GRANULARITY: None}
        )
    if (model.num_moe_experts or 0) <= 1:
        yield from without(
            cfg,
            rule,
            _MODULES,
            {"moe", "moe_router", "moe_preprocess"},
            "the model has no experts",
            "model.num_moe_experts",
        )
    else:
        mask = model.moe_layer_freq
        if mask == 1 or (isinstance(mask, list) and 0 not in mask):
            yield from without(cfg, rule, _MODULES, {"mlp"}, "the model has no dense layer", "model.moe_layer_freq")
        if not _drops_and_pads(cfg):
            if not scopes and model.moe_expert_rank_capacity_factor is None and "E" in decoder_symbols(cfg):
                why = "a graph of the whole layer cannot hold dropless experts, which read their counts on the host"
                yield Conflict(
                    "graph-dropless", why, {_MODULES: ["attn", "moe_router", "moe_preprocess"], GRAPHS: "none"}
                )
            yield from without(
                cfg, rule, _MODULES, {"moe"}, "dropless experts have no fixed shape", "model.moe_expert_capacity_factor"
            )
            if (
                model.moe_token_dispatcher_type == "alltoall"
                and cfg.get("model.moe_expert_capacity_factor") is not None
            ):
                yield from without(
                    cfg,
                    rule,
                    _MODULES,
                    {"moe_preprocess"},
                    "dropping tokens reads the host",
                    "model.moe_expert_capacity_factor",
                )
    if "moe" in scopes:
        yield from without(cfg, rule, _MODULES, {"moe_router", "moe_preprocess"}, "moe includes the router")
    if by_engine and model.moe_paged_stash and not scopes:
        why = "capturing the experts would take the paged stash through a schedule that it has not recorded"
        yield Conflict(
            "paged-stash", why, {_MODULES: ["attn", "moe_router", "moe_preprocess"], STASH: False}, (GRAPHS,)
        )
    if by_engine:  # Local graphs complete the pair themselves.
        if "moe_router" not in scopes:
            yield from without(
                cfg, rule, _MODULES, {"moe_preprocess"}, "moe_preprocess is captured only with moe_router"
            )
        if "moe" in (model.recompute_modules or []):
            yield from without(
                cfg,
                "graph-recompute",
                _MODULES,
                {"moe_router", "moe_preprocess"},
                "the MoE layer is recomputed",
                RECOMPUTED,
            )
        if cfg.get(COMBINED):
            yield from without(
                cfg, rule, _MODULES, {"moe", "mlp"}, "combined 1F1B schedules the MLP in parts", COMBINED
            )
    if model.fine_grained_activation_offloading:
        yield from without(
            cfg, "graph-offload", _MODULES, {"moe"}, "a graph of the whole MoE layer cannot offload", FINE_OFFLOAD
        )
        if not by_engine and (
            not scopes or set(model.offload_modules or []) - {"expert_fc1", "moe_act", "fused_group_mlp"}
        ):
            why = "local graphs offload only experts that they leave out"
            yield Conflict("graph-offload", why, {GRAPHS: "transformer_engine", FINE_OFFLOAD: False}, (OFFLOADED,))
