"""Llama 3 on Vera Rubin NVL72. Every recipe is an alias of GB300's."""

from perf_recipes.llama.common import ConfigContainer
from perf_recipes.llama.gb300 import llama3 as gb300
from perf_recipes.tuning import recipe


@recipe
def llama3_8b_pretrain_8gpu_vrnvl72_bf16_config() -> ConfigContainer:
    """8B on 8 GPUs in BF16."""
    return gb300.llama3_8b_pretrain_8gpu_gb300_bf16_config()


@recipe
def llama3_8b_pretrain_8gpu_vrnvl72_fp8cs_config() -> ConfigContainer:
    """8B on 8 GPUs in FP8 with current scaling."""
    return gb300.llama3_8b_pretrain_8gpu_gb300_fp8cs_config()


@recipe
def llama3_8b_pretrain_8gpu_vrnvl72_fp8mx_config() -> ConfigContainer:
    """8B on 8 GPUs in MXFP8."""
    return gb300.llama3_8b_pretrain_8gpu_gb300_fp8mx_config()


@recipe
def llama3_8b_pretrain_8gpu_vrnvl72_nvfp4_config() -> ConfigContainer:
    """8B on 8 GPUs in NVFP4."""
    return gb300.llama3_8b_pretrain_8gpu_gb300_nvfp4_config()


@recipe
def llama3_70b_pretrain_64gpu_vrnvl72_bf16_config() -> ConfigContainer:
    """70B on 64 GPUs in BF16."""
    return gb300.llama3_70b_pretrain_64gpu_gb300_bf16_config()


@recipe
def llama3_70b_pretrain_64gpu_vrnvl72_fp8mx_config() -> ConfigContainer:
    """70B on 64 GPUs in MXFP8."""
    return gb300.llama3_70b_pretrain_64gpu_gb300_fp8mx_config()


@recipe
def llama3_70b_pretrain_64gpu_vrnvl72_nvfp4_config() -> ConfigContainer:
    """70B on 64 GPUs in NVFP4."""
    return gb300.llama3_70b_pretrain_64gpu_gb300_nvfp4_config()
