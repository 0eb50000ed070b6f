"""Nemotron-H and Nemotron 3 on B200."""

from perf_recipes import tuning
from perf_recipes.nemotronh import common
from perf_recipes.nemotronh.common import ConfigContainer
from perf_recipes.tuning import recipe

_NEMOTRON_3_5_LIGHTNING_MODEL_ID = common.LIGHTNING_MODEL_ID
_NEMOTRON_3_5_LIGHTNING_MODEL_REVISION = common.LIGHTNING_MODEL_REVISION


@recipe
def nemotronh_56b_pretrain_64gpu_b200_fp8cs_config() -> ConfigContainer:
    """Nemotron-H 56B on 64 GPUs in FP8 with current scaling: overlapped tensor parallelism over pairs of GPUs."""
    cfg = tuning.benchmark(common.nemotronh_56b())
    tuning.set_precision(cfg, "fp8cs")
    tuning.parallelize(cfg, tp=2)
    tuning.layer_graphs(cfg, "mamba", "attn")
    cfg.comm_overlap.tp_comm_overlap = True
    cfg.model.vocab_size = 32000  # What Megatron-Bridge's benchmark trains; the released model has 131,072.
    cfg.train.global_batch_size = 192
    return cfg


@recipe
def nemotronh_56b_pretrain_256gpu_b200_fp8cs_config() -> ConfigContainer:
    """Nemotron-H 56B on 256 GPUs in FP8 with current scaling: four times the GPUs and the batch."""
    cfg = nemotronh_56b_pretrain_64gpu_b200_fp8cs_config()
    cfg.train.global_batch_size = 768
    return cfg


@recipe
def nemotronh_56b_pretrain_256gpu_b200_bf16_config() -> ConfigContainer:
    """Nemotron-H 56B on 256 GPUs in BF16, with the FP8 recipe's layout."""
    cfg = nemotronh_56b_pretrain_256gpu_b200_fp8cs_config()
    tuning.set_precision(cfg, "bf16")
    return cfg


@recipe
def nemotron_3_super_pretrain_64gpu_b200_bf16_config() -> ConfigContainer:
    """Nemotron 3 Super on 64 GPUs in BF16: an expert group in each node, and recompute of what is cheap."""
    cfg = common.nemotron_3_tuned(common.nemotron_3_super())
    tuning.parallelize(cfg, tp=2, ep=8)
    tuning.dispatch(cfg, "ncclep")
    tuning.layer_graphs(cfg, "mamba", "attn", "moe_router", "moe_preprocess")
    tuning.recompute(cfg, "moe_act", "layernorm", "core_attn")
    cfg.ddp.bucket_size = None
    return cfg


def _super_in_one_graph(precision: tuning.Precision, capacity: float) -> ConfigContainer:
    cfg = nemotron_3_super_pretrain_64gpu_b200_bf16_config()
    tuning.set_precision(cfg, precision)
    tuning.static_moe(cfg, capacity)
    cfg.model.moe_router_padding_for_quantization = True
    cfg.env_vars["CUDNNFE_CLUSTER_OVERLAP_MARGIN"] = 8
    return cfg


@recipe
def nemotron_3_super_pretrain_64gpu_b200_fp8mx_config() -> ConfigContainer:
    """Nemotron 3 Super on 64 GPUs in MXFP8, attention included, with the whole step in one graph."""
    cfg = _super_in_one_graph("fp8mx", capacity=1.5)
    cfg.mixed_precision.fp8_dot_product_attention = True
    cfg.model.update(recompute_granularity=None, recompute_modules=None)
    return cfg


@recipe
def nemotron_3_super_pretrain_64gpu_b200_nvfp4_config() -> ConfigContainer:
    """Nemotron 3 Super on 64 GPUs in NVFP4, with its sensitive layers in BF16 or MXFP8."""
    cfg = _super_in_one_graph("nvfp4", capacity=1.2)
    tuning.recompute(cfg, "moe_act", "layernorm")
    common.protect_sensitive_layers(cfg)
    return cfg


def _nano(precision: tuning.Precision) -> ConfigContainer:
    """One node is one expert group."""
    cfg = common.nemotron_3_tuned(common.nemotron_3_nano())
    tuning.set_precision(cfg, precision)
    tuning.parallelize(cfg, ep=8)
    tuning.dispatch(cfg, "hybridep", sms=32 if precision == "fp8mx" else 16)
    tuning.layer_graphs(cfg, "attn", "mamba", "moe_router", "moe_preprocess")
    tuning.cudnn_norms(cfg)
    cfg.comm_overlap.tp_comm_overlap = True  # It counts once tensor parallelism is turned on.
    cfg.ddp.average_in_collective = True
    cfg.train.micro_batch_size = 2
    return cfg


@recipe
def nemotron_3_nano_pretrain_8gpu_b200_bf16_config() -> ConfigContainer:
    """Nemotron 3 Nano on 8 GPUs in BF16."""
    return _nano("bf16")


@recipe
def nemotron_3_nano_pretrain_8gpu_b200_fp8mx_config() -> ConfigContainer:
    """Nemotron 3 Nano on 8 GPUs in MXFP8."""
    return _nano("fp8mx")


@recipe
def nemotron_3_nano_pretrain_8gpu_b200_nvfp4_config() -> ConfigContainer:
    """Nemotron 3 Nano on 8 GPUs in NVFP4."""
    return _nano("nvfp4")


def _apply_nemotron_3_5_lightning_defaults(cfg: ConfigContainer) -> ConfigContainer:
    """Turn a Nano recipe, in place, into Lightning's: the same execution, with multi-token prediction."""
    cfg.model.update(
        hf_model_id=_NEMOTRON_3_5_LIGHTNING_MODEL_ID, hf_model_revision=_NEMOTRON_3_5_LIGHTNING_MODEL_REVISION
    )
    common.add_shared_mtp(cfg)
    return cfg


@recipe
def nemotron_3_5_lightning_pretrain_8gpu_b200_bf16_config() -> ConfigContainer:
    """Nemotron 3.5 Lightning on 8 GPUs in BF16."""
    cfg = _apply_nemotron_3_5_lightning_defaults(nemotron_3_nano_pretrain_8gpu_b200_bf16_config())
    tuning.dispatch(cfg, "ncclep", sms=16)
    return cfg


@recipe
def nemotron_3_5_lightning_pretrain_8gpu_b200_fp8mx_config() -> ConfigContainer:
    """Nemotron 3.5 Lightning on 8 GPUs in MXFP8, attention included, with fused experts."""
    cfg = _apply_nemotron_3_5_lightning_defaults(nemotron_3_nano_pretrain_8gpu_b200_fp8mx_config())
    tuning.dispatch(cfg, "ncclep")
    cfg.mixed_precision.fp8_dot_product_attention = True
    cfg.model.use_transformer_engine_op_fuser = True
    return cfg


@recipe
def nemotron_3_5_lightning_pretrain_8gpu_b200_nvfp4_config() -> ConfigContainer:
    """Nemotron 3.5 Lightning on 8 GPUs in NVFP4."""
    return _apply_nemotron_3_5_lightning_defaults(nemotron_3_nano_pretrain_8gpu_b200_nvfp4_config())
