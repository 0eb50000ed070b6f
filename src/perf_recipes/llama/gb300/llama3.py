"""Llama 3 on GB300."""

from perf_recipes import tuning
from perf_recipes.llama.common import ConfigContainer, llama3_8b, llama3_70b, llama_tuned, userbuffer_sms
from perf_recipes.tuning import recipe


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


def _70b(precision: tuning.Precision) -> ConfigContainer:
    cfg = llama_tuned(llama3_70b())
    tuning.set_precision(cfg, precision)
    cfg.comm_overlap.tp_comm_overlap = precision != "nvfp4"  # It counts once tensor parallelism is turned on.
    if precision == "bf16":
        userbuffer_sms(cfg, qkv=(16, 24), fc1=(2, 4), pipelined=(32, 16))
    else:
        userbuffer_sms(cfg, qkv=(4, 24), fc1=(2, 4))
    cfg.train.global_batch_size = 256
    return cfg


@recipe
def llama3_70b_pretrain_64gpu_gb300_bf16_config() -> ConfigContainer:
    """70B on 64 GPUs in BF16: Megatron-FSDP alone, with 30 layers' activations offloaded to the host."""
    cfg = _70b("bf16")
    cfg.ddp.update(
        use_megatron_fsdp=True,
        data_parallel_sharding_strategy="optim_grads_params",
        suggested_communication_unit_size=800_000_000,
        nccl_ub=True,
        fsdp_double_buffer=True,
        fsdp_manual_registration=True,
        average_in_collective=False,
    )
    cfg.model.update(
        init_model_with_meta_device=True,
        gradient_accumulation_fusion=False,
        cpu_offloading=True,
        cpu_offloading_num_layers=30,
    )
    tuning.cudnn_norms(cfg)
    cfg.train.micro_batch_size = 2
    return cfg


@recipe
def llama3_70b_pretrain_64gpu_gb300_fp8mx_config() -> ConfigContainer:
    """70B on 64 GPUs in MXFP8: an interleaved pipeline with four layers in each stage."""
    cfg = _70b("fp8mx")
    tuning.parallelize(cfg, pp=4, vp=5)
    return cfg


@recipe
def llama3_70b_pretrain_64gpu_gb300_nvfp4_config() -> ConfigContainer:
    """70B on 64 GPUs in NVFP4: an interleaved pipeline with four layers in each stage."""
    cfg = _70b("nvfp4")
    tuning.parallelize(cfg, pp=4, vp=5)
    return cfg
