"""Kimi-K2 on H100."""

from perf_recipes.config import ConfigContainer
from perf_recipes.kimi.common import kimi_k2_tuned, quantized
from perf_recipes.tuning import parallelize, recipe, recompute, vary


@recipe
def kimi_k2_pretrain_1024gpu_h100_bf16_config() -> ConfigContainer:
    """Tensor parallelism in each node, and 32 stages."""
    cfg = kimi_k2_tuned()
    parallelize(cfg, tp=8, pp=16, vp=2, ep=64)
    cfg.model.pipeline_model_parallel_layout = "Et|(tt|)*30L"
    recompute(cfg, "mla_up_proj", "mlp")
    return vary(cfg, batch=8192)


@recipe
def kimi_k2_pretrain_1024gpu_h100_fp8cs_config() -> ConfigContainer:
    """FP8 with current scaling."""
    return quantized(kimi_k2_pretrain_1024gpu_h100_bf16_config(), "fp8cs")


@recipe
def kimi_k2_pretrain_1024gpu_h100_fp8sc_config() -> ConfigContainer:
    """FP8 with block scaling."""
    return quantized(kimi_k2_pretrain_1024gpu_h100_bf16_config(), "fp8sc")
