"""DeepSeek-V4 on B200."""

from perf_recipes import tuning
from perf_recipes.config import ConfigContainer
from perf_recipes.deepseek import v4
from perf_recipes.deepseek.common import allow_nondeterminism
from perf_recipes.tuning import recipe


@recipe
def deepseek_v4_flash_pretrain_128gpu_b200_fp8mx_config() -> ConfigContainer:
    """128 GPUs in MXFP8: four pipeline ranks, each node an expert group, with graphs of the routers."""
    cfg = v4.flash_tuned()
    tuning.parallelize(cfg, pp=4, ep=8)
    v4.split(cfg, 11, 11, 11, 10)
    tuning.fused_experts(cfg, capacity=1.5)
    tuning.layer_graphs(cfg, "moe_router", "moe_preprocess")
    tuning.recompute(cfg, "mla_up_proj", "mlp")
    cfg.model.update(moe_use_grouped_tensor=False, moe_paged_stash_buffer_size_factor_cuda=1.5)
    cfg.set("model.batch_p2p_sync", False)
    allow_nondeterminism(cfg, True)
    cfg.dist.distributed_timeout_minutes = 30
    return cfg


@recipe
def deepseek_v4_flash_pretrain_128gpu_b200_fp8mx_ncclep_config() -> ConfigContainer:
    """The same, which already uses NCCL EP."""
    return deepseek_v4_flash_pretrain_128gpu_b200_fp8mx_config()
