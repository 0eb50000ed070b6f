"""The `config.json` of one of our configs, and how a config differs from the model that a `config.json` describes."""

from perf_recipes.config import ConfigContainer, moe_layer_mask
from perf_recipes.config.hf_architectures import (
    NO_LIMIT,
    V4_LAYERS,
    V4_SIZES,
    Values,
    architecture,
    family_of,
    is_mixtral,
)
from perf_recipes.config.layers import decoder_symbols, delta_net_mask, mamba_heads, window_mask
from perf_recipes.config.values import show

# What Transformers' classes have no setting for, and each family's exceptions.
_FIXED: Values = {
    "normalization": "RMSNorm",
    "layernorm_zero_centered_gamma": False,
    "apply_residual_connection_post_layernorm": False,
    "gated_linear_unit": True,
    "activation_func_clamp_value": None,
    "glu_linear_offset": 0.0,
    "add_bias_linear": False,
    "add_qkv_bias": False,
    "multi_latent_attention": False,
    "qk_layernorm": False,
    "qk_l2_norm": False,
    "attention_output_gate": False,
    "softmax_scale": None,
    "softmax_type": "vanilla",
    "window_size": None,
    "position_embedding_type": "rope",
    "rotary_percent": 1.0,
    "rotary_interleaved": False,
    "rope_scaling": False,
    "use_grouped_gemm_for_dense_mlp": False,
}
_ROUTED: Values = {
    "moe_router_score_function": "softmax",
    "moe_router_pre_softmax": False,
    "moe_router_enable_expert_bias": False,
    "moe_router_num_groups": 1,
    "moe_router_topk_scaling_factor": 1.0,
    "moe_shared_expert_intermediate_size": None,
    "moe_shared_expert_gate": False,
    "moe_shared_expert_glu_interleave_size": None,
    "moe_latent_size": None,
}
_SIGMOID = _ROUTED | {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
_HYBRID: Values = {"gated_linear_unit": False, "position_embedding_type": "none"}
_FAMILIES: dict[str, Values] = {
    "Llama": {},
    "Qwen3 MoE": _ROUTED,
    "Qwen3-Next": _ROUTED
    | dict.fromkeys(("layernorm_zero_centered_gamma", "attention_output_gate", "moe_shared_expert_gate"), True),
    "GPT-OSS": _ROUTED
    | {"add_bias_linear": True, "add_qkv_bias": True, "glu_linear_offset": 1.0, "softmax_type": "learnable"}
    | {"yarn_mscale": None, "yarn_mscale_all_dim": None},
    "DeepSeek-V3": _SIGMOID | {"multi_latent_attention": True, "qk_layernorm": True},
    "DeepSeek-V4": _SIGMOID
    | dict.fromkeys(("multi_latent_attention", "qk_layernorm", "enable_mhc_connections"), True)
    | {"mhc_learned_output_contract": True, "csa_dense_mode": False},
    "Nemotron-H": _HYBRID,
    "Nemotron MoE": _HYBRID | _SIGMOID,
}
_ONE_IF_UNSET = ("moe_router_num_groups", "moe_router_group_topk", "moe_router_topk_scaling_factor")


def differences(cfg: ConfigContainer, document: Values) -> dict[str, str]:
    """For each key that makes `cfg` compute something else than Transformers would, a phrase with both values."""
    family, values = architecture(document)
    if family != family_of(cfg):
        return {"target.recipe": f"the family is {family_of(cfg)} here but {family} in Transformers"}
    model, found = cfg.model, {}
    spelt_out = {
        "hybrid_layer_pattern": decoder_symbols(cfg),
        "moe_layer_freq": moe_layer_mask(cfg),
        "mamba_num_heads": mamba_heads(cfg),
        "add_qkv_bias": model.add_qkv_bias or model.add_bias_linear,
        "window_attn_skip_freq": window_mask(cfg),
        "window_size": model.window_size if any(window_mask(cfg)) else None,
        "linear_attention_freq": delta_net_mask(cfg),
    }
    described = ConfigContainer()
    described.model.update(**values)
    for name, mask in (("moe_layer_freq", moe_layer_mask), ("window_attn_skip_freq", window_mask)):
        if name in values:
            values[name] = mask(described)
    idle = _idle(cfg)
    for name, theirs in (_FIXED | _FAMILIES[family] | values).items():
        ours = spelt_out[name] if name in spelt_out else cfg.get(f"model.{name}")
        if name not in idle and (ours != theirs if name not in _ONE_IF_UNSET else (ours or 1) != (theirs or 1)):
            found[f"model.{name}"] = f"model.{name} is {show(ours)} here but {show(theirs)} in Transformers"
    chosen, groups = model.moe_router_group_topk or 1, model.moe_router_num_groups or 1
    if model.num_moe_experts and chosen < groups and (best := model.moe_router_topk // chosen) != 2:
        found["model.moe_router_group_topk"] = (
            f"a group of experts is scored by its best {best} here (model.moe_router_topk over "
            "model.moe_router_group_topk) but by its best 2 in Transformers"
        )
    if document.get("rope_interleave") is False:
        found["model.multi_latent_attention"] = (
            "rotary channels are interleaved here but not in Transformers (rope_interleave)"
        )
    return found


def _idle(cfg: ConfigContainer) -> set[str]:
    """The fields that do not change the logits of this config."""
    model, idle = cfg.model, {"attention_dropout", "moe_input_jitter_eps", "mtp_num_layers"}
    if "-" not in decoder_symbols(cfg):
        idle.add("ffn_hidden_size")
    if not model.rope_scaling:
        idle.add("rope_scaling_factor")
    if model.moe_router_score_function != "softmax":
        idle.add("moe_router_pre_softmax")
    if family_of(cfg) == "DeepSeek-V4":
        idle.add("num_query_groups")
    return idle


def describe(cfg: ConfigContainer) -> Values:
    """The nearest `config.json`, in the published models' spelling. `differences` says whether it is exact."""
    model = cfg.model
    kind, name, own = _WRITERS[family_of(cfg)](cfg)
    if model.max_position_embeddings:
        own["max_position_embeddings"] = model.max_position_embeddings
    return {
        "architectures": [f"{name}ForCausalLM"],
        "model_type": kind,
        "vocab_size": model.vocab_size,
        "hidden_size": model.hidden_size,
        "intermediate_size": model.ffn_hidden_size,
        "num_hidden_layers": model.num_layers,
        "num_attention_heads": model.num_attention_heads,
        "num_key_value_heads": model.num_query_groups,
        "max_position_embeddings": model.seq_length,
        "tie_word_embeddings": model.share_embeddings_and_output_weights,
        "attention_dropout": model.attention_dropout,
        "initializer_range": model.init_method_std,
    } | own


type _Described = tuple[str, str, Values]


def _transformer(cfg: ConfigContainer, scaling: Values | None = None) -> Values:
    model = cfg.model
    values = {"hidden_act": "silu", "rms_norm_eps": model.layernorm_epsilon, "rope_theta": model.rotary_base}
    if not model.multi_latent_attention:
        values["head_dim"] = model.kv_channels
    if scaling:
        reach = int(scaling["factor"] * scaling["original_max_position_embeddings"])
        values |= {"rope_scaling": scaling, "max_position_embeddings": max(reach, model.seq_length)}
    return values


def _llama(cfg: ConfigContainer) -> _Described:
    scaling = {
        "rope_type": "llama3",
        "factor": cfg.model.rope_scaling_factor,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }
    values = _transformer(cfg, scaling if cfg.model.rope_scaling else None)
    model, windows = cfg.model, _windows(cfg)
    if model.qk_layernorm or model.add_qkv_bias:
        kinds = ["sliding_attention" if window else "full_attention" for window in window_mask(cfg)]
        values |= windows | {"use_sliding_window": True, "layer_types": kinds} if windows["sliding_window"] else {}
        return ("qwen3", "Qwen3", values) if model.qk_layernorm else ("qwen2", "Qwen2", values)
    return ("mistral", "Mistral", values | windows) if windows["sliding_window"] else ("llama", "Llama", values)


def _windows(cfg: ConfigContainer) -> Values:
    window = cfg.model.window_size
    return {"sliding_window": window[0] + 1 if window and any(window_mask(cfg)) else None}


def _qwen3_moe(cfg: ConfigContainer) -> _Described:
    model = cfg.model
    values = _transformer(cfg) | {
        "num_experts": model.num_moe_experts,
        "moe_intermediate_size": model.moe_ffn_hidden_size,
        "num_experts_per_tok": model.moe_router_topk,
        "norm_topk_prob": not model.moe_router_pre_softmax,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [layer for layer, is_moe in enumerate(moe_layer_mask(cfg)) if not is_moe],
    }
    if is_mixtral(cfg):
        own = {"num_local_experts": model.num_moe_experts, "num_experts_per_tok": model.moe_router_topk}
        width = {"intermediate_size": model.moe_ffn_hidden_size or model.ffn_hidden_size}
        return "mixtral", "Mixtral", _transformer(cfg) | _windows(cfg) | own | width
    windows = _windows(cfg)
    return (
        "qwen3_moe",
        "Qwen3Moe",
        values | (windows | {"use_sliding_window": True} if windows["sliding_window"] else {}),
    )


def _qwen3_next(cfg: ConfigContainer) -> _Described:
    model = cfg.model
    sizes = "num_key_heads num_value_heads key_head_dim value_head_dim conv_kernel_dim"
    values = _qwen3_moe(cfg)[2] | {f"linear_{name}": cfg.get(f"model.linear_{name}") for name in sizes.split()}
    values |= {
        "layer_types": ["linear_attention" if is_delta else "full_attention" for is_delta in delta_net_mask(cfg)],
        "partial_rotary_factor": model.rotary_percent,
        "num_experts": model.num_moe_experts or 1,
        "moe_intermediate_size": model.moe_ffn_hidden_size or model.ffn_hidden_size,
        "shared_expert_intermediate_size": model.moe_shared_expert_intermediate_size or 1,
        "use_sliding_window": False,
    }
    return "qwen3_next", "Qwen3Next", values


def _gpt_oss(cfg: ConfigContainer) -> _Described:
    model = cfg.model
    yarn = {
        "rope_type": "yarn",
        "factor": model.yarn_rotary_scaling_factor,
        "original_max_position_embeddings": model.yarn_original_max_position_embeddings or model.seq_length,
        "beta_fast": model.yarn_beta_fast,
        "beta_slow": model.yarn_beta_slow,
        "truncate": model.yarn_correction_range_round_to_int,
    }
    plain = _transformer(cfg) | {"rope_scaling": {"rope_type": "default"}}  # left out, it would mean YaRN
    values = (_transformer(cfg, yarn) if model.position_embedding_type == "yarn" else plain) | {
        "attention_bias": True,
        "intermediate_size": model.moe_ffn_hidden_size or model.ffn_hidden_size,
        "num_local_experts": model.num_moe_experts or 1,
        "num_experts_per_tok": model.moe_router_topk,
        "swiglu_limit": model.activation_func_clamp_value or 7.0,
        "sliding_window": (model.window_size or [127])[0] + 1,
        "layer_types": ["sliding_attention" if window else "full_attention" for window in window_mask(cfg)],
    }
    return "gpt_oss", "GptOss", values


def _sigmoid_routed(cfg: ConfigContainer) -> Values:
    model = cfg.model
    return {
        "n_routed_experts": model.num_moe_experts or 1,
        "moe_intermediate_size": model.moe_ffn_hidden_size or model.ffn_hidden_size,
        "num_experts_per_tok": model.moe_router_topk,
        "n_group": model.moe_router_num_groups or 1,
        "topk_group": model.moe_router_group_topk or 1,
        "routed_scaling_factor": model.moe_router_topk_scaling_factor or 1.0,
        "norm_topk_prob": True,
        "num_nextn_predict_layers": 0,
    }


def _deepseek_v3(cfg: ConfigContainer) -> _Described:
    model, routed = cfg.model, _sigmoid_routed(cfg)
    yarn = {
        "type": "yarn",
        "factor": model.rotary_scaling_factor,
        "original_max_position_embeddings": model.original_max_position_embeddings,
        "beta_fast": float(cfg.get("model.beta_fast")),
        "beta_slow": float(cfg.get("model.beta_slow")),
        "mscale": cfg.get("model.mscale") if model.mscale_all_dim else 1.0,  # Transformers reads both or neither
        "mscale_all_dim": model.mscale_all_dim,
    }
    values = _transformer(cfg, yarn if model.rope_type == "yarn" else None) | {
        "q_lora_rank": model.q_lora_rank,
        "kv_lora_rank": model.kv_lora_rank,
        "qk_nope_head_dim": model.qk_head_dim,
        "qk_rope_head_dim": model.qk_pos_emb_head_dim,
        "v_head_dim": model.v_head_dim,
        "first_k_dense_replace": [*moe_layer_mask(cfg), 1].index(1),
        "n_shared_experts": (model.moe_shared_expert_intermediate_size or 0) // routed["moe_intermediate_size"] or 1,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
    }
    return "deepseek_v3", "DeepseekV3", values | routed


def _deepseek_v4(cfg: ConfigContainer) -> _Described:
    model, routed, attention = cfg.model, _sigmoid_routed(cfg), decoder_symbols(cfg)[::2]
    yarn = {
        "type": "yarn",
        "factor": model.rotary_scaling_factor,
        "original_max_position_embeddings": model.original_max_position_embeddings,
        "beta_fast": float(cfg.get("model.beta_fast")),
        "beta_slow": float(cfg.get("model.beta_slow")),
    }
    del routed["n_group"], routed["topk_group"]
    values = _transformer(cfg, yarn) | {theirs: cfg.get(f"model.{ours}") or 1 for ours, theirs in V4_SIZES.items()}
    values |= {
        "num_hidden_layers": len(attention),
        "layer_types": [V4_LAYERS.get(symbol, V4_LAYERS["W"]) for symbol in attention],
        "num_hash_layers": model.moe_num_hash_layers,
        "num_key_value_heads": 1,
        "qk_rope_head_dim": model.qk_pos_emb_head_dim,
        "compress_rope_theta": model.csa_compress_rotary_base,
        "intermediate_size": routed["moe_intermediate_size"],
        "n_shared_experts": 1,
        "scoring_func": "sigmoid" if model.moe_router_score_function == "sigmoid" else "sqrtsoftplus",
        "swiglu_limit": model.activation_func_clamp_value or NO_LIMIT,
    }
    return "deepseek_v4", "DeepseekV4", values | routed


def _nemotron_h(cfg: ConfigContainer) -> _Described:
    model = cfg.model
    values = {
        "hybrid_override_pattern": decoder_symbols(cfg),
        "head_dim": model.kv_channels,
        "mlp_hidden_act": "relu2",
        "layer_norm_epsilon": model.layernorm_epsilon,
        "mamba_num_heads": mamba_heads(cfg),
        "mamba_head_dim": model.mamba_head_dim,
        "ssm_state_size": model.mamba_state_dim,
        "n_groups": model.mamba_num_groups,
    }
    if model.num_moe_experts:
        shared = model.moe_shared_expert_intermediate_size or model.moe_ffn_hidden_size
        values |= _sigmoid_routed(cfg)
        values |= {"moe_shared_expert_intermediate_size": shared, "moe_latent_size": model.moe_latent_size}
    return "nemotron_h", "NemotronH", values


_WRITERS = {
    "Llama": _llama,
    "Qwen3 MoE": _qwen3_moe,
    "Qwen3-Next": _qwen3_next,
    "GPT-OSS": _gpt_oss,
    "DeepSeek-V3": _deepseek_v3,
    "DeepSeek-V4": _deepseek_v4,
    "Nemotron-H": _nemotron_h,
    "Nemotron MoE": _nemotron_h,
}
