"""Kimi-K2 on B300."""

from perf_recipes.config import ConfigContainer
from perf_recipes.kimi.b200.kimi_k2 import kimi_k2_pretrain_256gpu_b200_bf16_config
from perf_recipes.kimi.common import quantized
from perf_recipes.tuning import recipe, vary


@recipe
def kimi_k2_pretrain_256gpu_b300_bf16_config() -> ConfigContainer:
    """B200's layout, with twice the microbatch."""
    return vary(kimi_k2_pretrain_256gpu_b200_bf16_config(), batch=4096, micro=2)


@recipe
def kimi_k2_pretrain_256gpu_b300_fp8cs_config() -> ConfigContainer:
    """FP8 with current scaling."""
    return quantized(kimi_k2_pretrain_256gpu_b300_bf16_config(), "fp8cs")


@recipe
def kimi_k2_pretrain_256gpu_b300_fp8mx_config() -> ConfigContainer:
    """MXFP8."""
    return quantized(kimi_k2_pretrain_256gpu_b300_bf16_config(), "fp8mx")
