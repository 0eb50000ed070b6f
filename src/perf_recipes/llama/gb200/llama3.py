"""Llama 3 on GB200."""

from perf_recipes import tuning
from perf_recipes.llama import common
from perf_recipes.llama.common import ConfigContainer
from perf_recipes.llama.gb300 import llama3 as gb300
from perf_recipes.tuning import recipe, vary


@recipe
def llama3_8b_pretrain_8gpu_gb200_bf16_config() -> ConfigContainer:
    """8B on 8 GPUs in BF16: GB300's, with half the microbatch."""
    return vary(gb300.llama3_8b_pretrain_8gpu_gb300_bf16_config(), micro=2)


@recipe
def llama3_8b_pretrain_8gpu_gb200_fp8cs_config() -> ConfigContainer:
    """8B on 8 GPUs in FP8 with current scaling: GB300's, with half the microbatch."""
    return vary(gb300.llama3_8b_pretrain_8gpu_gb300_fp8cs_config(), micro=2)


@recipe
def llama3_8b_pretrain_8gpu_gb200_fp8mx_config() -> ConfigContainer:
    """8B on 8 GPUs in MXFP8: GB300's, with half the microbatch."""
    return vary(gb300.llama3_8b_pretrain_8gpu_gb300_fp8mx_config(), micro=2)


@recipe
def llama3_8b_pretrain_8gpu_gb200_nvfp4_config() -> ConfigContainer:
    """8B on 8 GPUs in NVFP4: FP8 attention with current scaling, and no graphs."""
    cfg = gb300.llama3_8b_pretrain_8gpu_gb300_nvfp4_config()
    tuning.no_graphs(cfg)
    common.current_scaled_attention(cfg)
    return cfg


@recipe
def llama3_8b_pretrain_32gpu_gb200_bf16_config() -> ConfigContainer:
    """8B on 32 GPUs in BF16."""
    return vary(llama3_8b_pretrain_8gpu_gb200_bf16_config(), batch=512)


@recipe
def llama3_8b_pretrain_32gpu_gb200_fp8cs_config() -> ConfigContainer:
    """8B on 32 GPUs in FP8 with current scaling."""
    return vary(llama3_8b_pretrain_8gpu_gb200_fp8cs_config(), batch=512)


@recipe
def llama3_70b_pretrain_64gpu_gb200_bf16_config() -> ConfigContainer:
    """70B on 64 GPUs in BF16: Megatron-FSDP, with 20 layers' activations on the host."""
    cfg = common.llama3_70b_sharded("bf16", offloaded_layers=20)
    tuning.cudnn_norms(cfg)
    return cfg


@recipe
def llama3_70b_pretrain_64gpu_gb200_fp8cs_config() -> ConfigContainer:
    """70B on 64 GPUs in FP8 with current scaling: GB300's, with twice the activations on the host."""
    cfg = gb300.llama3_70b_pretrain_64gpu_gb300_fp8cs_config()
    cfg.model.cpu_offloading_num_layers = 40
    return cfg


@recipe
def llama3_70b_pretrain_64gpu_gb200_fp8mx_config() -> ConfigContainer:
    """70B on 64 GPUs in MXFP8: a pipeline of tensor-parallel pairs."""
    return common.llama3_70b_tuned("fp8mx", tp=2, pp=4)


@recipe
def llama3_70b_pretrain_64gpu_gb200_nvfp4_config() -> ConfigContainer:
    """70B on 64 GPUs in NVFP4: a pipeline of tensor-parallel pairs, with each layer in a graph."""
    cfg = common.llama3_70b_tuned("nvfp4", tp=2, pp=4)
    tuning.layer_graphs(cfg)
    return cfg


@recipe
def llama3_70b_pretrain_32gpu_gb200_bf16_config() -> ConfigContainer:
    """70B on 32 GPUs in BF16."""
    return vary(llama3_70b_pretrain_64gpu_gb200_bf16_config(), batch=128)


@recipe
def llama3_70b_pretrain_32gpu_gb200_fp8cs_config() -> ConfigContainer:
    """70B on 32 GPUs in FP8 with current scaling."""
    return vary(llama3_70b_pretrain_64gpu_gb200_fp8cs_config(), batch=128)
