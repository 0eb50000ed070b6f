"""The DeepSeek-V4 architectures, and the tuning that their recipes share."""

from itertools import accumulate, pairwise

from perf_recipes import tuning
from perf_recipes.config import ConfigContainer
from perf_recipes.config.layers import decoder_symbols
from perf_recipes.deepseek.common import allow_nondeterminism


def deepseek_v4_flash() -> ConfigContainer:
    """DeepSeek-V4-Flash, untuned: 284B parameters in 43 pairs of attention and MoE, and one more pair for MTP."""
    cfg = ConfigContainer()
    cfg.model.update(
        hf_model_id="deepseek-ai/DeepSeek-V4-Flash",
        hybrid_layer_pattern="WEWE" + "CEHE" * 20 + "CE",
        is_hybrid_model=True,
        num_layers=86,
        hidden_size=4096,
        ffn_hidden_size=2048,
        vocab_size=129280,
        make_vocab_size_divisible_by=1280,
        layernorm_epsilon=1e-6,
        activation_func_clamp_value=10.0,
        experimental_attention_variant="dsv4_hybrid",
        multi_latent_attention=True,
        num_attention_heads=64,
        num_query_groups=1,
        kv_channels=512,
        v_head_dim=512,
        q_lora_rank=1024,
        qk_layernorm=True,
        csa_compress_rotary_base=160000.0,
        rotary_scaling_factor=16.0,
        original_max_position_embeddings=65536,
        mscale_all_dim=1.0,
        dsa_indexer_n_heads=64,
        dsa_indexer_head_dim=128,
        dsa_indexer_topk=512,
        dsa_indexer_loss_coeff=0.01,
        dsa_indexer_use_sparse_loss=True,
        enable_mhc_connections=True,
        mhc_norm_eps_inside_sqrt=True,
        num_moe_experts=256,
        moe_ffn_hidden_size=2048,
        moe_shared_expert_intermediate_size=2048,
        moe_router_topk=6,
        moe_router_score_function="sqrtsoftplus",
        moe_router_topk_scaling_factor=1.5,
        moe_router_enable_expert_bias=True,
        moe_router_dtype="fp32",
        moe_router_load_balancing_type="none",
        moe_num_hash_layers=3,
        hash_moe_vocab_size=129280,
        expert_tensor_parallel_size=1,
        mtp_num_layers=1,
        mtp_hybrid_override_pattern="WE",
    )
    return cfg


def deepseek_v4_pro() -> ConfigContainer:
    """DeepSeek-V4-Pro, untuned: 1.6T parameters in 61 pairs, and one more pair for MTP."""
    cfg = deepseek_v4_flash()
    cfg.model.update(
        hf_model_id="deepseek-ai/DeepSeek-V4-Pro",
        hybrid_layer_pattern="HEHE" + "CEHE" * 29 + "CE",
        num_layers=122,
        hidden_size=7168,
        ffn_hidden_size=3072,
        num_attention_heads=128,
        q_lora_rank=1536,
        output_projection_groups=16,
        dsa_indexer_topk=1024,
        num_moe_experts=384,
        moe_ffn_hidden_size=3072,
        moe_shared_expert_intermediate_size=3072,
        moe_router_topk_scaling_factor=2.5,
    )
    return cfg


def tuned(cfg: ConfigContainer) -> ConfigContainer:
    """What all the recipes share."""
    tuning.benchmark(cfg).model.update(
        apply_rope_fusion=True, bias_dropout_fusion=True, cross_entropy_fusion_impl="native"
    )
    cfg.model.update(use_fused_mhc=True, mhc_norm_eps_inside_sqrt=False)
    cfg.set("model.dsa_kernel_backend", "cudnn")
    cfg.dist.enable_megatron_core_experimental = True
    cfg.optimizer.update(lr=2.7e-4, min_lr=2.7e-5, adam_eps=1e-20)
    cfg.scheduler.update(start_weight_decay=0.1, end_weight_decay=0.1)
    tuning.bf16_moments(cfg)
    allow_nondeterminism(cfg, False)
    return cfg


def in_mxfp8(cfg: ConfigContainer) -> ConfigContainer:
    """What the MXFP8 recipes share, with a balancing loss and a shorter rotary range than the released models'."""
    tuning.set_precision(tuned(cfg), "fp8mx")
    cfg.model.update(
        moe_router_fusion=True,
        moe_router_padding_for_quantization=True,
        moe_router_load_balancing_type="seq_aux_loss",
        moe_aux_loss_coeff=1e-4,
        rotary_scaling_factor=4.0,
        csa_compress_rotary_base=40000.0,
    )
    cfg.env_vars["NVTE_CUTEDSL_FUSED_GROUPED_MLP"] = 1
    cfg.train.manual_gc_interval = 10
    return cfg


def flash_tuned() -> ConfigContainer:
    """Flash in MXFP8 with NCCL EP, for a batch of 2,048."""
    cfg = in_mxfp8(deepseek_v4_flash())
    tuning.dispatch(cfg, "ncclep")
    return tuning.vary(cfg, batch=2048)


def split(cfg: ConfigContainer, *pairs: int) -> None:
    """Give each pipeline stage so many pairs of attention and MoE."""
    layers, cuts = decoder_symbols(cfg), [0, *accumulate(2 * count for count in pairs)]
    cfg.model.hybrid_layer_pattern = "|".join(layers[start:end] for start, end in pairwise(cuts))


def sixteen_pairs(cfg: ConfigContainer) -> ConfigContainer:
    """Keep the first 16 pairs and MTP at their real shapes, on one pipeline rank."""
    tuning.parallelize(cfg, cp=cfg.model.context_parallel_size, ep=cfg.model.expert_model_parallel_size)
    cfg.model.update(hybrid_layer_pattern=decoder_symbols(cfg)[:32], num_layers=32)
    return cfg
