"""DeepSeek-V3 on GB300."""

from perf_recipes import tuning
from perf_recipes.deepseek.common import ConfigContainer, deepseek_v3_tuned, overlap_experts_in_one_graph
from perf_recipes.tuning import recipe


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
    overlap_experts_in_one_graph(cfg)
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
