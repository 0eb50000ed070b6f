"""The Kimi-K2 architecture, and the tuning that its recipes share."""

from perf_recipes.config import ConfigContainer
from perf_recipes.tuning import Precision, benchmark, gather_in_bf16, recompute, set_precision

__all__ = ["ConfigContainer", "kimi_k2"]


def kimi_k2() -> ConfigContainer:
    """Kimi-K2, untuned: 1.03T parameters, in DeepSeek-V3's kinds of layer."""
    cfg = ConfigContainer()
    cfg.model.update(
        hf_model_id="moonshotai/Kimi-K2-Instruct",
        num_layers=61,
        hidden_size=7168,
        ffn_hidden_size=18432,
        seq_length=4096,
        vocab_size=163840,
        make_vocab_size_divisible_by=1280,
        layernorm_epsilon=1e-6,
        num_attention_heads=64,
        num_query_groups=64,
        kv_channels=64,
        qk_layernorm=True,
        multi_latent_attention=True,
        q_lora_rank=1536,
        kv_lora_rank=512,
        qk_head_dim=128,
        qk_pos_emb_head_dim=64,
        v_head_dim=128,
        rotary_base=50000.0,
        rotary_scaling_factor=32.0,
        beta_fast=1.0,
        mscale_all_dim=1.0,
        num_moe_experts=384,
        moe_layer_freq=[0] + [1] * 60,
        moe_ffn_hidden_size=2048,
        moe_shared_expert_intermediate_size=2048,
        moe_router_topk=8,
        moe_router_num_groups=1,
        moe_router_group_topk=1,
        moe_router_score_function="sigmoid",
        moe_router_pre_softmax=True,
        moe_router_topk_scaling_factor=2.827,
        moe_router_enable_expert_bias=True,
        moe_router_dtype="fp32",
        moe_router_load_balancing_type="seq_aux_loss",
        moe_aux_loss_coeff=1e-3,
        expert_tensor_parallel_size=1,
    )
    return cfg


def kimi_k2_tuned() -> ConfigContainer:
    """What all the recipes share: sixteen stages, and Muon on each rank's own part of a matrix."""
    cfg = benchmark(kimi_k2())
    cfg.model.update(
        apply_rope_fusion=True,
        bias_activation_fusion=True,
        bias_dropout_fusion=True,
        moe_router_fusion=True,
        deallocate_pipeline_outputs=False,
        pipeline_model_parallel_layout="Et*4|(t*4|)*14tL",
    )
    recompute(cfg, "mla_up_proj")
    cfg.optimizer.update(
        optimizer="muon",
        use_distributed_optimizer=False,
        use_layer_wise_distributed_optimizer=True,
        adam_beta2=0.999,
        muon_nesterov=True,
        muon_tp_mode="blockwise",
    )
    cfg.comm_overlap.overlap_param_gather = False
    cfg.ddp.update(average_in_collective=True, bucket_size=None)
    cfg.dist.enable_megatron_core_experimental = True
    cfg.train.global_batch_size = 2048
    return cfg


def quantized(cfg: ConfigContainer, precision: Precision) -> ConfigContainer:
    """Return `cfg` with quantized matmuls. Its weights stay in BF16, which sharded Muon can always gather."""
    set_precision(cfg, precision)
    gather_in_bf16(cfg)
    return cfg
