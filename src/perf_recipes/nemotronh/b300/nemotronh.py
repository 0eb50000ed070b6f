"""Nemotron-H and Nemotron 3 on B300."""

from perf_recipes import tuning
from perf_recipes.nemotronh import common
from perf_recipes.nemotronh.common import ConfigContainer
from perf_recipes.nemotronh.gb300 import nemotronh as gb300
from perf_recipes.tuning import recipe


@recipe
def nemotronh_56b_pretrain_64gpu_b300_fp8cs_config() -> ConfigContainer:
    """Nemotron-H 56B on 64 GPUs in FP8 with current scaling."""
    return common.nemotronh_56b_tuned()


@recipe
def nemotron_3_nano_pretrain_8gpu_b300_bf16_config() -> ConfigContainer:
    """Nano on 8 GPUs in BF16."""
    return common.nano_tuned("bf16", micro=4)


@recipe
def nemotron_3_nano_pretrain_8gpu_b300_fp8mx_config() -> ConfigContainer:
    """Nano on 8 GPUs in MXFP8."""
    return common.nano_tuned("fp8mx", micro=4)


@recipe
def nemotron_3_nano_pretrain_8gpu_b300_nvfp4_config() -> ConfigContainer:
    """Nano on 8 GPUs in NVFP4."""
    return common.nano_tuned("nvfp4", micro=4)


@recipe
def nemotron_3_5_lightning_pretrain_8gpu_b300_bf16_config() -> ConfigContainer:
    """Lightning on 8 GPUs in BF16."""
    return gb300.nemotron_3_5_lightning_pretrain_8gpu_gb300_bf16_config()


@recipe
def nemotron_3_5_lightning_pretrain_8gpu_b300_fp8mx_config() -> ConfigContainer:
    """Lightning on 8 GPUs in MXFP8."""
    return common.lightning_in_mxfp8(micro=4)


@recipe
def nemotron_3_5_lightning_pretrain_8gpu_b300_nvfp4_config() -> ConfigContainer:
    """Lightning on 8 GPUs in NVFP4."""
    return gb300.nemotron_3_5_lightning_pretrain_8gpu_gb300_nvfp4_config()


def _super(precision: tuning.Precision) -> ConfigContainer:
    """An expert group in each node. Its 64 experts on each GPU need a larger pool of tensor handles."""
    cfg = common.super_tuned(precision, ep=8)
    cfg.env_vars.update(NVTE_TENSOR_HANDLE_POOL_SIZE_MB=128, TORCHINDUCTOR_COMPILE_THREADS=1)
    return cfg


@recipe
def nemotron_3_super_pretrain_64gpu_b300_bf16_config() -> ConfigContainer:
    """Super on 64 GPUs in BF16: what is cheap is recomputed."""
    cfg = _super("bf16")
    tuning.recompute(cfg, "moe_act", "layernorm")
    return cfg


@recipe
def nemotron_3_super_pretrain_64gpu_b300_fp8mx_config() -> ConfigContainer:
    """Super on 64 GPUs in MXFP8."""
    return _super("fp8mx")


@recipe
def nemotron_3_super_pretrain_64gpu_b300_nvfp4_config() -> ConfigContainer:
    """Super on 64 GPUs in NVFP4."""
    return _super("nvfp4")
