"""The Hugging Face Transformers model that has the same architecture as one of our configs, MTP aside."""

import transformers

from perf_recipes.config import padded_vocab_size


def transformers_model(cfg, **implementations):
    """A randomly initialised model in training mode; `implementations` are e.g. `attn_implementation="sdpa"`."""
    return transformers.AutoModelForCausalLM.from_config(transformers_config(cfg), **implementations).train()


def transformers_config(cfg):
    model = cfg.model
    common = {
        "vocab_size": padded_vocab_size(cfg),
        "hidden_size": model.hidden_size,
        "intermediate_size": model.ffn_hidden_size,
        "num_attention_heads": model.num_attention_heads,
        "num_key_value_heads": model.num_query_groups,
        "initializer_range": model.init_method_std,
        "tie_word_embeddings": model.share_embeddings_and_output_weights,
        "pad_token_id": None,
        "use_cache": False,
    }
    if model.enable_mhc_connections:
        return _deepseek_v4(model, common)
    if model.hybrid_layer_pattern is not None:
        return _nemotron_h(model, common)
    common.update(num_hidden_layers=model.num_layers, rms_norm_eps=model.layernorm_epsilon)
    if model.multi_latent_attention:
        return _deepseek_v3(model, common)
    if model.softmax_type == "learnable":
        return _gpt_oss(model, common)
    if model.experimental_attention_variant:
        return _qwen3_next(model, common)
    if model.num_moe_experts and not model.qk_layernorm:
        return _mixtral(model, common)
    return _qwen3(model, common) if model.num_moe_experts else _llama(model, common)


def _routing(model):
    return {
        "n_routed_experts": model.num_moe_experts,
        "moe_intermediate_size": model.moe_ffn_hidden_size,
        "num_experts_per_tok": model.moe_router_topk,
        "n_group": model.moe_router_num_groups,
        "topk_group": model.moe_router_group_topk,
        "routed_scaling_factor": model.moe_router_topk_scaling_factor,
    }


def _llama(model, common):
    kind = transformers.Qwen2Config if model.add_qkv_bias else transformers.LlamaConfig
    if model.window_size and model.add_qkv_bias:
        full = model.window_attn_skip_freq.index(1)
        common |= {"use_sliding_window": True, "sliding_window": model.window_size[0] + 1, "max_window_layers": full}
    elif model.window_size:
        kind, common = transformers.MistralConfig, common | {"sliding_window": model.window_size[0] + 1}
    return kind(
        **common,
        head_dim=model.kv_channels,
        max_position_embeddings=model.seq_length,
        rope_parameters={"rope_type": "default", "rope_theta": model.rotary_base},
    )


def _qwen3(model, common):
    return transformers.Qwen3MoeConfig(
        **common,
        head_dim=model.kv_channels,
        num_experts=model.num_moe_experts,
        num_experts_per_tok=model.moe_router_topk,
        moe_intermediate_size=model.moe_ffn_hidden_size,
        norm_topk_prob=True,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
    )


def _mixtral(model, common):
    return transformers.MixtralConfig(
        **common | {"intermediate_size": model.moe_ffn_hidden_size},
        head_dim=model.kv_channels,
        num_local_experts=model.num_moe_experts,
        num_experts_per_tok=model.moe_router_topk,
    )


def _qwen3_next(model, common):
    # Its defaults are the published share of rotated channels, and full attention in every fourth layer.
    return transformers.Qwen3NextConfig(
        **common,
        head_dim=model.kv_channels,
        linear_num_key_heads=model.linear_num_key_heads,
        linear_num_value_heads=model.linear_num_value_heads,
        linear_key_head_dim=model.linear_key_head_dim,
        linear_value_head_dim=model.linear_value_head_dim,
        num_experts=model.num_moe_experts,
        num_experts_per_tok=model.moe_router_topk,
        moe_intermediate_size=model.moe_ffn_hidden_size,
        shared_expert_intermediate_size=model.moe_shared_expert_intermediate_size,
        rope_parameters={"rope_type": "default", "rope_theta": 1e7},
    )


def _gpt_oss(model, common):
    # Its defaults are the published YaRN settings and the alternation of windowed and full layers.
    return transformers.GptOssConfig(
        **common | {"intermediate_size": model.moe_ffn_hidden_size},
        head_dim=model.kv_channels,
        num_local_experts=model.num_moe_experts,
        num_experts_per_tok=model.moe_router_topk,
        swiglu_limit=model.activation_func_clamp_value,
        sliding_window=model.window_size[0] + 1,
    )


def _deepseek_v3(model, common):
    # As in DeepSeek-V3's published config.json, so that our recipe's own YaRN settings are under test.
    yarn = {"factor": 40.0, "original_max_position_embeddings": 4096, "beta_fast": 32.0, "beta_slow": 1.0}
    if "Kimi" in (model.hf_model_id or ""):  # and as in Kimi-K2's
        yarn |= {"factor": 32.0, "beta_fast": 1.0, "rope_theta": 50000.0}
    return transformers.DeepseekV3Config(
        **common,
        **_routing(model),
        first_k_dense_replace=model.moe_layer_freq.index(1),
        n_shared_experts=model.moe_shared_expert_intermediate_size // model.moe_ffn_hidden_size,
        q_lora_rank=model.q_lora_rank,
        kv_lora_rank=model.kv_lora_rank,
        qk_nope_head_dim=model.qk_head_dim,
        qk_rope_head_dim=model.qk_pos_emb_head_dim,
        v_head_dim=model.v_head_dim,
        max_position_embeddings=163840,
        rope_parameters={"rope_type": "yarn", "rope_theta": 10000.0, "mscale": 1.0, "mscale_all_dim": 1.0, **yarn},
    )


def _deepseek_v4(model, common):
    # YaRN is as in the published config.json, and the defaults are its rotary bases, scores and routing scale.
    yarn = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 65536}
    del common["intermediate_size"]
    return transformers.DeepseekV4Config(
        **common,
        num_hidden_layers=model.num_layers // 2,
        compress_ratios=[{"W": 0, "C": 4, "H": 128}[symbol] for symbol in model.hybrid_layer_pattern[::2]],
        num_hash_layers=model.moe_num_hash_layers,
        head_dim=model.v_head_dim,
        qk_rope_head_dim=model.qk_pos_emb_head_dim,
        q_lora_rank=model.q_lora_rank,
        sliding_window=model.csa_window_size,
        o_groups=model.output_projection_groups,
        o_lora_rank=model.output_projection_lora_rank,
        index_n_heads=model.dsa_indexer_n_heads,
        index_head_dim=model.dsa_indexer_head_dim,
        index_topk=model.dsa_indexer_topk,
        hc_sinkhorn_iters=model.mhc_sinkhorn_iterations,
        swiglu_limit=model.activation_func_clamp_value,
        n_routed_experts=model.num_moe_experts,
        moe_intermediate_size=model.moe_ffn_hidden_size,
        num_experts_per_tok=model.moe_router_topk,
        rope_parameters=yarn,
    )


def _nemotron_h(model, common):
    if model.num_moe_experts:
        common |= _routing(model) | {
            "moe_shared_expert_intermediate_size": model.moe_shared_expert_intermediate_size,
            "moe_latent_size": model.moe_latent_size,
        }
    return transformers.NemotronHConfig(
        **common,
        hybrid_override_pattern=model.hybrid_layer_pattern,
        head_dim=model.kv_channels,
        layer_norm_epsilon=model.layernorm_epsilon,
        mamba_num_heads=model.mamba_num_heads,
        mamba_head_dim=model.mamba_head_dim,
        ssm_state_size=model.mamba_state_dim,
        n_groups=model.mamba_num_groups,
    )
