"""Llama 3 on B300."""

from perf_recipes import tuning
from perf_recipes.llama import common
from perf_recipes.llama.common import ConfigContainer
from perf_recipes.llama.gb300 import llama3 as gb300
from perf_recipes.tuning import recipe


@recipe
def llama3_8b_pretrain_8gpu_b300_bf16_config() -> ConfigContainer:
    """8B on 8 GPUs in BF16."""
    return gb300.llama3_8b_pretrain_8gpu_gb300_bf16_config()


@recipe
def llama3_8b_pretrain_8gpu_b300_fp8cs_config() -> ConfigContainer:
    """8B on 8 GPUs in FP8 with current scaling."""
    return gb300.llama3_8b_pretrain_8gpu_gb300_fp8cs_config()


@recipe
def llama3_8b_pretrain_8gpu_b300_fp8mx_config() -> ConfigContainer:
    """8B on 8 GPUs in MXFP8."""
    return gb300.llama3_8b_pretrain_8gpu_gb300_fp8mx_config()


@recipe
def llama3_8b_pretrain_8gpu_b300_nvfp4_config() -> ConfigContainer:
    """8B on 8 GPUs in NVFP4: GB300's, without the graph."""
    cfg = gb300.llama3_8b_pretrain_8gpu_gb300_nvfp4_config()
    tuning.no_graphs(cfg)
    return cfg


@recipe
def llama3_70b_pretrain_64gpu_b300_bf16_config() -> ConfigContainer:
    """70B on 64 GPUs in BF16: Megatron-FSDP."""
    return common.llama3_70b_sharded("bf16")


@recipe
def llama3_70b_pretrain_64gpu_b300_fp8cs_config() -> ConfigContainer:
    """70B on 64 GPUs in FP8 with current scaling: Megatron-FSDP."""
    return common.llama3_70b_sharded("fp8cs")


@recipe
def llama3_70b_pretrain_64gpu_b300_fp8mx_config() -> ConfigContainer:
    """70B on 64 GPUs in MXFP8."""
    return gb300.llama3_70b_pretrain_64gpu_gb300_fp8mx_config()


@recipe
def llama3_70b_pretrain_64gpu_b300_nvfp4_config() -> ConfigContainer:
    """70B on 64 GPUs in NVFP4."""
    return gb300.llama3_70b_pretrain_64gpu_gb300_nvfp4_config()
