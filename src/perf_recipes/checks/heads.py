"""Attention heads, Mamba heads and widths must split over their groups and over the tensor-parallel ranks."""

import math
from collections.abc import Iterator

from perf_recipes.checks.findings import Problem, error, must_divide, setting
from perf_recipes.config import ConfigContainer
from perf_recipes.config.layers import decoder_symbols, mamba_heads, mtp_symbols
from perf_recipes.resolve.shape import TP

_HEADS = "model.num_attention_heads"
_GROUPS = "model.num_query_groups"


def problems(cfg: ConfigContainer) -> Iterator[Problem]:
    """Only the kinds of layer that the model has are checked."""
    model, kinds = cfg.model, decoder_symbols(cfg) + mtp_symbols(cfg)
    yield from must_divide(cfg, "heads-per-rank", _HEADS, TP)
    yield from must_divide(cfg, "heads-per-group", _HEADS, _GROUPS)
    if model.tensor_model_parallel_size % model.num_query_groups:  # Otherwise ranks share a key-value head.
        yield from must_divide(cfg, "heads-per-rank", _GROUPS, TP)
    if model.multi_latent_attention and model.num_query_groups < model.num_attention_heads:
        message = (
            f"{setting(cfg, _GROUPS)}, but latent attention has a key-value head for each of {setting(cfg, _HEADS)}."
        )
        fix: dict[str, object] = {_GROUPS: model.num_attention_heads}
        yield error("heads-per-group", (_GROUPS, _HEADS), f"{message} Try {model.num_attention_heads}.", fix)
    rotated = "model.qk_pos_emb_head_dim" if model.multi_latent_attention else "model.kv_channels"
    if model.position_embedding_type != "none" and cfg.get(rotated) % 2:
        message = f"{setting(cfg, rotated)} is odd, but rotary embeddings turn pairs. Try {cfg.get(rotated) + 1}."
        yield error("rotary-pairs", (rotated,), message, {rotated: cfg.get(rotated) + 1})
    yield from _attention(cfg)
    if "-" in kinds:
        yield from must_divide(cfg, "mlp-width", "model.ffn_hidden_size", TP)
    if model.mtp_num_layers:
        yield from must_divide(cfg, "mtp-width", "model.hidden_size", TP)
    if "M" in kinds:
        yield from must_divide(cfg, "mamba-groups", "model.mamba_num_heads", "model.mamba_num_groups", mamba_heads(cfg))
        yield from must_divide(cfg, "mamba-groups", "model.mamba_num_groups", TP)


def _attention(cfg: ConfigContainer) -> Iterator[Problem]:
    model, parts = cfg.model, "model.context_parallel_size"
    for key in ("model.window_attn_skip_freq", "model.no_rope_freq", "model.cp_comm_type"):
        if isinstance(each := cfg.get(key), list) and len(each) != model.num_layers:
            message = (
                f"{key} has {len(each)} entries, but model.num_layers={model.num_layers}. Give one for each layer."
            )
            yield error("per-layer-list", (key, "model.num_layers"), message)
    if model.window_size is not None and (len(model.window_size) != 2 or model.window_size[1] != 0):
        key, fitting = "model.window_size", [*(model.window_size or [127])[:1], 0]
        message = f"{setting(cfg, key)} must be the earlier tokens seen, then 0 later ones. Try [{fitting[0]},0]."
        yield error("causal-window", (key,), message, {key: fitting})
    if (
        cfg.target.backend == "portable"
        and model.multi_latent_attention
        and model.qk_layernorm
        and not model.q_lora_rank
    ):
        message = "The portable backend cannot combine model.q_lora_rank=null with model.qk_layernorm=true."
        keys = ("model.q_lora_rank", "model.qk_layernorm")
        yield error("portable-backend", keys, f"{message} Try {keys[1]}=false.", {keys[1]: False})
    if model.position_embedding_type == "yarn" and model.yarn_original_max_position_embeddings is None:
        key = "model.yarn_original_max_position_embeddings"
        message = f"YaRN needs the length that it scales from. Try {key}={model.seq_length}."
        yield error("yarn-length", (key, "model.position_embedding_type"), message, {key: model.seq_length})
    if model.context_parallel_size == 1 or "*" not in decoder_symbols(cfg) or cfg.target.backend == "portable":
        return
    method = cfg.get(key := "model.cp_comm_type") or "p2p"
    if method == "a2a":  # It trades each rank's part of the sequence for a part of the heads.
        groups = max(model.num_query_groups // model.tensor_model_parallel_size, 1)
        if groups % model.context_parallel_size:
            message = f"{key}=a2a splits a rank's {groups} key-value heads over {setting(cfg, parts)}."
            yield error(
                "context-heads",
                (parts, key, _GROUPS),
                f"{message} Try a divisor of {groups}.",
                {parts: math.gcd(groups, cfg.get(parts))},
            )
    elif isinstance(method, str) and (
        model.softmax_type != "vanilla" or (model.window_size and method != "all_gather")
    ):
        message = f"{setting(cfg, parts)} with {key}={method} has no sinks or sliding windows. Try {key}=a2a."
        yield error("context-method", (key, parts), message, {key: "a2a"})
