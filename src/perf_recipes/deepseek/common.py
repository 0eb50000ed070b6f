"""The DeepSeek-V3 architecture, and the tuning that its recipes share."""

from perf_recipes.config import ConfigContainer
from perf_recipes.tuning import benchmark, bf16_moments, dispatch, parallelize

__all__ = ["ConfigContainer", "deepseek_v3"]

SIXTEEN_STAGES = "Et*4|(t*4|)*14tmL"
"""The usual layout. It leaves the last stage room for MTP and the loss."""


def deepseek_v3() -> ConfigContainer:
    """DeepSeek-V3, untuned: 671B parameters, and 11.6B more in one multi-token prediction layer."""
    cfg = ConfigContainer()
    cfg.model.update(
        hf_model_id="deepseek-ai/DeepSeek-V3",
        num_layers=61,
        hidden_size=7168,
        ffn_hidden_size=18432,
        seq_length=4096,
        vocab_size=129280,
        make_vocab_size_divisible_by=1280,
        layernorm_epsilon=1e-6,
        init_method_std=0.006,
        num_attention_heads=128,
        num_query_groups=128,
        kv_channels=64,
        qk_layernorm=True,
        multi_latent_attention=True,
        q_lora_rank=1536,
        kv_lora_rank=512,
        qk_head_dim=128,
        qk_pos_emb_head_dim=64,
        v_head_dim=128,
        rotary_scaling_factor=40.0,
        mscale_all_dim=1.0,
        num_moe_experts=256,
        moe_layer_freq=[0] * 3 + [1] * 58,
        moe_ffn_hidden_size=2048,
        moe_shared_expert_intermediate_size=2048,
        moe_router_topk=8,
        moe_router_num_groups=8,
        moe_router_group_topk=4,
        moe_router_score_function="sigmoid",
        moe_router_pre_softmax=True,
        moe_router_topk_scaling_factor=2.5,
        moe_router_enable_expert_bias=True,
        moe_router_dtype="fp32",
        moe_router_load_balancing_type="seq_aux_loss",
        moe_aux_loss_coeff=1e-4,
        expert_tensor_parallel_size=1,
        mtp_num_layers=1,
    )
    return cfg


def deepseek_v3_tuned() -> ConfigContainer:
    """What all the recipes share."""
    cfg = benchmark(deepseek_v3())
    cfg.model.update(
        apply_rope_fusion=True,
        bias_activation_fusion=True,
        bias_dropout_fusion=True,
        moe_router_fusion=True,
        deallocate_pipeline_outputs=False,  # To free an output, a stage must wait until it has been sent.
        pipeline_model_parallel_layout=SIXTEEN_STAGES,
    )
    dispatch(cfg, "hybridep")
    cfg.dist.enable_megatron_core_experimental = True
    cfg.ddp.average_in_collective = True
    bf16_moments(cfg)
    cfg.train.global_batch_size = 4096
    return cfg


def allow_nondeterminism(cfg: ConfigContainer, allowed: bool) -> None:
    """Say whether Transformer Engine may choose kernels whose results vary from run to run, as fused experts' do."""
    cfg.env_vars["NVTE_ALLOW_NONDETERMINISTIC_ALGO"] = int(allowed)


def thirteen_layers(cfg: ConfigContainer, *, ep: int, tp: int = 1) -> ConfigContainer:
    """Keep the three dense layers, ten MoE layers and MTP at their real shapes, without a pipeline."""
    parallelize(cfg, tp=tp, ep=ep)
    cfg.model.update(num_layers=13, moe_layer_freq=[0] * 3 + [1] * 10)
    return cfg


def capture_optimizer(cfg: ConfigContainer) -> None:
    """Give the optimizer's step a CUDA graph of its own, for which Adam needs whole FP32 main weights."""
    cfg.optimizer.update(optimizer_cuda_graph=True, store_param_remainders=False)
