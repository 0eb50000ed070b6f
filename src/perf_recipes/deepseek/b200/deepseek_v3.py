"""DeepSeek-V3 on B200."""

from perf_recipes import tuning
from perf_recipes.deepseek.common import ConfigContainer, allow_nondeterminism, deepseek_v3_tuned
from perf_recipes.tuning import recipe


@recipe
def deepseek_v3_pretrain_256gpu_b200_bf16_config() -> ConfigContainer:
    """256 GPUs in BF16: an expert group is one node's NVLink domain, so the pipeline is eight ranks deep."""
    cfg = deepseek_v3_tuned()
    tuning.parallelize(cfg, pp=8, ep=8)
    tuning.recompute(cfg, "mla_up_proj")
    allow_nondeterminism(cfg, False)
    cfg.model.pipeline_model_parallel_layout = "Et*8|(t*8|)*6t*5mL"
    return cfg
