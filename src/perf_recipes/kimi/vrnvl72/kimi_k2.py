"""Kimi-K2 on Vera Rubin NVL72."""

from perf_recipes.config import ConfigContainer
from perf_recipes.kimi.common import quantized
from perf_recipes.kimi.gb300.kimi_k2 import kimi_k2_pretrain_256gpu_gb300_bf16_config
from perf_recipes.tuning import cudnn_norms, recipe


@recipe
def kimi_k2_pretrain_256gpu_vrnvl72_bf16_config() -> ConfigContainer:
    """GB300's settings."""
    return kimi_k2_pretrain_256gpu_gb300_bf16_config()


@recipe
def kimi_k2_pretrain_256gpu_vrnvl72_fp8mx_config() -> ConfigContainer:
    """MXFP8."""
    cfg = quantized(kimi_k2_pretrain_256gpu_vrnvl72_bf16_config(), "fp8mx")
    cudnn_norms(cfg)
    return cfg
