"""GPT-OSS on B200."""

from perf_recipes import tuning
from perf_recipes.gpt_oss import common
from perf_recipes.gpt_oss.common import ConfigContainer
from perf_recipes.tuning import recipe


def _120b(precision: tuning.Precision) -> ConfigContainer:
    """An expert group in each node, recomputing what is cheap."""
    cfg = common.gpt_oss_120b_tuned(precision, ep=8)
    tuning.recompute(cfg, "layernorm", "moe_act")
    return cfg


@recipe
def gpt_oss_120b_pretrain_64gpu_b200_bf16_config() -> ConfigContainer:
    """120B on 64 GPUs in BF16."""
    cfg = _120b("bf16")
    tuning.dispatch(cfg, "ncclep", sms=16)
    cfg.model.moe_use_grouped_tensor = False
    return cfg


@recipe
def gpt_oss_120b_pretrain_64gpu_b200_fp8mx_config() -> ConfigContainer:
    """120B on 64 GPUs in MXFP8."""
    return _120b("fp8mx")
