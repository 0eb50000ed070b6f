"""Llama 3.1 on Vera Rubin NVL72."""

from perf_recipes.llama.common import ConfigContainer
from perf_recipes.llama.gb300 import llama31 as gb300
from perf_recipes.tuning import recipe


@recipe
def llama31_405b_pretrain_256gpu_vrnvl72_bf16_config() -> ConfigContainer:
    """405B on 256 GPUs in BF16."""
    return gb300.llama31_405b_pretrain_256gpu_gb300_bf16_config()


@recipe
def llama31_405b_pretrain_256gpu_vrnvl72_fp8mx_config() -> ConfigContainer:
    """405B on 256 GPUs in MXFP8."""
    return gb300.llama31_405b_pretrain_256gpu_gb300_fp8mx_config()


@recipe
def llama31_405b_pretrain_256gpu_vrnvl72_nvfp4_config() -> ConfigContainer:
    """405B on 256 GPUs in NVFP4."""
    return gb300.llama31_405b_pretrain_256gpu_gb300_nvfp4_config()
