"""The Qwen3 mixture-of-experts architectures, and the tuning that their recipes share."""

from perf_recipes.config import ConfigContainer

__all__ = ["ConfigContainer", "qwen3_30b_a3b", "qwen3_235b_a22b"]


def qwen3_30b_a3b() -> ConfigContainer:
    """Qwen3 30B-A3B, untuned. Every layer is MoE, with no shared expert."""
    cfg = ConfigContainer()
    cfg.model.update(
        hf_model_id="Qwen/Qwen3-30B-A3B",
        num_layers=48,
        hidden_size=2048,
        ffn_hidden_size=6144,
        seq_length=4096,
        vocab_size=151936,
        layernorm_epsilon=1e-6,
        num_attention_heads=32,
        num_query_groups=4,
        kv_channels=128,
        qk_layernorm=True,
        rotary_base=1_000_000.0,
        num_moe_experts=128,
        moe_ffn_hidden_size=768,
        moe_router_topk=8,
        moe_aux_loss_coeff=1e-3,
        expert_tensor_parallel_size=1,
    )
    return cfg


def qwen3_235b_a22b() -> ConfigContainer:
    """Qwen3 235B-A22B, untuned."""
    cfg = qwen3_30b_a3b()
    cfg.model.update(
        hf_model_id="Qwen/Qwen3-235B-A22B",
        num_layers=94,
        hidden_size=4096,
        ffn_hidden_size=12288,
        num_attention_heads=64,
        moe_ffn_hidden_size=1536,
    )
    return cfg
