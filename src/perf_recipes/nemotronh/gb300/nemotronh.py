"""Nemotron-H and Nemotron 3 on GB300."""

from perf_recipes import tuning
from perf_recipes.nemotronh import common
from perf_recipes.nemotronh.common import ConfigContainer
from perf_recipes.tuning import recipe, vary


@recipe
def nemotronh_56b_pretrain_64gpu_gb300_fp8cs_config() -> ConfigContainer:
    """Nemotron-H 56B on 64 GPUs in FP8 with current scaling."""
    return common.nemotronh_56b_tuned()


@recipe
def nemotronh_56b_pretrain_256gpu_gb300_fp8cs_config() -> ConfigContainer:
    """Nemotron-H 56B on 256 GPUs in FP8 with current scaling: four times the GPUs and the batch."""
    return vary(nemotronh_56b_pretrain_64gpu_gb300_fp8cs_config(), batch=768)


@recipe
def nemotronh_56b_pretrain_256gpu_gb300_bf16_config() -> ConfigContainer:
    """Nemotron-H 56B on 256 GPUs in BF16: the FP8 recipe's layout."""
    return vary(nemotronh_56b_pretrain_256gpu_gb300_fp8cs_config(), "bf16")


@recipe
def nemotron_3_nano_pretrain_8gpu_gb300_bf16_config() -> ConfigContainer:
    """Nano on 8 GPUs in BF16."""
    return common.nano_tuned("bf16", micro=4, dispatcher="ncclep")


@recipe
def nemotron_3_nano_pretrain_8gpu_gb300_fp8mx_config() -> ConfigContainer:
    """Nano on 8 GPUs in MXFP8: attention included, with fused experts."""
    cfg = vary(nemotron_3_nano_pretrain_8gpu_gb300_bf16_config(), "fp8mx")
    tuning.fused_experts(cfg)
    tuning.cluster_margin(cfg)
    cfg.mixed_precision.fp8_dot_product_attention = True
    return cfg


@recipe
def nemotron_3_nano_pretrain_8gpu_gb300_nvfp4_config() -> ConfigContainer:
    """Nano on 8 GPUs in NVFP4."""
    return common.nano_tuned("nvfp4", micro=4)


@recipe
def nemotron_3_5_lightning_pretrain_8gpu_gb300_bf16_config() -> ConfigContainer:
    """Lightning on 8 GPUs in BF16."""
    return common.as_lightning(nemotron_3_nano_pretrain_8gpu_gb300_bf16_config())


@recipe
def nemotron_3_5_lightning_pretrain_8gpu_gb300_fp8mx_config() -> ConfigContainer:
    """Lightning on 8 GPUs in MXFP8: the whole step in one graph."""
    cfg = common.lightning_in_mxfp8(micro=4)
    tuning.full_iteration_graph(cfg)
    tuning.cluster_margin(cfg)
    cfg.model.moe_expert_rank_capacity_factor = 1.5
    return cfg


@recipe
def nemotron_3_5_lightning_pretrain_8gpu_gb300_nvfp4_config() -> ConfigContainer:
    """Lightning on 8 GPUs in NVFP4."""
    return common.as_lightning(nemotron_3_nano_pretrain_8gpu_gb300_nvfp4_config())


@recipe
def nemotron_3_5_lightning_pretrain_8gpu_gb300_fp8mx_fsdp_config() -> ConfigContainer:
    """Lightning on 8 GPUs in MXFP8: Megatron-FSDP, without graphs."""
    cfg = vary(common.as_lightning(common.nano_tuned("fp8mx", micro=3)), batch=384)
    tuning.fsdp(cfg)
    cfg.model.update(cuda_graph_impl="none", cuda_graph_modules=[])
    return cfg


@recipe
def nemotron_3_super_pretrain_64gpu_gb300_bf16_config() -> ConfigContainer:
    """Super on 64 GPUs in BF16."""
    return common.super_tuned("bf16", ep=64)


@recipe
def nemotron_3_super_pretrain_64gpu_gb300_fp8mx_config() -> ConfigContainer:
    """Super on 64 GPUs in MXFP8."""
    return common.super_tuned("fp8mx", ep=8)


@recipe
def nemotron_3_super_pretrain_64gpu_gb300_nvfp4_config() -> ConfigContainer:
    """Super on 64 GPUs in NVFP4."""
    return common.super_tuned("nvfp4", ep=16)


@recipe
def nemotron_3_ultra_pretrain_256gpu_gb300_fp8mx_config() -> ConfigContainer:
    """Ultra on 256 GPUs in MXFP8."""
    return common.ultra_on_racks("fp8mx")


@recipe
def nemotron_3_ultra_pretrain_256gpu_gb300_nvfp4_config() -> ConfigContainer:
    """Ultra on 256 GPUs in NVFP4."""
    return common.ultra_on_racks("nvfp4")
