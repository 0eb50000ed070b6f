"""Nemotron-H and Nemotron 3 on B200."""

from itertools import pairwise

from perf_recipes import tuning
from perf_recipes.nemotronh import common
from perf_recipes.nemotronh.common import ConfigContainer
from perf_recipes.tuning import recipe, vary

_NEMOTRON_3_5_LIGHTNING_MODEL_ID = common.LIGHTNING_MODEL_ID
_NEMOTRON_3_5_LIGHTNING_MODEL_REVISION = common.LIGHTNING_MODEL_REVISION


@recipe
def nemotronh_56b_pretrain_64gpu_b200_fp8cs_config() -> ConfigContainer:
    """Nemotron-H 56B on 64 GPUs in FP8 with current scaling."""
    return common.nemotronh_56b_tuned()


@recipe
def nemotronh_56b_pretrain_256gpu_b200_fp8cs_config() -> ConfigContainer:
    """Nemotron-H 56B on 256 GPUs in FP8 with current scaling: four times the GPUs and the batch."""
    return vary(nemotronh_56b_pretrain_64gpu_b200_fp8cs_config(), batch=768)


@recipe
def nemotronh_56b_pretrain_256gpu_b200_bf16_config() -> ConfigContainer:
    """Nemotron-H 56B on 256 GPUs in BF16: the FP8 recipe's layout."""
    return vary(nemotronh_56b_pretrain_256gpu_b200_fp8cs_config(), "bf16")


@recipe
def nemotron_3_nano_pretrain_8gpu_b200_bf16_config() -> ConfigContainer:
    """Nano on 8 GPUs in BF16."""
    return common.nano_tuned("bf16", micro=2)


@recipe
def nemotron_3_nano_pretrain_8gpu_b200_fp8mx_config() -> ConfigContainer:
    """Nano on 8 GPUs in MXFP8."""
    return common.nano_tuned("fp8mx", micro=2, sms=32)


@recipe
def nemotron_3_nano_pretrain_8gpu_b200_nvfp4_config() -> ConfigContainer:
    """Nano on 8 GPUs in NVFP4."""
    return common.nano_tuned("nvfp4", micro=2)


def _apply_nemotron_3_5_lightning_defaults(cfg: ConfigContainer) -> ConfigContainer:
    """Turn a Nano recipe, in place, into Lightning's."""
    return common.as_lightning(cfg)


@recipe
def nemotron_3_5_lightning_pretrain_8gpu_b200_bf16_config() -> ConfigContainer:
    """Lightning on 8 GPUs in BF16."""
    return _apply_nemotron_3_5_lightning_defaults(common.nano_tuned("bf16", micro=2, dispatcher="ncclep"))


@recipe
def nemotron_3_5_lightning_pretrain_8gpu_b200_fp8mx_config() -> ConfigContainer:
    """Lightning on 8 GPUs in MXFP8."""
    return common.lightning_in_mxfp8(micro=2, sms=32)


@recipe
def nemotron_3_5_lightning_pretrain_8gpu_b200_nvfp4_config() -> ConfigContainer:
    """Lightning on 8 GPUs in NVFP4."""
    return _apply_nemotron_3_5_lightning_defaults(nemotron_3_nano_pretrain_8gpu_b200_nvfp4_config())


@recipe
def nemotron_3_super_pretrain_64gpu_b200_bf16_config() -> ConfigContainer:
    """Super on 64 GPUs in BF16: an expert group in each node, and recompute of what is cheap."""
    cfg = common.super_tuned("bf16", tp=2, ep=8)
    tuning.layer_graphs(cfg, "mamba", "attn", "moe_router", "moe_preprocess")
    tuning.recompute(cfg, "moe_act", "layernorm", "core_attn")
    return cfg


@recipe
def nemotron_3_super_pretrain_64gpu_b200_fp8mx_config() -> ConfigContainer:
    """Super on 64 GPUs in MXFP8."""
    return common.super_tuned("fp8mx", tp=2, ep=8)


@recipe
def nemotron_3_super_pretrain_64gpu_b200_nvfp4_config() -> ConfigContainer:
    """Super on 64 GPUs in NVFP4: NVFP4 weights, a smaller token budget, and recompute of what is cheap."""
    cfg = common.super_tuned("nvfp4", tp=2, ep=8)
    tuning.recompute(cfg, "moe_act", "layernorm")
    cfg.mixed_precision.fp4_param_gather = True
    cfg.model.moe_expert_rank_capacity_factor = 1.2
    return cfg


def _ultra(precision: tuning.Precision) -> ConfigContainer:
    """With no rack to shard weights over, a pipeline of eight stages. The last is short, for MTP and the loss."""
    cfg = common.offload_more(common.ultra_tuned(precision))
    tuning.parallelize(cfg, tp=4, pp=4, vp=2, ep=32)
    tuning.layer_graphs(cfg, "attn", "mamba", "moe_router")
    layers, cuts = cfg.model.hybrid_layer_pattern or "", [0, *range(13, 98, 14), 108]
    cfg.model.hybrid_layer_pattern = "|".join(layers[start:end] for start, end in pairwise(cuts))
    cfg.env_vars["NCCL_EP_HT_EM_PULL_PUSH"] = 0
    return cfg


@recipe
def nemotron_3_ultra_pretrain_256gpu_b200_fp8mx_config() -> ConfigContainer:
    """Ultra on 256 GPUs in MXFP8."""
    return _ultra("fp8mx")


@recipe
def nemotron_3_ultra_pretrain_256gpu_b200_nvfp4_config() -> ConfigContainer:
    """Ultra on 256 GPUs in NVFP4."""
    return _ultra("nvfp4")
