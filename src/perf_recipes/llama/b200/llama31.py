"""Llama 3.1 on B200."""

from perf_recipes.llama import common
from perf_recipes.llama.common import ConfigContainer
from perf_recipes.llama.gb200 import llama31 as gb200
from perf_recipes.tuning import recipe, vary


@recipe
def llama31_405b_pretrain_128gpu_b200_bf16_config() -> ConfigContainer:
    """405B on 128 GPUs in BF16."""
    return gb200.llama31_405b_pretrain_128gpu_gb200_bf16_config()


@recipe
def llama31_405b_pretrain_128gpu_b200_fp8cs_config() -> ConfigContainer:
    """405B on 128 GPUs in FP8 with current scaling: two layers in each stage."""
    return common.llama31_405b_tuned("fp8cs", tp=4, pp=16, vp=4)


@recipe
def llama31_405b_pretrain_128gpu_b200_fp8mx_config() -> ConfigContainer:
    """405B on 128 GPUs in MXFP8."""
    return gb200.llama31_405b_pretrain_128gpu_gb200_fp8mx_config()


@recipe
def llama31_405b_pretrain_128gpu_b200_nvfp4_config() -> ConfigContainer:
    """405B on 128 GPUs in NVFP4: one layer in each stage."""
    return common.llama31_405b_tuned("nvfp4", tp=4, pp=16, vp=8)


@recipe
def llama31_405b_pretrain_256gpu_b200_bf16_config() -> ConfigContainer:
    """405B on 256 GPUs in BF16."""
    return gb200.llama31_405b_pretrain_256gpu_gb200_bf16_config()


@recipe
def llama31_405b_pretrain_256gpu_b200_fp8cs_config() -> ConfigContainer:
    """405B on 256 GPUs in FP8 with current scaling."""
    return gb200.llama31_405b_pretrain_256gpu_gb200_fp8cs_config()


@recipe
def llama31_405b_pretrain_256gpu_b200_fp8mx_config() -> ConfigContainer:
    """405B on 256 GPUs in MXFP8."""
    return gb200.llama31_405b_pretrain_256gpu_gb200_fp8mx_config()


@recipe
def llama31_405b_pretrain_256gpu_b200_nvfp4_config() -> ConfigContainer:
    """405B on 256 GPUs in NVFP4."""
    return vary(llama31_405b_pretrain_128gpu_b200_nvfp4_config(), batch=1536)
