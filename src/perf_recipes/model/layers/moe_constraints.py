"""Experts must split over ranks and routing groups, and leave the router enough to choose from."""

from collections.abc import Iterator

from perf_recipes.config import ConfigContainer, expert_tensor_parallel_size
from perf_recipes.config.arithmetic import EP, ETP, TP
from perf_recipes.config.layers import decoder_symbols, mtp_symbols
from perf_recipes.findings import Problem, error, must_divide, setting

_EXPERTS, _TOPK = "model.num_moe_experts", "model.moe_router_topk"
_GROUPS, _GROUP_TOPK = "model.moe_router_num_groups", "model.moe_router_group_topk"


def problems(cfg: ConfigContainer) -> Iterator[Problem]:
    """The per-layer list, the expert-parallel split and the routing."""
    model = cfg.model
    if isinstance(model.moe_layer_freq, list) and len(model.moe_layer_freq) != model.num_layers:
        yield error(
            "per-layer-list",
            ("model.moe_layer_freq", "model.num_layers"),
            f"model.moe_layer_freq has {len(model.moe_layer_freq)} entries, but model.num_layers={model.num_layers}. "
            "Give one for each layer, or use --first_k_dense_replace.",
        )
    yield from _router(cfg)  # Megatron-Core holds a dense model to these as well.
    if model.num_moe_experts is None:
        if model.expert_model_parallel_size > 1:
            yield error(
                "no-experts", (EP, _EXPERTS), f"{setting(cfg, EP)}, but the model has no experts. Use -ep 1.", {EP: 1}
            )
        mask = model.moe_layer_freq
        if model.moe_ffn_hidden_size and (mask == 1 or (isinstance(mask, list) and 0 not in mask)):
            key = "model.moe_ffn_hidden_size"
            yield error(
                "no-experts",
                (key, _EXPERTS),
                f"{setting(cfg, key)}, but the model has no experts. Try {key}=null.",
                {key: None},
            )
        if "E" in decoder_symbols(cfg) + mtp_symbols(cfg):
            yield error(
                "no-experts", (_EXPERTS,), f"The layer pattern has MoE layers (E), but no experts. Set {_EXPERTS}."
            )
        return
    yield from must_divide(cfg, "experts-per-rank", _EXPERTS, EP)
    split = TP if model.expert_tensor_parallel_size is None else ETP
    yield from must_divide(
        cfg, "expert-width", "model.moe_ffn_hidden_size", split, model.moe_ffn_hidden_size or model.ffn_hidden_size
    )
    yield from must_divide(cfg, "expert-width", "model.moe_shared_expert_intermediate_size", TP)
    if model.moe_router_topk > model.num_moe_experts:
        message = f"{setting(cfg, _TOPK)} is more than {setting(cfg, _EXPERTS)}. Lower it, or add experts."
        yield error("router-topk", (_TOPK, _EXPERTS), message, {_TOPK: model.num_moe_experts})
    if model.add_bias_linear and expert_tensor_parallel_size(cfg) > 1:
        message = f"Experts with model.add_bias_linear=true cannot be split. Try {ETP}=1."
        yield error("expert-bias-split", (ETP, "model.add_bias_linear"), message, {ETP: 1})
    if model.moe_router_group_topk:
        yield from _groups(cfg, model.num_moe_experts, model.moe_router_group_topk)


def _router(cfg: ConfigContainer) -> Iterator[Problem]:
    model, score, before = cfg.model, "model.moe_router_score_function", "model.moe_router_pre_softmax"
    losses, weights = model.moe_router_load_balancing_type, model.moe_aux_loss_coeff
    if model.moe_router_score_function == "softmax":
        if model.moe_router_enable_expert_bias:
            key = "model.moe_router_enable_expert_bias"
            message = f"{key}=true needs sigmoid scores, not {setting(cfg, score)}. Try {key}=false."
            yield error("router-bias", (key, score), message, {key: False})
        if model.moe_router_topk == 1 and not model.moe_router_pre_softmax and losses != "sinkhorn":
            message = f"With {_TOPK}=1, a softmax over the chosen expert is always 1. Try {before}=true."
            yield error("router-top-one", (_TOPK, before), message, {before: True})
    keys = ("model.moe_aux_loss_coeff", "model.moe_router_load_balancing_type")
    if isinstance(losses, list) and not (isinstance(weights, list) and len(weights) == len(losses)):
        message = f"{setting(cfg, keys[0])} must be a list with a weight for each of {setting(cfg, keys[1])}."
        first = weights[0] if isinstance(weights, list) and weights else weights or 0.0
        yield error("balancing-losses", keys, message, {keys[0]: [first] * len(losses)})


def _groups(cfg: ConfigContainer, experts: int, chosen: int) -> Iterator[Problem]:
    groups, topk = cfg.model.moe_router_num_groups, cfg.model.moe_router_topk
    if groups is None or chosen > groups:
        message = f"{setting(cfg, _GROUP_TOPK)} needs at least as many groups, but {setting(cfg, _GROUPS)}."
        yield error(
            "routing-groups",
            (_GROUP_TOPK, _GROUPS),
            f"{message} Raise the one or lower the other.",
            {_GROUP_TOPK: groups},
        )
        return
    yield from must_divide(cfg, "routing-groups", _EXPERTS, _GROUPS)
    if topk < chosen:
        message = f"{setting(cfg, _TOPK)} cannot draw on {setting(cfg, _GROUP_TOPK)} groups. Try {_GROUP_TOPK}={topk}."
        yield error("routing-group-scores", (_GROUP_TOPK, _TOPK), message, {_GROUP_TOPK: topk})
    needed = -(-topk // chosen) * groups
    if topk <= experts < needed:
        yield error(
            "fused-routing-group-size" if cfg.model.moe_router_fusion else "routing-group-size",
            (_EXPERTS, _GROUPS, _GROUP_TOPK, _TOPK),
            f"{setting(cfg, _EXPERTS)} in {setting(cfg, _GROUPS)} groups leaves too few in each: a token takes "
            f"{topk} experts from {chosen} groups. Try {needed} experts, or lower {_TOPK}.",
            {_EXPERTS: needed},
        )
