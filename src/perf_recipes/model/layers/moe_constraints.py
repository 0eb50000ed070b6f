"""Experts must split over ranks and routing groups, and leave the router enough to choose from."""

from collections.abc import Iterator

from perf_recipes.config import ConfigContainer, expert_tensor_parallel_size
from perf_recipes.config.arithmetic import EP, ETP, TP
from perf_recipes.config.layers import decoder_symbols, layer_symbols
from perf_recipes.findings import Problem, Rule, must_divide, setting
from perf_recipes.model.layers.base import one_for_each_layer
from perf_recipes.model.pipeline import stages

NO_EXPERTS = Rule("no-experts", "impossible")
ROUTER_TOPK = Rule("router-topk", "impossible")
EXPERT_BIAS_SPLIT = Rule("expert-bias-split", "impossible")
SINKHORN = Rule("sinkhorn", "impossible")
SHARED_EXPERT_BIAS = Rule("shared-expert-bias", "impossible")
ROUTER_BIAS = Rule("router-bias", "impossible")
ROUTER_TOP_ONE = Rule("router-top-one", "impossible")
BALANCING_LOSSES = Rule("balancing-losses", "impossible")
ROUTING_GROUPS = Rule("routing-groups", "impossible")
ROUTING_GROUP_SCORES = Rule("routing-group-scores", "policy")
EXPERTS_PER_RANK = Rule("experts-per-rank", "impossible")
EXPERT_WIDTH = Rule("expert-width", "impossible")
FUSED_ROUTING_GROUP_SIZE = Rule("fused-routing-group-size", "policy")
ROUTING_GROUP_SIZE = Rule("routing-group-size", "impossible")
HASH_ROUTING = Rule("hash-routing", "impossible")

_EXPERTS, _TOPK = "model.num_moe_experts", "model.moe_router_topk"
_WEIGHT, _BALANCING = "model.moe_aux_loss_coeff", "model.moe_router_load_balancing_type"
_CAPACITY = "model.moe_expert_capacity_factor"
_GROUPS, _GROUP_TOPK = "model.moe_router_num_groups", "model.moe_router_group_topk"


def problems(cfg: ConfigContainer) -> Iterator[Problem]:
    """The per-layer list, the expert-parallel split and the routing."""
    model = cfg.model
    yield from one_for_each_layer(cfg, "model.moe_layer_freq", model.num_moe_experts and not model.hybrid_layer_pattern)
    yield from _hash_routing(cfg) if model.moe_num_hash_layers else ()
    yield from _router(cfg)  # Megatron-Core holds a dense model to these as well.
    if model.num_moe_experts is None:
        if model.expert_model_parallel_size > 1:
            yield NO_EXPERTS.error(
                (EP, _EXPERTS), f"{setting(cfg, EP)}, but the model has no experts. Use -ep 1.", {EP: 1}
            )
        mask = model.moe_layer_freq
        if model.moe_ffn_hidden_size and (mask == 1 or (isinstance(mask, list) and 0 not in mask)):
            key = "model.moe_ffn_hidden_size"
            yield NO_EXPERTS.error(
                (key, _EXPERTS),
                f"{setting(cfg, key)}, but the model has no experts. Try {key}=null.",
                {key: None},
            )
        if "E" in layer_symbols(cfg):
            yield NO_EXPERTS.error(
                (_EXPERTS,), f"The layer pattern has MoE layers (E), but no experts. Set {_EXPERTS}."
            )
        return
    yield from must_divide(cfg, EXPERTS_PER_RANK, _EXPERTS, EP)
    split = TP if model.expert_tensor_parallel_size is None else ETP
    yield from must_divide(
        cfg, EXPERT_WIDTH, "model.moe_ffn_hidden_size", split, model.moe_ffn_hidden_size or model.ffn_hidden_size
    )
    yield from must_divide(cfg, EXPERT_WIDTH, "model.moe_shared_expert_intermediate_size", TP)
    if model.moe_router_topk > model.num_moe_experts:
        message = f"{setting(cfg, _TOPK)} is more than {setting(cfg, _EXPERTS)}. Lower it, or add experts."
        yield ROUTER_TOPK.error((_TOPK, _EXPERTS), message, {_TOPK: model.num_moe_experts})
    if model.add_bias_linear and expert_tensor_parallel_size(cfg) > 1:
        message = f"Expert tensor parallelism does not support model.add_bias_linear=true. Try {ETP}=1."
        yield EXPERT_BIAS_SPLIT.error((ETP, "model.add_bias_linear"), message, {ETP: 1})
    if "E" in layer_symbols(cfg):
        yield from _built(cfg)
    if model.moe_router_group_topk:
        yield from _groups(cfg, model.num_moe_experts, model.moe_router_group_topk)


def hashable_layers(cfg: ConfigContainer) -> int:
    """The MoE layers of a hybrid's first pipeline stage, which alone has the tokens' ids."""
    return decoder_symbols(cfg)[: stages(cfg)[0].layers.stop].count("E")


def _hash_routing(cfg: ConfigContainer) -> Iterator[Problem]:
    model, key, rows = cfg.model, "model.moe_num_hash_layers", "model.hash_moe_vocab_size"
    if (model.hash_moe_vocab_size or 0) < model.vocab_size:
        message = f"{setting(cfg, rows)}, but hash routing needs a row for each token id. Try {model.vocab_size}."
        yield HASH_ROUTING.error((rows, key, "model.vocab_size"), message, {rows: model.vocab_size})
    if model.hybrid_layer_pattern is not None and (room := hashable_layers(cfg)) < model.moe_num_hash_layers:
        message = (
            f"{setting(cfg, key)}, but the first pipeline stage, which alone has the tokens' ids, has {room} MoE "
            "layers. Give it more with | in model.hybrid_layer_pattern, or use fewer stages."
        )
        yield HASH_ROUTING.error((key, "model.hybrid_layer_pattern"), message, {key: room})


def _router(cfg: ConfigContainer) -> Iterator[Problem]:
    model, score, before = cfg.model, "model.moe_router_score_function", "model.moe_router_pre_softmax"
    losses, weights = model.moe_router_load_balancing_type, model.moe_aux_loss_coeff
    if model.moe_router_score_function == "softmax":
        if model.moe_router_enable_expert_bias:
            key = "model.moe_router_enable_expert_bias"
            message = f"{key}=true needs sigmoid scores, not {setting(cfg, score)}. Try {key}=false."
            yield ROUTER_BIAS.error((key, score), message, {key: False})
        if model.moe_router_topk == 1 and not model.moe_router_pre_softmax and losses != "sinkhorn":
            message = (
                f"With {_TOPK}=1, a softmax after the top-k is always 1, so the router would not learn. "
                f"Try {before}=true."
            )
            yield ROUTER_TOP_ONE.error((_TOPK, before), message, {before: True})
    if "sinkhorn" in (losses if isinstance(losses, list) else [losses]) and cfg.get(_CAPACITY) is not None:
        message = (
            f"{setting(cfg, _BALANCING)} cannot drop tokens, as {setting(cfg, _CAPACITY)} asks. Try {_CAPACITY}=null."
        )
        yield SINKHORN.error((_CAPACITY, _BALANCING), message, {_CAPACITY: None})
    keys = (_WEIGHT, _BALANCING)
    if isinstance(losses, list) and not (isinstance(weights, list) and len(weights) == len(losses)):
        message = f"{setting(cfg, keys[0])} must be a list with a weight for each of {setting(cfg, keys[1])}."
        first = weights[0] if isinstance(weights, list) and weights else weights or 0.0
        yield BALANCING_LOSSES.error(keys, message, {keys[0]: [first] * len(losses)})


def _built(cfg: ConfigContainer) -> Iterator[Problem]:
    """What fails only once a MoE layer exists."""
    model, bias, shared = cfg.model, "model.add_bias_linear", "model.moe_shared_expert_intermediate_size"
    losses, weights = model.moe_router_load_balancing_type, model.moe_aux_loss_coeff
    if losses == "sinkhorn" and weights != 0:
        message = f"{setting(cfg, _BALANCING)} takes no auxiliary loss, and {setting(cfg, _WEIGHT)}. Try {_WEIGHT}=0."
        yield SINKHORN.error((_WEIGHT, _BALANCING), message, {_WEIGHT: 0.0})
    elif isinstance(weights, list) and isinstance(losses, str) and "aux" in losses:
        message = f"{setting(cfg, _WEIGHT)} must be one number, since {setting(cfg, _BALANCING)} is one loss."
        yield BALANCING_LOSSES.error((_WEIGHT, _BALANCING), message, {}, {_WEIGHT: weights[0] if weights else 0.0})
    if model.add_bias_linear and model.moe_shared_expert_intermediate_size:
        message = f"Shared experts ({setting(cfg, shared)}) do not support {bias}=true. Try {bias}=false."
        yield SHARED_EXPERT_BIAS.error((bias, shared), message, {bias: False})


def _groups(cfg: ConfigContainer, experts: int, chosen: int) -> Iterator[Problem]:
    groups, topk = cfg.model.moe_router_num_groups, cfg.model.moe_router_topk
    if groups is None or chosen > groups:
        message = f"{setting(cfg, _GROUP_TOPK)} needs at least as many groups, but {setting(cfg, _GROUPS)}."
        yield ROUTING_GROUPS.error(
            (_GROUP_TOPK, _GROUPS),
            f"{message} Set at least that many groups.",
            {_GROUP_TOPK: groups},
        )
        return
    yield from must_divide(cfg, ROUTING_GROUPS, _EXPERTS, _GROUPS)
    if topk < chosen:
        message = f"{setting(cfg, _TOPK)} must be at least {setting(cfg, _GROUP_TOPK)}. Try {_GROUP_TOPK}={topk}."
        yield ROUTING_GROUP_SCORES.error((_GROUP_TOPK, _TOPK), message, {_GROUP_TOPK: topk})
    needed = -(-topk // chosen) * groups
    if topk <= experts < needed:
        rule = FUSED_ROUTING_GROUP_SIZE if cfg.model.moe_router_fusion else ROUTING_GROUP_SIZE
        yield rule.error(
            (_EXPERTS, _GROUPS, _GROUP_TOPK, _TOPK),
            f"{setting(cfg, _EXPERTS)} in {setting(cfg, _GROUPS)} groups leaves too few in each: a token takes "
            f"{topk} experts from {chosen} groups. Try {needed} experts, or lower {_TOPK}.",
            {_EXPERTS: needed},
        )
