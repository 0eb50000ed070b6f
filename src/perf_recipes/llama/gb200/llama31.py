"""Llama 3.1 on GB200."""

from perf_recipes import tuning
from perf_recipes.llama import common
from perf_recipes.llama.common import ConfigContainer
from perf_recipes.llama.gb300 import llama31 as gb300
from perf_recipes.tuning import recipe, vary


@recipe
def llama31_8b_pretrain_8gpu_gb200_nvfp4_config() -> ConfigContainer:
    """8B on 8 GPUs in NVFP4."""
    return gb300.llama31_8b_pretrain_8gpu_gb300_nvfp4_config()


@recipe
def llama31_8b_pretrain_72gpu_gb200_nvfp4_config() -> ConfigContainer:
    """8B on 72 GPUs in NVFP4."""
    return gb300.llama31_8b_pretrain_72gpu_gb300_nvfp4_config()


@recipe
def llama31_8b_pretrain_512gpu_gb200_fp8cs_config() -> ConfigContainer:
    """8B on 512 GPUs in FP8 with current scaling."""
    return gb300.llama31_8b_pretrain_512gpu_gb300_fp8cs_config()


@recipe
def llama31_405b_pretrain_128gpu_gb200_bf16_config() -> ConfigContainer:
    """405B on 128 GPUs in BF16: one layer in each stage."""
    return common.llama31_405b_tuned("bf16", tp=4, pp=16, vp=8)


@recipe
def llama31_405b_pretrain_128gpu_gb200_fp8cs_config() -> ConfigContainer:
    """405B on 128 GPUs in FP8 with current scaling: two layers in each stage."""
    cfg = common.llama31_405b_tuned("fp8cs", tp=4, pp=16, vp=4)
    tuning.cudnn_norms(cfg)
    return cfg


@recipe
def llama31_405b_pretrain_128gpu_gb200_fp8mx_config() -> ConfigContainer:
    """405B on 128 GPUs in MXFP8: one layer in each stage."""
    return common.llama31_405b_tuned("fp8mx", tp=4, pp=16, vp=8)


@recipe
def llama31_405b_pretrain_128gpu_gb200_nvfp4_config() -> ConfigContainer:
    """405B on 128 GPUs in NVFP4: weights are gathered before the step, not during it."""
    cfg = common.llama31_405b_tuned("nvfp4", tp=4, pp=16, vp=8)
    cfg.comm_overlap.overlap_param_gather = False
    return cfg


@recipe
def llama31_405b_pretrain_256gpu_gb200_bf16_config() -> ConfigContainer:
    """405B on 256 GPUs in BF16."""
    return vary(llama31_405b_pretrain_128gpu_gb200_bf16_config(), batch=1536)


@recipe
def llama31_405b_pretrain_256gpu_gb200_fp8cs_config() -> ConfigContainer:
    """405B on 256 GPUs in FP8 with current scaling."""
    return vary(llama31_405b_pretrain_128gpu_gb200_fp8cs_config(), batch=1536)


@recipe
def llama31_405b_pretrain_256gpu_gb200_fp8mx_config() -> ConfigContainer:
    """405B on 256 GPUs in MXFP8."""
    return vary(llama31_405b_pretrain_128gpu_gb200_fp8mx_config(), batch=1536)


@recipe
def llama31_405b_pretrain_256gpu_gb200_nvfp4_config() -> ConfigContainer:
    """405B on 256 GPUs in NVFP4."""
    return vary(llama31_405b_pretrain_128gpu_gb200_nvfp4_config(), batch=1536)
