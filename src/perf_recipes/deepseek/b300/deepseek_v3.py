"""DeepSeek-V3 on B300."""

from perf_recipes import tuning
from perf_recipes.deepseek import common
from perf_recipes.deepseek.common import ConfigContainer
from perf_recipes.deepseek.gb200 import deepseek_v3 as gb200
from perf_recipes.tuning import recipe, vary


def _experts_in_a_node(cfg: ConfigContainer) -> ConfigContainer:
    """An expert group is one node's NVLink domain, so the pipeline is eight ranks deep."""
    tuning.parallelize(cfg, pp=8, vp=2, ep=8)
    tuning.recompute(cfg, "mla_up_proj")
    return cfg


@recipe
def deepseek_v3_pretrain_256gpu_b300_bf16_config() -> ConfigContainer:
    """256 GPUs in BF16."""
    return vary(deepseek_v3_pretrain_256gpu_b300_fp8cs_config(), "bf16")


@recipe
def deepseek_v3_pretrain_256gpu_b300_fp8cs_config() -> ConfigContainer:
    """256 GPUs in FP8 with current scaling."""
    return _experts_in_a_node(gb200.deepseek_v3_pretrain_256gpu_gb200_fp8cs_config())


@recipe
def deepseek_v3_pretrain_256gpu_b300_fp8mx_config() -> ConfigContainer:
    """256 GPUs in MXFP8: attention and LM head included, with the whole step in one graph."""
    cfg = _experts_in_a_node(gb200.deepseek_v3_pretrain_256gpu_gb200_fp8mx_config())
    cfg.mixed_precision.fp8_dot_product_attention = True
    cfg.env_vars["TORCH_NCCL_AVOID_RECORD_STREAMS"] = 1
    return cfg


@recipe
def deepseek_v3_pretrain_256gpu_b300_nvfp4_config() -> ConfigContainer:
    """256 GPUs in NVFP4: one graph for the step and one for the optimizer, and no recompute."""
    cfg = vary(deepseek_v3_pretrain_256gpu_b300_fp8mx_config(), "nvfp4")
    tuning.dispatch(cfg, "hybridep")
    tuning.recompute(cfg)
    tuning.cluster_margin(cfg)
    common.capture_optimizer(cfg)
    cfg.model.update(fp8_output_proj=False, mla_down_proj_fusion=True, moe_expert_rank_capacity_factor=1.3)
    return cfg


@recipe
def deepseek_v3_pretrain_256gpu_b300_fp8mx_large_scale_config() -> ConfigContainer:
    """256 GPUs in MXFP8: the few microbatches that each rank gets in a job of thousands of GPUs."""
    return vary(deepseek_v3_pretrain_256gpu_b300_fp8mx_config(), batch=256)
