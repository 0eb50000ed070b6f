"""Nemotron-H and Nemotron 3 on GB200."""

from perf_recipes import tuning
from perf_recipes.nemotronh import common
from perf_recipes.nemotronh.common import ConfigContainer
from perf_recipes.nemotronh.gb300 import nemotronh as gb300
from perf_recipes.tuning import recipe, vary


@recipe
def nemotronh_56b_pretrain_64gpu_gb200_fp8cs_config() -> ConfigContainer:
    """Nemotron-H 56B on 64 GPUs in FP8 with current scaling."""
    return common.nemotronh_56b_tuned()


@recipe
def nemotron_3_nano_pretrain_8gpu_gb200_bf16_config() -> ConfigContainer:
    """Nano on 8 GPUs in BF16."""
    return common.nano_tuned("bf16", micro=2)


@recipe
def nemotron_3_nano_pretrain_8gpu_gb200_fp8mx_config() -> ConfigContainer:
    """Nano on 8 GPUs in MXFP8: GB300's, on HybridEP and with half the microbatch."""
    cfg = vary(gb300.nemotron_3_nano_pretrain_8gpu_gb300_fp8mx_config(), micro=2)
    tuning.dispatch(cfg, "hybridep")
    return cfg


@recipe
def nemotron_3_nano_pretrain_8gpu_gb200_nvfp4_config() -> ConfigContainer:
    """Nano on 8 GPUs in NVFP4."""
    return common.nano_tuned("nvfp4", micro=2)


@recipe
def nemotron_3_5_lightning_pretrain_8gpu_gb200_bf16_config() -> ConfigContainer:
    """Lightning on 8 GPUs in BF16."""
    return vary(gb300.nemotron_3_5_lightning_pretrain_8gpu_gb300_bf16_config(), micro=2)


@recipe
def nemotron_3_5_lightning_pretrain_8gpu_gb200_fp8mx_config() -> ConfigContainer:
    """Lightning on 8 GPUs in MXFP8."""
    cfg = common.lightning_in_mxfp8(micro=2)
    tuning.cluster_margin(cfg)
    return cfg


@recipe
def nemotron_3_5_lightning_pretrain_8gpu_gb200_nvfp4_config() -> ConfigContainer:
    """Lightning on 8 GPUs in NVFP4."""
    return vary(gb300.nemotron_3_5_lightning_pretrain_8gpu_gb300_nvfp4_config(), micro=2)


@recipe
def nemotron_3_5_lightning_pretrain_8gpu_gb200_fp8mx_fsdp_config() -> ConfigContainer:
    """Lightning on 8 GPUs in MXFP8."""
    return gb300.nemotron_3_5_lightning_pretrain_8gpu_gb300_fp8mx_fsdp_config()


@recipe
def nemotron_3_super_pretrain_64gpu_gb200_bf16_config() -> ConfigContainer:
    """Super on 64 GPUs in BF16."""
    return common.super_tuned("bf16", tp=2, ep=64)


@recipe
def nemotron_3_super_pretrain_64gpu_gb200_fp8mx_config() -> ConfigContainer:
    """Super on 64 GPUs in MXFP8."""
    return common.super_tuned("fp8mx", tp=2, ep=16)


@recipe
def nemotron_3_super_pretrain_64gpu_gb200_nvfp4_config() -> ConfigContainer:
    """Super on 64 GPUs in NVFP4."""
    return common.super_tuned("nvfp4", tp=2, ep=16)


def _ultra(precision: tuning.Precision) -> ConfigContainer:
    """GB300's, fitted to less memory by tensor-parallel pairs and more offloading."""
    cfg = common.offload_more(common.ultra_on_racks(precision))
    tuning.parallelize(cfg, tp=2, ep=64)
    return cfg


@recipe
def nemotron_3_ultra_pretrain_256gpu_gb200_fp8mx_config() -> ConfigContainer:
    """Ultra on 256 GPUs in MXFP8: the latent projections are sharded too."""
    cfg = _ultra("fp8mx")
    cfg.model.update(gtp_remat_opt_in_modules=["moe_latent_proj"])
    return cfg


@recipe
def nemotron_3_ultra_pretrain_256gpu_gb200_nvfp4_config() -> ConfigContainer:
    """Ultra on 256 GPUs in NVFP4."""
    return _ultra("nvfp4")


@recipe
def nemotron_3_ultra_pretrain_256gpu_gb200_fp8mx_deterministic_config() -> ConfigContainer:
    """Ultra on 256 GPUs in MXFP8: the same result on every run."""
    cfg = nemotron_3_ultra_pretrain_256gpu_gb200_fp8mx_config()
    cfg.model.update(moe_combine_bwd_dtype="bf16")  # Deterministic fused experts scale this gradient after it arrives.
    return tuning.deterministic(cfg)
