"""The GPT-OSS architectures, and the tuning that their recipes share."""

from perf_recipes.config import ConfigContainer

__all__ = ["ConfigContainer", "gpt_oss_20b", "gpt_oss_120b"]


def gpt_oss_20b() -> ConfigContainer:
    """GPT-OSS 20B, untuned. Every head has a learned sink, and the odd layers see only the last 128 tokens."""
    cfg = ConfigContainer()
    cfg.model.update(
        hf_model_id="openai/gpt-oss-20b",
        num_layers=24,
        hidden_size=2880,
        ffn_hidden_size=2880,
        seq_length=4096,
        vocab_size=201088,
        add_bias_linear=True,
        add_qkv_bias=True,
        activation_func="quick_gelu",
        activation_func_clamp_value=7.0,
        glu_linear_offset=1.0,
        num_attention_heads=64,
        num_query_groups=8,
        kv_channels=64,
        softmax_type="learnable",
        window_size=[127, 0],
        window_attn_skip_freq=2,
        position_embedding_type="yarn",
        rotary_base=150_000.0,
        yarn_rotary_scaling_factor=32.0,
        yarn_original_max_position_embeddings=4096,
        yarn_correction_range_round_to_int=False,
        num_moe_experts=32,
        moe_ffn_hidden_size=2880,
        moe_router_topk=4,
        moe_router_load_balancing_type="none",
        expert_tensor_parallel_size=1,
    )
    return cfg


def gpt_oss_120b() -> ConfigContainer:
    """GPT-OSS 120B, untuned."""
    cfg = gpt_oss_20b()
    cfg.model.update(hf_model_id="openai/gpt-oss-120b", num_layers=36, num_moe_experts=128)
    return cfg
