"""Kimi-K2 on GB300."""

from perf_recipes.config import ConfigContainer
from perf_recipes.kimi.common import kimi_k2_tuned, quantized
from perf_recipes.tuning import cudnn_norms, dispatch, parallelize, recipe, vary


@recipe
def kimi_k2_pretrain_256gpu_gb300_bf16_config() -> ConfigContainer:
    """One pipeline rank in each rack, with its experts on 64 GPUs."""
    cfg = kimi_k2_tuned()
    parallelize(cfg, pp=4, vp=4, ep=64)
    dispatch(cfg, "hybridep")
    cfg.model.use_te_rng_tracker = True
    return vary(cfg, batch=4096, micro=2)


@recipe
def kimi_k2_pretrain_256gpu_gb300_fp8cs_config() -> ConfigContainer:
    """FP8 with current scaling."""
    return quantized(kimi_k2_pretrain_256gpu_gb300_bf16_config(), "fp8cs")


@recipe
def kimi_k2_pretrain_256gpu_gb300_fp8mx_config() -> ConfigContainer:
    """MXFP8, with NCCL EP."""
    cfg = quantized(kimi_k2_pretrain_256gpu_gb300_bf16_config(), "fp8mx")
    dispatch(cfg, "ncclep")
    cudnn_norms(cfg)
    return cfg


@recipe
def kimi_k2_pretrain_256gpu_gb300_nvfp4_config() -> ConfigContainer:
    """NVFP4."""
    return quantized(kimi_k2_pretrain_256gpu_gb300_bf16_config(), "nvfp4")
