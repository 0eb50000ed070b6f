"""Llama 3 on GB300."""

from perf_recipes import tuning
from perf_recipes.llama import common
from perf_recipes.llama.common import ConfigContainer, llama3_8b, llama_tuned
from perf_recipes.tuning import recipe, vary


def _8b(precision: tuning.Precision) -> ConfigContainer:
    """The model fits on one GPU, so there is only data parallelism, and the whole step is one graph."""
    cfg = llama_tuned(llama3_8b())
    tuning.set_precision(cfg, precision)
    tuning.full_iteration_graph(cfg)
    cfg.train.update(global_batch_size=128, micro_batch_size=4)
    return cfg


@recipe
def llama3_8b_pretrain_8gpu_gb300_bf16_config() -> ConfigContainer:
    """8B on 8 GPUs in BF16."""
    return _8b("bf16")


@recipe
def llama3_8b_pretrain_8gpu_gb300_fp8cs_config() -> ConfigContainer:
    """8B on 8 GPUs in FP8 with current scaling."""
    return _8b("fp8cs")


@recipe
def llama3_8b_pretrain_8gpu_gb300_fp8mx_config() -> ConfigContainer:
    """8B on 8 GPUs in MXFP8."""
    return _8b("fp8mx")


@recipe
def llama3_8b_pretrain_8gpu_gb300_nvfp4_config() -> ConfigContainer:
    """8B on 8 GPUs in NVFP4."""
    return _8b("nvfp4")


@recipe
def llama3_8b_pretrain_32gpu_gb300_bf16_config() -> ConfigContainer:
    """8B on 32 GPUs in BF16."""
    return vary(llama3_8b_pretrain_8gpu_gb300_bf16_config(), batch=512)


@recipe
def llama3_8b_pretrain_32gpu_gb300_fp8cs_config() -> ConfigContainer:
    """8B on 32 GPUs in FP8 with current scaling."""
    return vary(llama3_8b_pretrain_8gpu_gb300_fp8cs_config(), batch=512)


@recipe
def llama3_8b_pretrain_32gpu_gb300_fp8mx_config() -> ConfigContainer:
    """8B on 32 GPUs in MXFP8."""
    return vary(llama3_8b_pretrain_8gpu_gb300_fp8mx_config(), batch=512)


@recipe
def llama3_8b_pretrain_32gpu_gb300_nvfp4_config() -> ConfigContainer:
    """8B on 32 GPUs in NVFP4."""
    return vary(llama3_8b_pretrain_8gpu_gb300_nvfp4_config(), batch=512)


@recipe
def llama3_70b_pretrain_64gpu_gb300_bf16_config() -> ConfigContainer:
    """70B on 64 GPUs in BF16: Megatron-FSDP on registered buffers, with 30 layers' activations on the host."""
    cfg = vary(common.llama3_70b_sharded("bf16", offloaded_layers=30), micro=2)
    tuning.cudnn_norms(cfg)
    cfg.ddp.update(nccl_ub=True, fsdp_manual_registration=True)
    return cfg


@recipe
def llama3_70b_pretrain_64gpu_gb300_fp8cs_config() -> ConfigContainer:
    """70B on 64 GPUs in FP8 with current scaling: Megatron-FSDP, with 20 layers' activations on the host."""
    cfg = vary(common.llama3_70b_sharded("fp8cs", offloaded_layers=20), micro=2)
    tuning.cudnn_norms(cfg)
    return cfg


@recipe
def llama3_70b_pretrain_64gpu_gb300_fp8mx_config() -> ConfigContainer:
    """70B on 64 GPUs in MXFP8: a pipeline with four layers in each stage."""
    return common.llama3_70b_tuned("fp8mx", pp=4)


@recipe
def llama3_70b_pretrain_64gpu_gb300_nvfp4_config() -> ConfigContainer:
    """70B on 64 GPUs in NVFP4: a pipeline with four layers in each stage."""
    return common.llama3_70b_tuned("nvfp4", pp=4)


@recipe
def llama3_70b_pretrain_32gpu_gb300_bf16_config() -> ConfigContainer:
    """70B on 32 GPUs in BF16."""
    return vary(llama3_70b_pretrain_64gpu_gb300_bf16_config(), batch=128)


@recipe
def llama3_70b_pretrain_32gpu_gb300_fp8cs_config() -> ConfigContainer:
    """70B on 32 GPUs in FP8 with current scaling."""
    return vary(llama3_70b_pretrain_64gpu_gb300_fp8cs_config(), batch=128)
