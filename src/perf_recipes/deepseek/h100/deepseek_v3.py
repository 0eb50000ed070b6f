"""DeepSeek-V3 on H100."""

from perf_recipes import tuning
from perf_recipes.deepseek.common import ConfigContainer, allow_nondeterminism, deepseek_v3_tuned
from perf_recipes.tuning import recipe


@recipe
def deepseek_v3_pretrain_1024gpu_h100_bf16_config() -> ConfigContainer:
    """1,024 GPUs in BF16: tensor parallelism, 32 stages and more recompute, to fit 80 GB."""
    cfg = deepseek_v3_tuned()
    tuning.parallelize(cfg, tp=2, pp=8, vp=4, ep=64)
    tuning.recompute(cfg, "mla_up_proj", "mlp")
    allow_nondeterminism(cfg, False)
    cfg.model.pipeline_model_parallel_layout = "Et|(tt|)*30mL"
    cfg.comm_overlap.overlap_grad_reduce = False
    cfg.train.global_batch_size = 16384
    return cfg
