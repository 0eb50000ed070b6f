"""Nemotron 3 on Vera Rubin NVL72."""

from perf_recipes import tuning
from perf_recipes.nemotronh import common
from perf_recipes.nemotronh.common import ConfigContainer
from perf_recipes.nemotronh.gb300 import nemotronh as gb300
from perf_recipes.tuning import recipe, vary


@recipe
def nemotron_3_nano_pretrain_8gpu_vrnvl72_bf16_config() -> ConfigContainer:
    """Nano on 8 GPUs in BF16: fused experts on a fixed token budget, with the whole step in one graph."""
    cfg = common.nano_tuned("bf16", micro=4, dispatcher="ncclep", sms=64)
    tuning.full_iteration_graph(cfg)
    tuning.fused_experts(cfg, capacity=1.2)
    cfg.model.moe_router_fusion = True
    return cfg


@recipe
def nemotron_3_nano_pretrain_8gpu_vrnvl72_fp8mx_config() -> ConfigContainer:
    """Nano on 8 GPUs in MXFP8: attention included."""
    cfg = vary(nemotron_3_nano_pretrain_8gpu_vrnvl72_bf16_config(), "fp8mx")
    tuning.cluster_margin(cfg)
    cfg.mixed_precision.fp8_dot_product_attention = True
    cfg.env_vars["NCCL_EP_COMBINE_SMS"] = 128
    return cfg


@recipe
def nemotron_3_nano_pretrain_8gpu_vrnvl72_nvfp4_config() -> ConfigContainer:
    """Nano on 8 GPUs in NVFP4."""
    return gb300.nemotron_3_nano_pretrain_8gpu_gb300_nvfp4_config()


def _lightning(cfg: ConfigContainer) -> ConfigContainer:
    tuning.dispatch(cfg, "ncclep")
    cfg.model.moe_router_fusion = True
    return cfg


@recipe
def nemotron_3_5_lightning_pretrain_8gpu_vrnvl72_bf16_config() -> ConfigContainer:
    """Lightning on 8 GPUs in BF16: the experts' activations wait on the host."""
    cfg = _lightning(gb300.nemotron_3_5_lightning_pretrain_8gpu_gb300_bf16_config())
    tuning.offload(cfg, "expert_fc1", "moe_act")
    cfg.env_vars["PYTORCH_CUDA_ALLOC_CONF"] = tuning.REUSING_ALLOCATOR
    return cfg


@recipe
def nemotron_3_5_lightning_pretrain_8gpu_vrnvl72_fp8mx_config() -> ConfigContainer:
    """Lightning on 8 GPUs in MXFP8."""
    return _lightning(gb300.nemotron_3_5_lightning_pretrain_8gpu_gb300_fp8mx_config())


@recipe
def nemotron_3_super_pretrain_64gpu_vrnvl72_bf16_config() -> ConfigContainer:
    """Super on 64 GPUs in BF16."""
    return gb300.nemotron_3_super_pretrain_64gpu_gb300_bf16_config()


@recipe
def nemotron_3_super_pretrain_64gpu_vrnvl72_fp8mx_config() -> ConfigContainer:
    """Super on 64 GPUs in MXFP8."""
    return gb300.nemotron_3_super_pretrain_64gpu_gb300_fp8mx_config()


@recipe
def nemotron_3_super_pretrain_64gpu_vrnvl72_nvfp4_config() -> ConfigContainer:
    """Super on 64 GPUs in NVFP4."""
    cfg = gb300.nemotron_3_super_pretrain_64gpu_gb300_nvfp4_config()
    cfg.env_vars["NVTE_GROUPED_LINEAR_USE_FUSED_GROUPED_GEMM"] = 1
    return cfg


def _ultra(precision: tuning.Precision) -> ConfigContainer:
    """GB300's, with NCCL's in-switch collectives retuned and kept off the copy engines."""
    cfg = common.ultra_on_racks(precision)
    tuning.cudnn_norms(cfg)
    cfg.env_vars.update(NCCL_NVLS_CHUNKSIZE=128 * 1024, NCCL_NVLS_NCHANNELS=24, NCCL_SYM_CE_THRESHOLD=2**40)
    return cfg


@recipe
def nemotron_3_ultra_pretrain_256gpu_vrnvl72_fp8mx_config() -> ConfigContainer:
    """Ultra on 256 GPUs in MXFP8."""
    return _ultra("fp8mx")


@recipe
def nemotron_3_ultra_pretrain_256gpu_vrnvl72_nvfp4_config() -> ConfigContainer:
    """Ultra on 256 GPUs in NVFP4."""
    return _ultra("nvfp4")
