"""From a Transformers `config.json` to the fields of the `model` section that describe an architecture."""

from collections.abc import Callable
from typing import Any

from perf_recipes.config.container import ConfigContainer
from perf_recipes.config.layers import COMPRESSION, has_compressed_attention, has_delta_net
from perf_recipes.config.model import MAX_LAYERS
from perf_recipes.config.values import Size, conform
from perf_recipes.errors import ConfigError

Values = dict[str, Any]
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "relu2": "squared_relu"}
_BLOCKS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-", "moe": "E"}
V4_LAYERS = {"W": "sliding_attention", "C": "compressed_sparse_attention", "H": "heavily_compressed_attention"}
V4_SIZES = {
    "q_lora_rank": "q_lora_rank",
    "v_head_dim": "head_dim",
    "csa_window_size": "sliding_window",
    "output_projection_groups": "o_groups",
    "output_projection_lora_rank": "o_lora_rank",
    "dsa_indexer_n_heads": "index_n_heads",
    "dsa_indexer_head_dim": "index_head_dim",
    "dsa_indexer_topk": "index_topk",
    "mhc_num_residual_streams": "hc_mult",
    "mhc_sinkhorn_iterations": "hc_sinkhorn_iters",
}
"""DeepSeek-V4's kinds of attention and its sizes, each with its name in Transformers."""
NO_LIMIT = 1e38
"""Its `swiglu_limit` for a model without a clamp, which Transformers cannot turn off."""


def family_of(cfg: ConfigContainer) -> str:
    """The family whose kinds of layer a config has."""
    model = cfg.model
    if has_compressed_attention(cfg):
        return "DeepSeek-V4"
    if model.hybrid_layer_pattern is not None:
        return "Nemotron MoE" if model.num_moe_experts else "Nemotron-H"
    if model.multi_latent_attention:
        return "DeepSeek-V3"
    if has_delta_net(cfg):
        return "Qwen3-Next"
    return "GPT-OSS" if model.softmax_type == "learnable" else "Qwen3 MoE" if model.num_moe_experts else "Llama"


def is_mixtral(cfg: ConfigContainer) -> bool:
    """Whether Transformers knows it by that name, among the models with Qwen3's kinds of layer."""
    return family_of(cfg) == "Qwen3 MoE" and not cfg.model.qk_layernorm


def architecture(hf: Values) -> tuple[str, Values]:
    """The family, and its fields. Whatever this package would build differently is refused by name."""
    kind = str(hf.get("model_type"))
    if kind not in _READERS:
        named = hf.get("architectures") or []
        name = f"{named[0]} ({kind})" if isinstance(named, list) and named else f"model_type={kind}"
        raise ConfigError(f"the architecture {name} is not supported. The model types here are {', '.join(_READERS)}.")
    try:
        return _READERS[kind](hf)
    except KeyError as error:
        raise ConfigError(f"its config.json lacks {error}. Add it.") from None
    except (TypeError, AttributeError, ZeroDivisionError) as error:
        raise ConfigError(f"its config.json has a value of the wrong type ({error}). Correct it.") from None


def _unsupported(what: str) -> ConfigError:
    return ConfigError(f"{what} is not supported in this architecture. Choose another model.")


def _size(hf: Values, *names: str) -> int:
    """The first of several names that a size has had."""
    name = next((name for name in names if hf.get(name) is not None), names[0])
    size: int = conform(name, hf[name], Size)
    return size


def _depth(hf: Values) -> int:
    if (depth := _size(hf, "num_hidden_layers")) > MAX_LAYERS:
        raise _unsupported(f"num_hidden_layers={depth}")
    return depth


def _rope(hf: Values, *supported: str) -> tuple[str, Values]:
    """Transformers 5 keeps in `rope_parameters` what was `rope_theta` and `rope_scaling`."""
    rope = {"rope_theta": hf.get("rope_theta", 10000.0), **(hf.get("rope_parameters") or hf.get("rope_scaling") or {})}
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind not in ("default", *supported):
        raise _unsupported(f"{kind} scaling of rotary embeddings")
    return kind, rope


def _shared(hf: Values, activation: str = "hidden_act") -> Values:
    heads, hidden = _size(hf, "num_attention_heads"), _size(hf, "hidden_size")
    if (name := hf.get(activation, "silu")) not in _ACTIVATIONS:
        raise _unsupported(f"the activation {name}")
    return {
        "hidden_size": hidden,
        "ffn_hidden_size": hf["intermediate_size"],
        "vocab_size": hf["vocab_size"],
        "num_attention_heads": heads,
        "num_query_groups": hf.get("num_key_value_heads") or heads,
        "kv_channels": hf.get("head_dim") or hf.get("attention_head_dim") or hidden // heads,
        "activation_func": _ACTIVATIONS[name],
        "share_embeddings_and_output_weights": hf.get("tie_word_embeddings", False),
        "attention_dropout": hf.get("attention_dropout") or 0.0,
    }


def _windows(hf: Values) -> Values:
    """Mistral and Mixtral have a window in every layer. Qwen has a switch, and full attention in its first layers."""
    kind, depth = hf["model_type"], _depth(hf)
    size = hf.get("sliding_window", 4096 if kind != "mixtral" else None)
    if not size or not (kind in ("mistral", "mixtral") or (kind != "llama" and hf.get("use_sliding_window"))):
        return {"window_size": None}
    full = hf.get("max_window_layers", 28) if kind in ("qwen2", "qwen3") else 0
    named = hf.get("layer_types") if kind in ("qwen2", "qwen3") else None
    mask = [int(name == "sliding_attention") for name in named] if named else [int(n >= full) for n in range(depth)]
    if not any(mask):
        return {"window_size": None}
    return {
        "window_size": [conform("sliding_window", size, Size) - 1, 0],
        "window_attn_skip_freq": None if all(mask) else mask,
    }


def _transformer(hf: Values, *scalings: str, biases: bool = False) -> Values:
    for name in () if biases else ("attention_bias", "mlp_bias"):
        if hf.get(name):
            raise _unsupported(name)
    _, rope = _rope(hf, *scalings)
    own = {
        "num_layers": _depth(hf),
        "layernorm_epsilon": hf.get("rms_norm_eps", 1e-6),
        "rotary_base": rope["rope_theta"],
    }
    return _shared(hf) | own


def _llama(hf: Values) -> tuple[str, Values]:
    kind, rope = _rope(hf, "llama3")
    fixed = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
    for name, value in fixed.items():  # Megatron-Core lets only the factor vary.
        if kind == "llama3" and rope.get(name, value) != value:
            raise _unsupported(f"{name}={rope[name]}")
    scaling = {"rope_scaling": kind == "llama3", "rope_scaling_factor": rope["factor"] if kind == "llama3" else 1.0}
    own = {"qk_layernorm": hf["model_type"] == "qwen3", "add_qkv_bias": hf["model_type"] == "qwen2"}
    return "Llama", _transformer(hf, "llama3") | _windows(hf) | scaling | own


def _mixtral(hf: Values) -> tuple[str, Values]:
    """Qwen3's mixture of experts, less the norms on queries and keys. Transformers has other defaults for it."""
    hf = {"rope_theta": 1e6, "rms_norm_eps": 1e-5, **hf, "norm_topk_prob": True}
    family, values = _qwen3_moe(hf | {"moe_intermediate_size": hf["intermediate_size"]})
    return family, values | {"qk_layernorm": False, "moe_input_jitter_eps": hf.get("router_jitter_noise") or None}


def _qwen3_next(hf: Values) -> tuple[str, Values]:
    """Multi-token prediction stays the recipe's, since its config.json does not mention it."""
    every, depth = hf.get("full_attention_interval", 4), _depth(hf)
    named = [int(name == "linear_attention") for name in hf.get("layer_types") or []]
    sizes = ("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim")
    return "Qwen3-Next", _qwen3_moe({"norm_topk_prob": True, "head_dim": 256, **hf})[1] | {
        **{name: _size(hf, name) for name in (*sizes, "linear_conv_kernel_dim")},
        "linear_attention_freq": named or [int((layer + 1) % every != 0) for layer in range(depth)],
        "rotary_percent": _rope(hf)[1].get("partial_rotary_factor", hf.get("partial_rotary_factor", 0.25)),
        "moe_shared_expert_intermediate_size": _size(hf, "shared_expert_intermediate_size"),
    }


def _qwen3_moe(hf: Values) -> tuple[str, Values]:
    step, dense = hf.get("decoder_sparse_step") or 1, hf.get("mlp_only_layers") or []
    mask = [int((layer + 1) % step == 0 and layer not in dense) for layer in range(_depth(hf))]
    return "Qwen3 MoE", _transformer(hf) | _windows(hf) | {
        "qk_layernorm": True,
        "num_moe_experts": _size(hf, "num_experts", "num_local_experts"),
        "moe_layer_freq": 1 if all(mask) else mask,
        "moe_ffn_hidden_size": hf["moe_intermediate_size"],
        "moe_router_topk": hf["num_experts_per_tok"],
        "moe_router_pre_softmax": not hf.get("norm_topk_prob", False),
    }


def _gpt_oss(hf: Values) -> tuple[str, Values]:
    kind, rope = _rope(hf, "yarn")
    alternating = [1 - layer % 2 for layer in range(_depth(hf))]
    windows = [int(name == "sliding_attention") for name in hf.get("layer_types") or []] or alternating
    values = _transformer(hf, "yarn", biases=True) | {
        "activation_func": "quick_gelu",
        "activation_func_clamp_value": hf.get("swiglu_limit", 7.0),
        "window_size": [_size(hf, "sliding_window") - 1, 0],
        "window_attn_skip_freq": 2 if windows == alternating else windows,
        "position_embedding_type": "yarn" if kind == "yarn" else "rope",
        "num_moe_experts": _size(hf, "num_local_experts", "num_experts"),
        "moe_ffn_hidden_size": hf["intermediate_size"],
        "moe_router_topk": _size(hf, "num_experts_per_tok", "experts_per_token"),
    }
    if kind == "yarn":
        values |= {
            "yarn_rotary_scaling_factor": rope["factor"],
            "yarn_original_max_position_embeddings": rope["original_max_position_embeddings"],
            "yarn_beta_fast": rope.get("beta_fast", 32.0),
            "yarn_beta_slow": rope.get("beta_slow", 1.0),
            "yarn_correction_range_round_to_int": rope.get("truncate", True),
        }
    return "GPT-OSS", values


def _sigmoid_routed(hf: Values) -> Values:
    if not hf.get("norm_topk_prob", True):
        raise _unsupported("norm_topk_prob=false")
    return {
        "num_moe_experts": _size(hf, "n_routed_experts", "num_local_experts"),
        "moe_ffn_hidden_size": hf["moe_intermediate_size"],
        "moe_router_topk": hf["num_experts_per_tok"],
        "moe_router_num_groups": hf.get("n_group"),
        "moe_router_group_topk": hf.get("topk_group"),
        "moe_router_topk_scaling_factor": hf.get("routed_scaling_factor"),
    }


def _deepseek_v3(hf: Values) -> tuple[str, Values]:
    kind, rope = _rope(hf, "yarn")
    dense, yarn = hf.get("first_k_dense_replace", 0), kind == "yarn"
    values = _transformer(hf, "yarn") | _sigmoid_routed(hf)
    del values["kv_channels"]  # Latent attention has its own sizes.
    values |= {
        "q_lora_rank": hf["q_lora_rank"],
        "kv_lora_rank": hf["kv_lora_rank"],
        "qk_head_dim": hf["qk_nope_head_dim"],
        "qk_pos_emb_head_dim": hf["qk_rope_head_dim"],
        "v_head_dim": hf["v_head_dim"],
        "rope_type": "yarn" if yarn else "rope",
        "rotary_scaling_factor": rope["factor"] if yarn else 1.0,
        "mscale_all_dim": rope.get("mscale_all_dim") or 0.0,
        "moe_layer_freq": [int(layer >= dense) for layer in range(_depth(hf))],
        "moe_shared_expert_intermediate_size": (hf.get("n_shared_experts") or 0) * hf["moe_intermediate_size"] or None,
        "mtp_num_layers": hf.get("num_nextn_predict_layers", 0),
    }
    for name in ("original_max_position_embeddings", "beta_fast", "beta_slow", "mscale"):
        if yarn and name in rope:
            values[name] = rope[name]
    return "DeepSeek-V3", values


def _v4_attention(hf: Values) -> list[str]:
    """DeepSeek's files give each layer's compression, and Transformers' its name."""
    for symbol, legacy in (("C", "compress_rate_csa"), ("H", "compress_rate_hca")):
        rate = hf.get(legacy) or (hf.get("compress_rates") or {}).get(V4_LAYERS[symbol], COMPRESSION[symbol])
        if rate != COMPRESSION[symbol]:
            raise _unsupported(f"a compression rate of {rate}")
    symbols = {theirs: symbol for table in (V4_LAYERS, COMPRESSION) for symbol, theirs in table.items()}
    listed = (hf.get("layer_types") or hf["compress_ratios"])[: _depth(hf)]
    if unknown := [kind for kind in listed if kind not in symbols]:
        raise _unsupported(f"a layer of type or ratio {unknown[0]}")
    if len(listed) < _depth(hf):
        raise _unsupported(f"a list of {len(listed)} layers for num_hidden_layers={_depth(hf)}")
    return [symbols[kind] for kind in listed]


def _v4_rotary(hf: Values) -> Values:
    """Window layers are never scaled. YaRN by a factor of 1 leaves the others as they are."""
    given, share = hf.get("rope_parameters") or {}, hf.get("partial_rotary_factor")
    main = _rope(hf | {"rope_parameters": given.get("main"), "rope_scaling": None})[1]
    kind, rope = _rope(hf | {"rope_parameters": given.get("compress", given)}, "yarn")
    if kind == "yarn" and (
        rope.get("attention_factor", "compress" not in given) != 1 or not rope.get("truncate", True)
    ):
        raise _unsupported("YaRN with truncate=false, or an attention_factor other than 1,")
    values = {
        "rotary_base": main["rope_theta"],
        "csa_compress_rotary_base": rope["rope_theta"] if "compress" in given else hf["compress_rope_theta"],
        "qk_pos_emb_head_dim": int(hf["head_dim"] * share) if share else hf["qk_rope_head_dim"],
        "rotary_scaling_factor": rope["factor"] if kind == "yarn" else 1.0,
    }
    if kind == "yarn":
        values["original_max_position_embeddings"] = rope["original_max_position_embeddings"]
        values |= {"beta_fast": rope.get("beta_fast", 32.0), "beta_slow": rope.get("beta_slow", 1.0)}
    return values


def _deepseek_v4(hf: Values) -> tuple[str, Values]:
    """Each of its layers is two of a hybrid's."""
    fixed = {
        "num_key_value_heads": 1,
        "n_shared_experts": 1,
        "hc_eps": 1e-6,
        "attention_bias": False,
        "mlp_bias": False,
    }
    for name, value in fixed.items():
        if hf.get(name, value) != value:
            raise _unsupported(f"{name}={hf[name]}")
    attention, width = _v4_attention(hf), _size(hf, "moe_intermediate_size")
    routers = hf.get("mlp_layer_types") or ["hash_moe"] * min(hf.get("num_hash_layers", 3), len(attention))
    if "hash_moe" in routers[routers.count("hash_moe") :]:
        raise _unsupported("hash routing after a learned router")
    values = _shared(hf | {"intermediate_size": width, "num_key_value_heads": 1}) | _sigmoid_routed(hf) | _v4_rotary(hf)
    del values["kv_channels"]  # Compressed attention has its own sizes.
    return "DeepSeek-V4", values | {
        **{ours: _size(hf, theirs) for ours, theirs in V4_SIZES.items()},
        "hybrid_layer_pattern": "".join(f"{symbol}E" for symbol in attention),
        "num_layers": 2 * len(attention),
        "layernorm_epsilon": hf.get("rms_norm_eps", 1e-6),
        "activation_func_clamp_value": hf.get("swiglu_limit", 10.0) if hf.get("swiglu_limit") != NO_LIMIT else None,
        "moe_router_score_function": hf.get("scoring_func", "sqrtsoftplus"),
        "moe_router_topk_scaling_factor": hf.get("routed_scaling_factor", 1.5),
        "moe_shared_expert_intermediate_size": width,
        "moe_num_hash_layers": routers.count("hash_moe"),
        "mtp_num_layers": hf.get("num_nextn_predict_layers", 0),
    }


def _nemotron_h(hf: Values) -> tuple[str, Values]:
    """Multi-token prediction stays the recipe's: a checkpoint declares its layers, not how many depths train them."""
    for name in ("attention_bias", "mlp_bias", "use_bias", "mamba_proj_bias"):
        if hf.get(name):
            raise _unsupported(name)
    if hf.get("conv_kernel", 4) != 4:
        raise _unsupported(f"conv_kernel={hf['conv_kernel']}")
    pattern = hf.get("hybrid_override_pattern") or "".join(_BLOCKS.get(name, "?") for name in hf["layers_block_type"])
    values = _shared(hf, "mlp_hidden_act") | {
        "hybrid_layer_pattern": pattern,
        "num_layers": len(pattern),
        "layernorm_epsilon": hf.get("layer_norm_epsilon", 1e-5),
        "mamba_num_heads": hf["mamba_num_heads"],
        "mamba_head_dim": hf["mamba_head_dim"],
        "mamba_state_dim": hf["ssm_state_size"],
        "mamba_num_groups": _size(hf, "n_groups", "mamba_n_groups"),
    }
    if "E" not in pattern:
        return "Nemotron-H", values
    shared = {"moe_shared_expert_intermediate_size": hf.get("moe_shared_expert_intermediate_size")}
    return "Nemotron MoE", values | _sigmoid_routed(hf) | shared | {"moe_latent_size": hf.get("moe_latent_size")}


_READERS: dict[str, Callable[[Values], tuple[str, Values]]] = {
    "llama": _llama,
    "qwen3": _llama,  # Dense Qwen3 is Llama with norms on its queries and keys.
    "qwen2": _llama,  # Qwen2 is Llama with biases on its queries, keys and values.
    "mistral": _llama,
    "qwen3_moe": _qwen3_moe,
    "mixtral": _mixtral,
    "qwen3_next": _qwen3_next,
    "gpt_oss": _gpt_oss,
    "deepseek_v3": _deepseek_v3,
    "deepseek_v4": _deepseek_v4,
    "kimi_k2": _deepseek_v3,
    "nemotron_h": _nemotron_h,
}
