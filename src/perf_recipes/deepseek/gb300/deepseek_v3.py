"""DeepSeek-V3 on GB300."""

from perf_recipes import tuning
from perf_recipes.deepseek import common
from perf_recipes.deepseek.common import ConfigContainer, deepseek_v3_tuned
from perf_recipes.tuning import recipe, vary


@recipe
def deepseek_v3_pretrain_256gpu_gb300_bf16_config() -> ConfigContainer:
    """256 GPUs in BF16: four pipeline ranks, each an expert group of 64 inside one rack."""
    cfg = deepseek_v3_tuned()
    tuning.parallelize(cfg, pp=4, vp=4, ep=64)
    tuning.layer_graphs(cfg, "attn", "moe_router", "moe_preprocess")
    tuning.recompute(cfg, "moe_act")
    tuning.cudnn_norms(cfg)
    cfg.train.global_batch_size = 2048  # As in NVIDIA's DeepSeek-V3 WorkloadRun guide, which also fixes HybridEP.
    cfg.env_vars["TORCH_CPP_LOG_LEVEL"] = "ERROR"
    return cfg


@recipe
def deepseek_v3_pretrain_256gpu_gb300_fp8cs_config() -> ConfigContainer:
    """256 GPUs in FP8 with current scaling: two pipeline ranks and microbatches of two, without graphs."""
    cfg = deepseek_v3_tuned()
    tuning.set_precision(cfg, "fp8cs")
    tuning.parallelize(cfg, pp=2, vp=8, ep=32)
    tuning.recompute(cfg, "mla_up_proj")
    cfg.train.micro_batch_size = 2
    return cfg


@recipe
def deepseek_v3_pretrain_256gpu_gb300_fp8mx_config() -> ConfigContainer:
    """256 GPUs in MXFP8, attention and LM head included, with the whole step in one graph and no recompute."""
    cfg = deepseek_v3_tuned()
    tuning.set_precision(cfg, "fp8mx")
    tuning.parallelize(cfg, pp=2, vp=8, ep=32)
    tuning.dispatch(cfg, "ncclep")
    tuning.recompute(cfg)
    tuning.cudnn_norms(cfg)
    tuning.overlap_experts_in_one_graph(cfg)
    cfg.mixed_precision.fp8_dot_product_attention = True
    cfg.model.fp8_output_proj = True
    return cfg


@recipe
def deepseek_v3_pretrain_256gpu_gb300_nvfp4_config() -> ConfigContainer:
    """256 GPUs in NVFP4, with MXFP8 attention and a BF16 LM head, whose stage gives up its decoder layer."""
    cfg = deepseek_v3_pretrain_256gpu_gb300_fp8mx_config()
    tuning.set_precision(cfg, "nvfp4")
    cfg.model.update(
        fp8_output_proj=False, mla_down_proj_fusion=True, pipeline_model_parallel_layout="Et*5|(t*4|)*14mL"
    )
    cfg.env_vars["TORCH_NCCL_AVOID_RECORD_STREAMS"] = 1
    return cfg


@recipe
def deepseek_v3_pretrain_256gpu_gb300_fp8mx_deterministic_config() -> ConfigContainer:
    """256 GPUs in MXFP8: the same result on every run."""
    return tuning.deterministic(deepseek_v3_pretrain_256gpu_gb300_fp8mx_config())


@recipe
def deepseek_v3_pretrain_256gpu_gb300_fp8mx_large_scale_config() -> ConfigContainer:
    """256 GPUs in MXFP8: the few microbatches that each rank gets in a job of thousands of GPUs."""
    cfg = vary(deepseek_v3_pretrain_256gpu_gb300_fp8mx_config(), batch=256)
    tuning.parallelize(cfg, pp=4, vp=4, ep=64)
    return cfg


@recipe
def deepseek_v3_pretrain_256gpu_gb300_fp8mx_partial_cg_dev_config() -> ConfigContainer:
    """256 GPUs in MXFP8: dropless experts under combined 1F1B, with graphs around them."""
    cfg = vary(deepseek_v3_tuned(), "fp8mx", batch=8192)
    tuning.parallelize(cfg, pp=4, vp=4, ep=64)
    tuning.layer_graphs(cfg, "attn", "moe_router", "moe_preprocess")
    tuning.combined_1f1b(cfg)
    cfg.model.update(cuda_graph_warmup_steps=1, moe_router_padding_for_quantization=True)
    cfg.dist.enable_megatron_core_experimental = False
    cfg.train.manual_gc_interval = 10
    return cfg


@recipe
def deepseek_v3_pretrain_64gpu_gb300_fp8mx_proxy_config() -> ConfigContainer:
    """64 GPUs in MXFP8: a debugging proxy of 13 layers on one rack."""
    cfg = common.thirteen_layers(deepseek_v3_pretrain_256gpu_gb300_fp8mx_config(), ep=32)
    common.allow_nondeterminism(cfg, True)
    return cfg


def _sharded(precision: tuning.Precision) -> ConfigContainer:
    """Megatron-FSDP in place of a pipeline. Each rank runs every layer, so attention's activations go to the host."""
    cfg = vary(deepseek_v3_tuned(), precision, batch=256, micro=2)
    tuning.parallelize(cfg, ep=64)
    tuning.fsdp(cfg)
    tuning.recompute(cfg, "layernorm", "mla_up_proj")
    tuning.offload(cfg, "core_attn", "attn_proj")
    if precision == "fp8mx":
        tuning.cudnn_norms(cfg)
        cfg.model.update(fp8_output_proj=True, moe_router_dtype=None)
    return cfg


@recipe
def deepseek_v3_pretrain_64gpu_gb300_bf16_fsdp_config() -> ConfigContainer:
    """64 GPUs in BF16: the whole model on one rack."""
    return _sharded("bf16")


@recipe
def deepseek_v3_pretrain_64gpu_gb300_fp8mx_fsdp_config() -> ConfigContainer:
    """64 GPUs in MXFP8: the whole model on one rack."""
    cfg = _sharded("fp8mx")
    tuning.dispatch(cfg, "ncclep")
    return cfg


@recipe
def deepseek_v3_pretrain_64gpu_gb300_fp8mx_mfsdpv2_config() -> ConfigContainer:
    """64 GPUs in MXFP8: the second version of Megatron-FSDP, with the whole step in one graph."""
    cfg = vary(deepseek_v3_pretrain_64gpu_gb300_fp8mx_fsdp_config(), batch=64, micro=1)
    tuning.static_moe(cfg)
    cfg.ddp.update(megatron_fsdp_version=2)
    cfg.model.update(fine_grained_offloading_max_inflight_offloads=1, high_priority_a2a_comm_stream=True)
    cfg.env_vars["TORCH_NCCL_AVOID_RECORD_STREAMS"] = 1
    return cfg


def _hybrid_sharded() -> ConfigContainer:
    """Weights are sharded within each of four groups of ranks, and only optimizer state across the groups."""
    cfg = vary(_sharded("fp8mx"), micro=1)
    tuning.static_moe(cfg)
    cfg.ddp.update(
        num_distributed_optimizer_instances=4,
        outer_dp_sharding_strategy="optim",
        megatron_fsdp_cuda_graph_mode=True,
        fsdp_all_gather_in_start_param_sync=False,
    )
    cfg.model.update(fine_grained_offloading_max_inflight_offloads=1)
    return cfg


@recipe
def deepseek_v3_pretrain_128gpu_gb300_fp8mx_hsdp_config() -> ConfigContainer:
    """128 GPUs in MXFP8: hybrid sharding over expert groups of 32."""
    cfg = _hybrid_sharded()
    tuning.parallelize(cfg, ep=32)
    tuning.recompute(cfg, "layernorm", "mla_up_proj")
    common.allow_nondeterminism(cfg, True)
    cfg.model.moe_hybridep_num_sms_preprocessing = 108
    return cfg


@recipe
def deepseek_v3_pretrain_256gpu_gb300_fp8mx_hsdp_config() -> ConfigContainer:
    """256 GPUs in MXFP8: hybrid sharding of the experts' weights alone, under combined 1F1B."""
    cfg = vary(_hybrid_sharded(), batch=15360)
    tuning.overlap_experts_in_one_graph(cfg, capacity=5)
    tuning.no_recompute(cfg)
    tuning.cluster_margin(cfg, 0)
    cfg.ddp.update(
        data_parallel_sharding_strategy="optim_grads",
        expert_data_parallel_sharding_strategy="optim_grads_params",
        expert_outer_dp_sharding_strategy="optim",
    )
    cfg.model.update(
        fused_residual_rmsnorm=True,
        mla_down_proj_fusion=True,
        moe_use_grouped_tensor=True,
        gradient_accumulation_fusion=False,
    )
    cfg.env_vars["NVTE_CUDNN_MXFP8_NORM_OUTPUT_IN_INPUT_DTYPE"] = 0
    return cfg
