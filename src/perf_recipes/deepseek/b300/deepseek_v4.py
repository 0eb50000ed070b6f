"""DeepSeek-V4 on B300."""

from perf_recipes import tuning
from perf_recipes.config import ConfigContainer
from perf_recipes.deepseek.b200 import deepseek_v4 as b200
from perf_recipes.tuning import recipe, vary


@recipe
def deepseek_v4_flash_pretrain_128gpu_b300_fp8mx_config() -> ConfigContainer:
    """B200's layout with microbatches of two, and the whole step in one graph."""
    cfg = b200.deepseek_v4_flash_pretrain_128gpu_b200_fp8mx_config()
    tuning.full_iteration_graph(cfg)
    tuning.recompute(cfg, "mla_up_proj")
    tuning.cudnn_norms(cfg)
    tuning.cluster_margin(cfg)
    cfg.model.moe_paged_stash = True
    cfg.env_vars["TORCH_NCCL_AVOID_RECORD_STREAMS"] = 1
    cfg.dist.distributed_timeout_minutes = 10
    return vary(cfg, micro=2)
