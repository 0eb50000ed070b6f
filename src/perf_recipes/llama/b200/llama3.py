"""Llama 3 on B200."""

from perf_recipes import tuning
from perf_recipes.llama import common
from perf_recipes.llama.b300 import llama3 as b300
from perf_recipes.llama.common import ConfigContainer
from perf_recipes.llama.gb200 import llama3 as gb200
from perf_recipes.tuning import recipe, vary


@recipe
def llama3_8b_pretrain_8gpu_b200_bf16_config() -> ConfigContainer:
    """8B on 8 GPUs in BF16."""
    return gb200.llama3_8b_pretrain_8gpu_gb200_bf16_config()


@recipe
def llama3_8b_pretrain_8gpu_b200_fp8cs_config() -> ConfigContainer:
    """8B on 8 GPUs in FP8 with current scaling."""
    return gb200.llama3_8b_pretrain_8gpu_gb200_fp8cs_config()


@recipe
def llama3_8b_pretrain_8gpu_b200_fp8mx_config() -> ConfigContainer:
    """8B on 8 GPUs in MXFP8."""
    return gb200.llama3_8b_pretrain_8gpu_gb200_fp8mx_config()


@recipe
def llama3_8b_pretrain_8gpu_b200_nvfp4_config() -> ConfigContainer:
    """8B on 8 GPUs in NVFP4."""
    return b300.llama3_8b_pretrain_8gpu_b300_nvfp4_config()


@recipe
def llama3_8b_pretrain_64gpu_b200_bf16_config() -> ConfigContainer:
    """8B on 64 GPUs in BF16."""
    return vary(llama3_8b_pretrain_8gpu_b200_bf16_config(), batch=1024)


@recipe
def llama3_8b_pretrain_64gpu_b200_fp8cs_config() -> ConfigContainer:
    """8B on 64 GPUs in FP8 with current scaling."""
    return vary(llama3_8b_pretrain_8gpu_b200_fp8cs_config(), batch=1024)


@recipe
def llama3_70b_pretrain_64gpu_b200_bf16_config() -> ConfigContainer:
    """70B on 64 GPUs in BF16: tensor, pipeline and context parallelism, with the whole step in one graph."""
    cfg = common.llama3_70b_tuned("bf16", tp=2, pp=4, cp=2)
    tuning.full_iteration_graph(cfg)
    return cfg


@recipe
def llama3_70b_pretrain_64gpu_b200_fp8cs_config() -> ConfigContainer:
    """70B on 64 GPUs in FP8 with current scaling: Megatron-FSDP, with five layers' activations on the host."""
    return common.llama3_70b_sharded("fp8cs", offloaded_layers=5)


@recipe
def llama3_70b_pretrain_64gpu_b200_fp8mx_config() -> ConfigContainer:
    """70B on 64 GPUs in MXFP8: a pipeline of tensor-parallel pairs."""
    return common.llama3_70b_tuned("fp8mx", tp=2, pp=4)


@recipe
def llama3_70b_pretrain_64gpu_b200_nvfp4_config() -> ConfigContainer:
    """70B on 64 GPUs in NVFP4: a pipeline of tensor-parallel pairs."""
    return common.llama3_70b_tuned("nvfp4", tp=2, pp=4)
