"""GPT-OSS on B300."""

from perf_recipes import tuning
from perf_recipes.gpt_oss import common
from perf_recipes.gpt_oss.common import ConfigContainer
from perf_recipes.tuning import recipe, vary


def _120b(precision: tuning.Precision) -> ConfigContainer:
    """An expert group is one node's NVLink domain."""
    cfg = common.gpt_oss_120b_tuned(precision, ep=8)
    tuning.dispatch(cfg, "ncclep" if precision == "bf16" else "hybridep")
    tuning.layer_graphs(cfg, "attn", "moe_router", "moe_preprocess")
    return cfg


@recipe
def gpt_oss_120b_pretrain_64gpu_b300_bf16_config() -> ConfigContainer:
    """120B on 64 GPUs in BF16."""
    return _120b("bf16")


@recipe
def gpt_oss_120b_pretrain_64gpu_b300_fp8mx_config() -> ConfigContainer:
    """120B on 64 GPUs in MXFP8."""
    return _120b("fp8mx")


def _20b(precision: tuning.Precision, *, lr: float, warmup: int) -> ConfigContainer:
    """Two GPUs share each sequence, and the rate stays at its peak."""
    cfg = vary(common.gpt_oss_20b_tuned(precision, cp=2, ep=4), batch=4)
    tuning.cudnn_norms(cfg, False)
    return common.learning(cfg, lr=lr, min_lr=lr, warmup=warmup)


@recipe
def gpt_oss_20b_pretrain_8gpu_b300_fp8mx_config() -> ConfigContainer:
    """20B on 8 GPUs in MXFP8."""
    return common.whole_step_graph(_20b("fp8mx", lr=4e-4, warmup=512), capacity=5)


@recipe
def gpt_oss_20b_pretrain_8gpu_b300_nvfp4_config() -> ConfigContainer:
    """20B on 8 GPUs in NVFP4."""
    return _20b("nvfp4", lr=6e-4, warmup=64)


@recipe
def gpt_oss_20b_pretrain_64gpu_b300_fp8mx_config() -> ConfigContainer:
    """20B on 64 GPUs in MXFP8."""
    return vary(gpt_oss_20b_pretrain_8gpu_b300_fp8mx_config(), batch=32)


@recipe
def gpt_oss_20b_pretrain_64gpu_b300_nvfp4_config() -> ConfigContainer:
    """20B on 64 GPUs in NVFP4."""
    return vary(gpt_oss_20b_pretrain_8gpu_b300_nvfp4_config(), batch=32)
