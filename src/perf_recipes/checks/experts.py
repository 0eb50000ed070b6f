"""Experts must split over ranks and routing groups, and leave the router enough to choose from."""

from collections.abc import Iterator

from perf_recipes.checks.findings import Problem, must_divide, setting
from perf_recipes.config import ConfigContainer
from perf_recipes.config.layers import decoder_symbols, mtp_symbols
from perf_recipes.resolve.shape import EP, TP

_EXPERTS = "model.num_moe_experts"
_TOPK = "model.moe_router_topk"
_GROUPS = "model.moe_router_num_groups"
_GROUP_TOPK = "model.moe_router_group_topk"


def problems(cfg: ConfigContainer) -> Iterator[Problem]:
    """The per-layer list, the expert-parallel split and the routing."""
    model = cfg.model
    if isinstance(model.moe_layer_freq, list) and len(model.moe_layer_freq) != model.num_layers:
        yield Problem(
            ("model.moe_layer_freq", "model.num_layers"),
            f"model.moe_layer_freq has {len(model.moe_layer_freq)} entries, but model.num_layers={model.num_layers}. "
            "Give one for each layer, or use --first_k_dense_replace.",
        )
    if model.num_moe_experts is None:
        if model.expert_model_parallel_size > 1:
            yield Problem((EP, _EXPERTS), f"{setting(cfg, EP)}, but the model has no experts. Use -ep 1.")
        if "E" in decoder_symbols(cfg) + mtp_symbols(cfg):
            yield Problem((_EXPERTS,), f"The layer pattern has MoE layers (E), but no experts. Set {_EXPERTS}.")
        return
    yield from must_divide(cfg, _EXPERTS, EP)
    split = TP if model.expert_tensor_parallel_size is None else "model.expert_tensor_parallel_size"
    yield from must_divide(cfg, "model.moe_ffn_hidden_size", split, model.moe_ffn_hidden_size or model.ffn_hidden_size)
    yield from must_divide(cfg, "model.moe_shared_expert_intermediate_size", TP)
    if model.moe_router_topk > model.num_moe_experts:
        message = f"{setting(cfg, _TOPK)} is more than {setting(cfg, _EXPERTS)}. Lower it, or add experts."
        yield Problem((_TOPK, _EXPERTS), message)
    if model.moe_router_group_topk:
        yield from _groups(cfg, model.num_moe_experts, model.moe_router_group_topk)


def _groups(cfg: ConfigContainer, experts: int, chosen: int) -> Iterator[Problem]:
    groups, topk = cfg.model.moe_router_num_groups, cfg.model.moe_router_topk
    if groups is None or chosen > groups:
        message = f"{setting(cfg, _GROUP_TOPK)} needs at least as many groups, but {setting(cfg, _GROUPS)}."
        yield Problem((_GROUP_TOPK, _GROUPS), f"{message} Raise the one or lower the other.")
        return
    yield from must_divide(cfg, _EXPERTS, _GROUPS)
    needed = -(-topk // chosen) * groups
    if topk <= experts < needed:
        yield Problem(
            (_EXPERTS, _GROUPS, _GROUP_TOPK, _TOPK),
            f"{setting(cfg, _EXPERTS)} in {setting(cfg, _GROUPS)} groups leaves too few in each: a token takes "
            f"{topk} experts from {chosen} groups. Try {needed} experts, or lower {_TOPK}.",
        )
