"""The Nemotron-H and Nemotron 3 architectures, and the tuning that their recipes share."""

from perf_recipes.config import ConfigContainer
from perf_recipes.tuning import benchmark

__all__ = ["ConfigContainer", "nemotron_3_5_lightning", "nemotron_3_nano", "nemotron_3_super", "nemotronh_56b"]

LIGHTNING_MODEL_ID = "nvidia/NVIDIA-Nemotron-3.5-Lightning-30B-A3B-BF16"
LIGHTNING_MODEL_REVISION = "b3caaabed0263651a17dc1f2d4ce97e794f76c44"


def _hybrid(hf_model_id: str, pattern: str) -> ConfigContainer:
    """Mamba layers carry position, so attention has no positional embedding."""
    cfg = ConfigContainer()
    cfg.model.update(
        hf_model_id=hf_model_id,
        hybrid_layer_pattern=pattern,
        is_hybrid_model=True,
        num_layers=len(pattern),
        seq_length=8192,
        vocab_size=131072,
        activation_func="squared_relu",
        gated_linear_unit=False,
        position_embedding_type="none",
        kv_channels=128,
        mtp_num_layers=0,
    )
    return cfg


def nemotronh_56b() -> ConfigContainer:
    """Nemotron-H 56B, untuned."""
    cfg = _hybrid("nvidia/Nemotron-H-56B-Base-8K", "M-M-M-M*-" + "M-M-M-M-M*-" * 9 + "M-M-M-M-M-")
    cfg.model.update(
        hidden_size=8192,
        ffn_hidden_size=32768,
        num_attention_heads=64,
        num_query_groups=8,
        mamba_num_heads=256,
        mamba_state_dim=256,
    )
    return cfg


def _nemotron_3(hf_model_id: str, pattern: str) -> ConfigContainer:
    cfg = _hybrid(hf_model_id, pattern)
    cfg.model.update(
        num_attention_heads=32,
        num_query_groups=2,
        moe_router_num_groups=1,
        moe_router_group_topk=1,
        moe_router_score_function="sigmoid",
        moe_router_enable_expert_bias=True,
        moe_router_dtype="fp32",
        moe_router_load_balancing_type="seq_aux_loss",
        moe_aux_loss_coeff=1e-4,
        expert_tensor_parallel_size=1,
    )
    return cfg


def nemotron_3_nano() -> ConfigContainer:
    """Nemotron 3 Nano 30B-A3B, untuned."""
    cfg = _nemotron_3("nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME")
    cfg.model.update(
        hidden_size=2688,
        ffn_hidden_size=1856,
        init_method_std=0.0173,
        mamba_num_heads=64,
        num_moe_experts=128,
        moe_ffn_hidden_size=1856,
        moe_shared_expert_intermediate_size=3712,
        moe_router_topk=6,
        moe_router_topk_scaling_factor=2.5,
    )
    cfg.optimizer.update(lr=1.6e-3, min_lr=1.6e-5)
    return cfg


def add_shared_mtp(cfg: ConfigContainer) -> None:
    """Predict two more tokens, with one attention and one MoE layer that both depths share."""
    cfg.model.update(
        mtp_num_layers=2, mtp_hybrid_override_pattern="*E", mtp_use_repeated_layer=True, mtp_loss_scaling_factor=0.3
    )


def nemotron_3_5_lightning() -> ConfigContainer:
    """Nemotron 3.5 Lightning 30B-A3B, untuned: Nano with multi-token prediction."""
    cfg = nemotron_3_nano()
    cfg.model.update(hf_model_id=LIGHTNING_MODEL_ID, hf_model_revision=LIGHTNING_MODEL_REVISION)
    add_shared_mtp(cfg)
    return cfg


def nemotron_3_super() -> ConfigContainer:
    """Nemotron 3 Super 120B-A12B, untuned. Its routed experts work in a latent space a quarter as wide."""
    pattern = "MEMEMEM*E" * 3 + "MEMEMEMEM*E" * 4 + "MEMEMEM*EMEMEMEME"
    cfg = _nemotron_3("nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16", pattern)
    cfg.model.update(
        hidden_size=4096,
        ffn_hidden_size=2688,
        init_method_std=0.014,
        mamba_num_heads=128,
        num_moe_experts=512,
        moe_ffn_hidden_size=2688,
        moe_shared_expert_intermediate_size=5376,
        moe_latent_size=1024,
        moe_router_topk=22,
        moe_router_topk_scaling_factor=5.0,
        calculate_per_token_loss=True,
    )
    add_shared_mtp(cfg)
    cfg.optimizer.update(lr=4.5e-4, min_lr=4.5e-6)
    cfg.scheduler.update(lr_decay_style="WSD", lr_wsd_decay_iters=10, start_weight_decay=0.1, end_weight_decay=0.1)
    return cfg


def nemotron_3_tuned(cfg: ConfigContainer) -> ConfigContainer:
    """Add what all the Nemotron 3 recipes share to an architecture."""
    benchmark(cfg)
    cfg.model.update(
        attention_backend="fused",
        apply_rope_fusion=True,
        bias_dropout_fusion=True,
        use_fused_weighted_squared_relu=True,
    )
    cfg.train.global_batch_size = 512
    return cfg


def protect_sensitive_layers(cfg: ConfigContainer) -> None:
    """Keep out of NVFP4 the parts of Nemotron 3 Super that its training recipe keeps in higher precision."""
    cfg.mixed_precision.update(first_last_layers_bf16=True, num_layers_at_end_in_bf16=14)
    cfg.model.quant_recipe = {
        "*mtp.layers.*": "bf16",
        "*.linear_qkv": "bf16",
        "*.linear_proj": "bf16",
        "*.fc1_latent_proj": "bf16",
        "*.fc2_latent_proj": "bf16",
        "*.mixer.out_proj": "mxfp8",
    }
