"""The choices beside the sizes: the token dispatcher, the scope of CUDA graphs, and the overlaps.

A choice is closed once the user has typed any of its keys. Each list starts with no change.
"""

from collections.abc import Iterable

from perf_recipes.config import ConfigContainer
from perf_recipes.config.arithmetic import EP, TP, is_interleaved
from perf_recipes.config.layers import MEGAKERNEL, layer_symbols
from perf_recipes.plan.space import Changes
from perf_recipes.resolve import Resolution
from perf_recipes.resolve.conflicts.conflict import COMBINED, GATHER_OVERLAP, GRAPHED, GRAPHS, REDUCE_OVERLAP

BACKEND, _KIND = "model.moe_flex_dispatcher_backend", "model.moe_token_dispatcher_type"
_TP_OVERLAP, _PP_OVERLAP = "comm_overlap.tp_comm_overlap", "model.overlap_p2p_comm"
_SHARED_OVERLAP = "model.moe_shared_expert_overlap"
_LIBRARIES = ("hybridep", "ncclep", "deepep")
_OVERLAPS = {
    "TP overlap": _TP_OVERLAP,
    "EP overlap": COMBINED,
    "PP overlap": _PP_OVERLAP,
    "shared-expert overlap": _SHARED_OVERLAP,
    "gradient overlap": REDUCE_OVERLAP,
    "gather overlap": GATHER_OVERLAP,
}


def dispatchers(resolution: Resolution) -> list[Changes]:
    """NCCL's all-to-all, and each library."""
    cfg = resolution.config
    is_open = _has_experts(cfg) and cfg.target.backend != "portable" and not cfg.get(MEGAKERNEL)
    choices: list[Changes] = [{BACKEND: name} for name in (*_LIBRARIES, None)]
    return _open(resolution, choices if is_open and cfg.get(_KIND) != "allgather" else [], _KIND)


def graphs(resolution: Resolution) -> list[Changes]:
    """The whole step, each layer as far as it has fixed shapes, the router alone, and nothing."""
    cfg = resolution.config
    symbols = layer_symbols(cfg)
    router = ["moe_router", "moe_preprocess"] * _has_experts(cfg)
    mixers = ["attn", *["mamba"] * ("M" in symbols)] if router or "M" in symbols else []
    choices: list[Changes] = [{GRAPHS: "full_iteration", GRAPHED: []}]
    choices += [
        {GRAPHS: "transformer_engine", GRAPHED: scope} for scope in ([*mixers, *router], *[router] * bool(router))
    ]
    choices += [{GRAPHS: "none", GRAPHED: []}]
    return _open(resolution, choices if cfg.target.backend != "portable" else [])


def expert_overlaps(resolution: Resolution) -> list[Changes]:
    """Combined 1F1B, which unlike the other overlaps changes what sizes are best."""
    cfg = resolution.config
    return _open(resolution, [{COMBINED: not cfg.get(COMBINED)}] if _has_experts(cfg) else [])


def overlaps(resolution: Resolution, cfg: ConfigContainer) -> list[Changes]:
    """Each other overlap that means something under the layout of `cfg`, thrown the other way."""
    shares = _has_experts(cfg) and cfg.get(EP) > 1 and cfg.model.moe_shared_expert_intermediate_size
    switches = {
        (_TP_OVERLAP,): cfg.get(TP) > 1,
        (_PP_OVERLAP,): is_interleaved(cfg),
        (_SHARED_OVERLAP,): shares,
        (GATHER_OVERLAP,): cfg.get(REDUCE_OVERLAP),
        (REDUCE_OVERLAP, GATHER_OVERLAP): True,
    }
    thrown: list[Changes] = [
        dict.fromkeys(keys, not cfg.get(keys[0]))
        for keys, applies in switches.items()
        if applies and not any(map(resolution.is_typed, keys))
    ]
    return [{}, *thrown]


def switches_of(cfg: ConfigContainer) -> dict[str, str]:
    """Where each of these choices stands, in words."""
    scope = "+".join(sorted(cfg.get(GRAPHED))) or (
        "each layer" if cfg.get(GRAPHS) != "full_iteration" else "whole step"
    )
    found = {"dispatcher": cfg.get(BACKEND) or cfg.get(_KIND)} if _has_experts(cfg) else {}
    found["graphs"] = "off" if cfg.get(GRAPHS) == "none" else scope
    return found | {name: "on" if cfg.get(key) else "off" for name, key in _OVERLAPS.items()}


def _open(resolution: Resolution, choices: Iterable[Changes], *related: str) -> list[Changes]:
    cfg = resolution.config
    return [{}] + [
        changes
        for changes in choices
        if not any(map(resolution.is_typed, (*changes, *related)))
        and any(not _is_same(cfg.get(key), value) for key, value in changes.items())
    ]


def _is_same(first: object, second: object) -> bool:
    return sorted(first) == sorted(second) if isinstance(first, list) and isinstance(second, list) else first == second


def _has_experts(cfg: ConfigContainer) -> bool:
    return "E" in layer_symbols(cfg)
