"""Choices of activation, position embedding and MTP that cannot be built together. No kernel can give way to them."""

from collections.abc import Iterator

from perf_recipes.config import ConfigContainer
from perf_recipes.findings import Problem, Rule, setting
from perf_recipes.resolve.conflicts.backend import PORTABLE_BACKEND
from perf_recipes.resolve.tokens import CONTEXT

ACTIVATION_CLAMP = Rule("activation-clamp", "impossible")
YARN_RANGE = Rule("yarn-range", "impossible")
LATENT_POSITIONS = Rule("latent-positions", "impossible")
MTP_PATTERN = Rule("mtp-pattern", "impossible")
MTP_POSITIONS = Rule("mtp-positions", "policy")
CONTEXT_LENGTH = Rule("context-length", "policy")

_CLAMP, _OFFSET = "model.activation_func_clamp_value", "model.glu_linear_offset"
_POSITIONS = "model.position_embedding_type"


def problems(cfg: ConfigContainer) -> Iterator[Problem]:
    """Sizes that do not divide are each layer's own constraints."""
    model = cfg.model
    yield from _clamp(cfg)
    if (model.max_position_embeddings or model.seq_length) < model.seq_length:
        message = f"{setting(cfg, CONTEXT)} is less than {setting(cfg, 'model.seq_length')}. Try {model.seq_length}."
        yield CONTEXT_LENGTH.error((CONTEXT, "model.seq_length"), message, {CONTEXT: model.seq_length})
    prefix = "model." if model.multi_latent_attention else "model.yarn_"
    if model.rope_type == "yarn" if model.multi_latent_attention else model.position_embedding_type == "yarn":
        for key, usual in ((f"{prefix}beta_fast", 32.0), (f"{prefix}beta_slow", 1.0)):
            if not cfg.get(key):
                message = f"{setting(cfg, key)} must be above 0: YaRN divides by it. Try {usual}."
                yield YARN_RANGE.error((key,), message, {key: usual})
    if model.multi_latent_attention and model.position_embedding_type == "yarn" and model.hybrid_layer_pattern is None:
        message = (
            f"Latent attention takes YaRN from model.rope_type, not from {setting(cfg, _POSITIONS)}. "
            f"Try {_POSITIONS}=rope."
        )
        yield LATENT_POSITIONS.error((_POSITIONS, "model.multi_latent_attention"), message, {_POSITIONS: "rope"})
    if model.hybrid_layer_pattern is None and cfg.get(key := "model.mtp_hybrid_override_pattern") is not None:
        message = f"{setting(cfg, key)} is for hybrid models: a transformer's MTP layers copy its last layer."
        yield MTP_PATTERN.error((key, "model.hybrid_layer_pattern"), f"{message} Try {key}=null.", {key: None})
    if model.mtp_num_layers and model.position_embedding_type == "yarn":
        key = "model.mtp_num_layers"
        message = f"{setting(cfg, key)} cannot be used with {setting(cfg, _POSITIONS)}: MTP requires rope or none."
        yield MTP_POSITIONS.error((key, _POSITIONS), f"{message} Try {key}=0.", {key: 0}, {_POSITIONS: "rope"})
    if (
        cfg.target.backend == "portable"
        and model.multi_latent_attention
        and model.qk_layernorm
        and not model.q_lora_rank
    ):
        keys = ("model.q_lora_rank", "model.qk_layernorm")
        message = f"The portable backend cannot combine {keys[0]}=null with {keys[1]}=true. Try {keys[1]}=false."
        yield PORTABLE_BACKEND.error(keys, message, {keys[1]: False})


def _clamp(cfg: ConfigContainer) -> Iterator[Problem]:
    model, limit = cfg.model, cfg.model.activation_func_clamp_value
    if limit is None or model.activation_func != "silu" or not model.gated_linear_unit:
        return
    for is_broken, requirement, causes in (
        (not 0 < limit < float("inf"), "a finite limit above 0", ()),
        (not model.num_moe_experts, "a model with experts", ("model.num_moe_experts",)),
        (model.glu_linear_offset, f"{_OFFSET}=0", (_OFFSET,)),
    ):
        if is_broken:
            message = (
                f"{setting(cfg, _CLAMP)} with model.activation_func=silu requires {requirement}. Try {_CLAMP}=null."
            )
            yield ACTIVATION_CLAMP.error((_CLAMP, "model.activation_func", *causes), message, {_CLAMP: None})
            return
