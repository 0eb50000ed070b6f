"""DeepSeek-V4 on GB200."""

from perf_recipes import tuning
from perf_recipes.config import ConfigContainer
from perf_recipes.deepseek import v4
from perf_recipes.tuning import recipe


@recipe
def deepseek_v4_flash_pretrain_128gpu_gb200_fp8mx_config() -> ConfigContainer:
    """128 GPUs in MXFP8, with no pipeline: the expert megakernel among 32 ranks, and the whole step in one graph."""
    cfg = v4.flash_tuned()
    tuning.parallelize(cfg, ep=32)
    tuning.megakernel(cfg, sms=40, rows=32768)
    tuning.full_iteration_graph(cfg)
    tuning.recompute(cfg, "mla_up_proj")
    tuning.cudnn_norms(cfg)
    cfg.model.moe_paged_stash_buffer_size_factor_cuda = 1.2
    cfg.train.manual_gc_interval = 500
    return cfg
