"""Llama 3.1 on B300."""

from perf_recipes.llama import common
from perf_recipes.llama.common import ConfigContainer
from perf_recipes.llama.gb300 import llama31 as gb300
from perf_recipes.tuning import recipe, vary


@recipe
def llama31_405b_pretrain_128gpu_b300_bf16_config() -> ConfigContainer:
    """405B on 128 GPUs in BF16: GB300's sharding, without its double buffer."""
    cfg = gb300.llama31_405b_pretrain_128gpu_gb300_bf16_config()
    cfg.ddp.fsdp_double_buffer = False
    cfg.model.gradient_accumulation_fusion = True
    return cfg


@recipe
def llama31_405b_pretrain_128gpu_b300_fp8cs_config() -> ConfigContainer:
    """405B on 128 GPUs in FP8 with current scaling."""
    return common.llama31_405b_tuned("fp8cs", tp=4, pp=8, vp=4)


@recipe
def llama31_405b_pretrain_128gpu_b300_fp8mx_config() -> ConfigContainer:
    """405B on 128 GPUs in MXFP8."""
    return gb300.llama31_405b_pretrain_128gpu_gb300_fp8mx_config()


@recipe
def llama31_405b_pretrain_128gpu_b300_nvfp4_config() -> ConfigContainer:
    """405B on 128 GPUs in NVFP4."""
    return gb300.llama31_405b_pretrain_128gpu_gb300_nvfp4_config()


@recipe
def llama31_405b_pretrain_256gpu_b300_bf16_config() -> ConfigContainer:
    """405B on 256 GPUs in BF16."""
    return vary(llama31_405b_pretrain_128gpu_b300_bf16_config(), batch=1536)


@recipe
def llama31_405b_pretrain_256gpu_b300_fp8cs_config() -> ConfigContainer:
    """405B on 256 GPUs in FP8 with current scaling."""
    return gb300.llama31_405b_pretrain_256gpu_gb300_fp8cs_config()


@recipe
def llama31_405b_pretrain_256gpu_b300_fp8mx_config() -> ConfigContainer:
    """405B on 256 GPUs in MXFP8."""
    return gb300.llama31_405b_pretrain_256gpu_gb300_fp8mx_config()


@recipe
def llama31_405b_pretrain_256gpu_b300_nvfp4_config() -> ConfigContainer:
    """405B on 256 GPUs in NVFP4."""
    return gb300.llama31_405b_pretrain_256gpu_gb300_nvfp4_config()
