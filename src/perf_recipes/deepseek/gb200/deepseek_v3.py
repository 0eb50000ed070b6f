"""DeepSeek-V3 on GB200."""

from perf_recipes import tuning
from perf_recipes.deepseek.common import ConfigContainer, allow_nondeterminism
from perf_recipes.deepseek.gb300 import deepseek_v3 as gb300
from perf_recipes.tuning import recipe


@recipe
def deepseek_v3_pretrain_256gpu_gb200_bf16_config() -> ConfigContainer:
    """256 GPUs in BF16: GB300's layout, recomputing attention's up-projections to fit two thirds of the memory."""
    cfg = gb300.deepseek_v3_pretrain_256gpu_gb300_bf16_config()
    tuning.dispatch(cfg, "ncclep")
    tuning.recompute(cfg, "mla_up_proj")
    allow_nondeterminism(cfg, False)
    cfg.train.global_batch_size = 4096
    return cfg
