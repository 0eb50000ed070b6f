"""DeepSeek-V3 on GB200."""

from perf_recipes import tuning
from perf_recipes.deepseek import common
from perf_recipes.deepseek.common import ConfigContainer, allow_nondeterminism
from perf_recipes.deepseek.gb300 import deepseek_v3 as gb300
from perf_recipes.tuning import recipe, vary


@recipe
def deepseek_v3_pretrain_256gpu_gb200_bf16_config() -> ConfigContainer:
    """256 GPUs in BF16: GB300's layout, recomputing attention's up-projections to fit two thirds of the memory."""
    cfg = gb300.deepseek_v3_pretrain_256gpu_gb300_bf16_config()
    tuning.dispatch(cfg, "ncclep")
    tuning.recompute(cfg, "mla_up_proj")
    allow_nondeterminism(cfg, False)
    cfg.train.global_batch_size = 4096
    return cfg


@recipe
def deepseek_v3_pretrain_256gpu_gb200_fp8cs_config() -> ConfigContainer:
    """256 GPUs in FP8 with current scaling: the dense MLPs are recomputed."""
    cfg = vary(common.deepseek_v3_tuned(), "fp8cs")
    tuning.parallelize(cfg, pp=4, vp=4, ep=64)
    tuning.layer_graphs(cfg, "attn", "moe_router", "moe_preprocess")
    tuning.recompute(cfg, "mlp")
    allow_nondeterminism(cfg, False)
    return cfg


def _in_less_memory(cfg: ConfigContainer) -> ConfigContainer:
    """Spread a GB300 recipe over four pipeline ranks, and recompute attention's up-projections."""
    tuning.parallelize(cfg, pp=4, vp=4, ep=64)
    tuning.recompute(cfg, "mla_up_proj")
    allow_nondeterminism(cfg, cfg.model.use_transformer_engine_op_fuser)
    return cfg


@recipe
def deepseek_v3_pretrain_256gpu_gb200_fp8mx_config() -> ConfigContainer:
    """256 GPUs in MXFP8: the whole step in one graph, with attention in BF16."""
    cfg = _in_less_memory(gb300.deepseek_v3_pretrain_256gpu_gb300_fp8mx_config())
    cfg.mixed_precision.fp8_dot_product_attention = False
    return cfg


@recipe
def deepseek_v3_pretrain_256gpu_gb200_nvfp4_config() -> ConfigContainer:
    """256 GPUs in NVFP4: one graph for the step and one for the optimizer."""
    cfg = _in_less_memory(gb300.deepseek_v3_pretrain_256gpu_gb300_nvfp4_config())
    tuning.recompute(cfg, "mla_up_proj", "mlp")
    common.capture_optimizer(cfg)
    cfg.model.update(moe_paged_stash_buffer_size_factor_cuda=1.1, pipeline_model_parallel_layout=common.SIXTEEN_STAGES)
    return cfg


@recipe
def deepseek_v3_pretrain_256gpu_gb200_fp8mx_large_scale_config() -> ConfigContainer:
    """256 GPUs in MXFP8: the few microbatches that each rank gets in a job of thousands of GPUs."""
    return vary(deepseek_v3_pretrain_256gpu_gb200_fp8mx_config(), batch=256)


@recipe
def deepseek_v3_pretrain_256gpu_gb200_fp8mx_partial_cg_dev_config() -> ConfigContainer:
    """256 GPUs in MXFP8: dropless experts, whose inputs wait on the host."""
    cfg = _in_less_memory(gb300.deepseek_v3_pretrain_256gpu_gb300_fp8mx_partial_cg_dev_config())
    tuning.offload(cfg, "expert_fc1")
    return cfg
