"""Hyper-connections: their fused kernels, their recompute, and the CUDA graphs that can hold them."""

from collections.abc import Iterator

from perf_recipes.config import ConfigContainer
from perf_recipes.findings import Rule
from perf_recipes.resolve.conflicts.conflict import (
    FINE_OFFLOAD,
    GRAPHED,
    GRAPHS,
    RECOMPUTED,
    Conflict,
    requires,
    without,
)

HYPER_CONNECTIONS = Rule("hyper-connections", "impossible")

_ON, _FUSED = "model.enable_mhc_connections", "model.use_fused_mhc"
_SPLIT = "model.mhc_recompute_attn_cuda_graph_split"


def conflicts(cfg: ConfigContainer) -> Iterator[Conflict]:
    """Recomputed hyper-connections must run outside any graph, which only a graph of attention alone allows."""
    model, rule = cfg.model, HYPER_CONNECTIONS
    if not model.enable_mhc_connections:
        yield from without(cfg, rule, RECOMPUTED, {"mhc"}, "recomputing mhc requires hyper-connections", _ON)
        for key in (_FUSED, _SPLIT):
            yield from requires(cfg, rule, key, False, "requires hyper-connections", _ON)
        return
    for key in ("model.mhc_norm_eps_inside_sqrt", "model.mhc_keep_mappings_in_fp32"):
        yield from requires(cfg, rule, _FUSED, not cfg.get(key), f"the fused kernels do not support {key}", key)
    recomputed = set(model.recompute_modules or ())
    if "mhc" in recomputed:
        yield from without(cfg, rule, RECOMPUTED, {"mlp"}, "mhc and mlp cannot both be recomputed")
        why = "recomputing mhc does not support fine-grained offloading"
        yield from without(cfg, rule, RECOMPUTED, {"mhc"} if cfg.get(FINE_OFFLOAD) else set(), why, FINE_OFFLOAD)
    by_engine = model.cuda_graph_impl == "transformer_engine"
    met = by_engine and model.cuda_graph_modules == ["attn"] and recomputed - {"mla_up_proj"} == {"mhc"}
    why = "requires Transformer Engine's CUDA graphs of attn alone, and recompute of mhc and at most mla_up_proj"
    yield from requires(cfg, rule, _SPLIT, met, why, GRAPHS, GRAPHED, RECOMPUTED)
    if model.cuda_graph_impl == "none":
        return
    is_whole = not model.cuda_graph_modules or "moe" in model.cuda_graph_modules
    for broken, what, cause in (
        (model.cuda_graph_impl == "local", "local CUDA graphs", _ON),
        (
            "mhc" in recomputed and not cfg.get(_SPLIT),
            f"CUDA graphs while they are recomputed, without {_SPLIT}",
            RECOMPUTED,
        ),
        (cfg.get(FINE_OFFLOAD), "CUDA graphs with offloading", FINE_OFFLOAD),
        (
            by_engine and model.mtp_use_repeated_layer,
            "CUDA graphs of a repeated MTP layer",
            "model.mtp_use_repeated_layer",
        ),
        (by_engine and model.num_moe_experts and is_whole, "a CUDA graph of a whole MoE layer", GRAPHED),
    ):
        if broken:
            yield Conflict(rule, f"hyper-connections do not support {what}", {GRAPHS: "none"}, (cause,))
