"""Kimi-K2 on B200."""

from perf_recipes.config import ConfigContainer
from perf_recipes.kimi.common import kimi_k2_tuned, quantized
from perf_recipes.tuning import parallelize, recipe


@recipe
def kimi_k2_pretrain_256gpu_b200_bf16_config() -> ConfigContainer:
    """Sixteen pipeline stages, each with its experts on two nodes."""
    cfg = kimi_k2_tuned()
    parallelize(cfg, pp=16, ep=16)
    return cfg


@recipe
def kimi_k2_pretrain_256gpu_b200_fp8cs_config() -> ConfigContainer:
    """FP8 with current scaling."""
    return quantized(kimi_k2_pretrain_256gpu_b200_bf16_config(), "fp8cs")


@recipe
def kimi_k2_pretrain_256gpu_b200_fp8mx_config() -> ConfigContainer:
    """MXFP8."""
    return quantized(kimi_k2_pretrain_256gpu_b200_bf16_config(), "fp8mx")
