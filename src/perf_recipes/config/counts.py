"""Parameters and training FLOPs, worked out from the config."""

from collections import Counter

from perf_recipes.config.arithmetic import padded_vocab_size, rounded_vocab_size
from perf_recipes.config.container import ConfigContainer
from perf_recipes.config.layers import decoder_symbols, mamba_heads, mtp_symbols, window_mask

_MAMBA_CONV_WIDTH = 4  # Fixed in Megatron-Core's MambaMixer.


def parameter_count(cfg: ConfigContainer) -> int:
    """Trainable parameters of the model as built, with vocabulary padding and multi-token prediction.

    The routers' balancing biases are buffers that no gradient reaches, and are not counted.
    """
    model, hidden = cfg.model, cfg.model.hidden_size
    mtp_copies = min(model.mtp_num_layers or 0, 1) if model.mtp_use_repeated_layer else model.mtp_num_layers or 0
    norm = _norm_parameters(cfg, hidden)
    embeddings = (1 if model.share_embeddings_and_output_weights else 2) * padded_vocab_size(cfg) * hidden
    mtp_joins = mtp_copies * (2 * hidden * hidden + 3 * norm)
    return (
        embeddings + norm + mtp_joins + sum(layer_parameters(cfg, decoder_symbols(cfg) + mtp_symbols(cfg) * mtp_copies))
    )


def layer_parameters(cfg: ConfigContainer, symbols: str) -> tuple[int, int]:
    """The parameters of these layers: those outside the routed experts, and those of the routed experts."""
    sizes = {"M": _mamba_parameters, "*": _attention_parameters, "-": _dense_parameters, "E": _moe_parameters}
    norm = _norm_parameters(cfg, cfg.model.hidden_size)
    total = sum(count * (norm + sizes[kind](cfg)) for kind, count in Counter(symbols).items() if kind in sizes)
    routed = symbols.count("E") * (cfg.model.num_moe_experts or 0) * _mlp_parameters(cfg, *_expert_shape(cfg))
    return total - routed, routed


def flops_per_token(cfg: ConfigContainer) -> int:
    """Model FLOPs to train on one token: 2 for each multiply-add, and a backward pass of twice the forward.

    Recompute, routers and softmax are not counted, and the vocabulary counts as padded even where it is not. This is
    Megatron-Bridge's convention, so TFLOP/s compare with its published figures, except that a Mamba layer counts at its
    true width and not at twice the hidden size.
    """
    model, hidden, depths = cfg.model, cfg.model.hidden_size, cfg.model.mtp_num_layers or 0
    layers = Counter(decoder_symbols(cfg) + mtp_symbols(cfg) * depths)
    costs = {"M": _mamba_cost, "*": _attention_cost, "-": _dense_cost, "E": _moe_cost}
    heads = (1 + depths) * hidden * rounded_vocab_size(cfg)
    mtp_joins = depths * (2 * hidden * hidden + 3 * hidden) if model.hybrid_layer_pattern is None else 0
    in_layers = sum(count * costs[kind](cfg) for kind, count in layers.items() if kind in costs) - _outside_windows(cfg)
    return round(6 * (heads + mtp_joins + in_layers))


def _norm_parameters(cfg: ConfigContainer, width: int) -> int:
    return width * (2 if cfg.model.normalization == "LayerNorm" else 1)


def _attention_weights(cfg: ConfigContainer) -> int:
    model = cfg.model
    hidden, heads = model.hidden_size, model.num_attention_heads
    if not model.multi_latent_attention:
        return 2 * hidden * model.kv_channels * (heads + model.num_query_groups)
    query_width = heads * (model.qk_head_dim + model.qk_pos_emb_head_dim)
    query = model.q_lora_rank * (hidden + query_width) if model.q_lora_rank else hidden * query_width
    key_value = model.kv_lora_rank * (hidden + heads * (model.qk_head_dim + model.v_head_dim))
    return query + key_value + hidden * model.qk_pos_emb_head_dim + heads * model.v_head_dim * hidden


def _attention_parameters(cfg: ConfigContainer) -> int:
    model = cfg.model
    count = _attention_weights(cfg) + model.add_bias_linear * model.hidden_size
    count += model.num_attention_heads if model.softmax_type == "learnable" else 0
    if model.multi_latent_attention:
        return count + model.qk_layernorm * _norm_parameters(cfg, (model.q_lora_rank or 0) + model.kv_lora_rank)
    if model.add_bias_linear or model.add_qkv_bias:
        count += model.kv_channels * (model.num_attention_heads + 2 * model.num_query_groups)
    return count + model.qk_layernorm * 2 * _norm_parameters(cfg, model.kv_channels)


def _attention_cost(cfg: ConfigContainer) -> float:
    model = cfg.model
    keys_seen = model.seq_length / 2 * model.num_attention_heads  # Causal attention sees half of them.
    if not model.multi_latent_attention:
        return _attention_weights(cfg) + keys_seen * 2 * model.kv_channels
    latent_norms = model.q_lora_rank + model.kv_lora_rank if model.q_lora_rank else model.kv_lora_rank
    head_sizes = model.qk_head_dim + model.qk_pos_emb_head_dim + model.v_head_dim
    return _attention_weights(cfg) + latent_norms + keys_seen * head_sizes


def _outside_windows(cfg: ConfigContainer) -> float:
    """The part of full causal attention that the sliding-window layers skip."""
    model, length = cfg.model, cfg.model.seq_length
    window = model.window_size[0] + 1 if model.window_size else 0
    if not 0 < window < length or model.multi_latent_attention:
        return 0
    kinds = decoder_symbols(cfg) if model.hybrid_layer_pattern else "*" * model.num_layers
    layers = sum(windowed for windowed, kind in zip(window_mask(cfg), kinds, strict=False) if kind == "*")
    keys_skipped = length / 2 - (window - window * (window - 1) / (2 * length))
    return layers * keys_skipped * model.num_attention_heads * 2 * model.kv_channels


def _mlp_weights(cfg: ConfigContainer, outer: int, inner: int) -> int:
    return (3 if cfg.model.gated_linear_unit else 2) * outer * inner


def _mlp_parameters(cfg: ConfigContainer, outer: int, inner: int) -> int:
    biases = (2 if cfg.model.gated_linear_unit else 1) * inner + outer
    return _mlp_weights(cfg, outer, inner) + cfg.model.add_bias_linear * biases


def _dense_parameters(cfg: ConfigContainer) -> int:
    return _mlp_parameters(cfg, cfg.model.hidden_size, cfg.model.ffn_hidden_size)


def _dense_cost(cfg: ConfigContainer) -> float:
    return _mlp_weights(cfg, cfg.model.hidden_size, cfg.model.ffn_hidden_size)


def _expert_shape(cfg: ConfigContainer) -> tuple[int, int]:
    model = cfg.model
    return model.moe_latent_size or model.hidden_size, model.moe_ffn_hidden_size or model.ffn_hidden_size


def _moe_parameters(cfg: ConfigContainer) -> int:
    model, hidden = cfg.model, cfg.model.hidden_size
    router_row = hidden + model.add_bias_linear
    count = (model.num_moe_experts or 0) * (router_row + _mlp_parameters(cfg, *_expert_shape(cfg)))
    if model.moe_shared_expert_intermediate_size:
        count += _mlp_parameters(cfg, hidden, model.moe_shared_expert_intermediate_size)
        count += hidden if cfg.get("model.moe_shared_expert_gate") else 0
    if model.moe_latent_size:
        count += 2 * hidden * model.moe_latent_size + model.add_bias_linear * (hidden + model.moe_latent_size)
    return count


def _moe_cost(cfg: ConfigContainer) -> float:
    model = cfg.model
    routed = model.moe_router_topk * _mlp_weights(cfg, *_expert_shape(cfg))
    shared = _mlp_weights(cfg, model.hidden_size, model.moe_shared_expert_intermediate_size or 0)
    return routed + shared + 2 * model.hidden_size * (model.moe_latent_size or 0)


def _mamba_widths(cfg: ConfigContainer) -> tuple[int, int]:
    """The inner width, and the width of what is convolved: x, B and C."""
    inner = mamba_heads(cfg) * cfg.model.mamba_head_dim
    return inner, inner + 2 * cfg.model.mamba_num_groups * cfg.model.mamba_state_dim


def _mamba_weights(cfg: ConfigContainer) -> int:
    inner, convolved = _mamba_widths(cfg)
    return cfg.model.hidden_size * (2 * inner + convolved + mamba_heads(cfg))


def _mamba_parameters(cfg: ConfigContainer) -> int:
    inner, convolved = _mamba_widths(cfg)
    convolution, gated_norm, per_head = convolved * (_MAMBA_CONV_WIDTH + 1), inner, 3 * mamba_heads(cfg)
    return _mamba_weights(cfg) + convolution + gated_norm + per_head


def _mamba_cost(cfg: ConfigContainer) -> float:
    return _mamba_weights(cfg) + 3.5 * _mamba_widths(cfg)[0] * cfg.model.mamba_state_dim
