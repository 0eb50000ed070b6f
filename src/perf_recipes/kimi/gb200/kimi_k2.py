"""Kimi-K2 on GB200."""

from perf_recipes.config import ConfigContainer
from perf_recipes.kimi.common import quantized
from perf_recipes.kimi.gb300.kimi_k2 import kimi_k2_pretrain_256gpu_gb300_bf16_config
from perf_recipes.tuning import cudnn_norms, layer_graphs, recipe, vary


@recipe
def kimi_k2_pretrain_256gpu_gb200_bf16_config() -> ConfigContainer:
    """GB300's layout at half the microbatch, with the routers in CUDA graphs."""
    cfg = vary(kimi_k2_pretrain_256gpu_gb300_bf16_config(), batch=2048, micro=1)
    layer_graphs(cfg, "moe_router", "moe_preprocess")
    return cfg


@recipe
def kimi_k2_pretrain_256gpu_gb200_fp8cs_config() -> ConfigContainer:
    """FP8 with current scaling."""
    return quantized(kimi_k2_pretrain_256gpu_gb200_bf16_config(), "fp8cs")


@recipe
def kimi_k2_pretrain_256gpu_gb200_fp8mx_config() -> ConfigContainer:
    """MXFP8."""
    cfg = quantized(kimi_k2_pretrain_256gpu_gb200_bf16_config(), "fp8mx")
    cudnn_norms(cfg)
    return cfg
