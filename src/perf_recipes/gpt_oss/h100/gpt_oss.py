"""GPT-OSS on H100."""

from perf_recipes import tuning
from perf_recipes.gpt_oss import common
from perf_recipes.gpt_oss.common import ConfigContainer
from perf_recipes.tuning import recipe, vary


@recipe
def gpt_oss_120b_pretrain_64gpu_h100_bf16_config() -> ConfigContainer:
    """120B on 64 GPUs in BF16: an expert group in each node, and four pipeline ranks to fit 80 GB."""
    cfg = vary(common.gpt_oss_120b_tuned("bf16", pp=4, ep=8), micro=1)
    tuning.recompute(cfg, "layernorm", "moe_act")
    cfg.env_vars["CUDA_DEVICE_MAX_CONNECTIONS"] = 32
    return cfg


@recipe
def gpt_oss_120b_pretrain_64gpu_h100_fp8cs_config() -> ConfigContainer:
    """120B on 64 GPUs in FP8 with current scaling."""
    return vary(gpt_oss_120b_pretrain_64gpu_h100_bf16_config(), "fp8cs")
