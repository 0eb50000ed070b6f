"""GPT-OSS on GB300."""

from perf_recipes import tuning
from perf_recipes.gpt_oss import common
from perf_recipes.gpt_oss.common import ConfigContainer
from perf_recipes.tuning import recipe, vary


@recipe
def gpt_oss_120b_pretrain_64gpu_gb300_bf16_config() -> ConfigContainer:
    """120B on 64 GPUs in BF16: one expert group, with graphs of all but the experts."""
    cfg = common.gpt_oss_120b_tuned("bf16", ep=64)
    tuning.layer_graphs(cfg, "attn", "moe_router", "moe_preprocess")
    return cfg


@recipe
def gpt_oss_120b_pretrain_64gpu_gb300_fp8mx_config() -> ConfigContainer:
    """120B on 64 GPUs in MXFP8: attention and LM head included, with the whole step in one graph."""
    cfg = common.gpt_oss_120b_tuned("fp8mx", ep=16)
    tuning.dispatch(cfg, "ncclep")
    tuning.overlap_experts_in_one_graph(cfg)
    cfg.model.update(cuda_graph_warmup_steps=2, fp8_output_proj=True)
    cfg.mixed_precision.fp8_dot_product_attention = True
    cfg.ddp.bucket_size = 128 * 1024 * 1024
    return cfg


@recipe
def gpt_oss_20b_pretrain_8gpu_gb300_fp8mx_config() -> ConfigContainer:
    """20B on 8 GPUs in MXFP8: every GPU has every expert."""
    cfg = common.whole_step_graph(common.gpt_oss_20b_tuned("fp8mx"), capacity=1.5)
    cfg.env_vars["NVTE_USE_FAST_MATH"] = 1
    return common.learning(vary(cfg, batch=24, micro=3), lr=5e-4, warmup=256)


@recipe
def gpt_oss_20b_pretrain_8gpu_gb300_nvfp4_config() -> ConfigContainer:
    """20B on 8 GPUs in NVFP4."""
    return common.learning(vary(common.gpt_oss_20b_tuned("nvfp4", ep=2), batch=24, micro=3), lr=4e-4, warmup=192)


@recipe
def gpt_oss_20b_pretrain_72gpu_gb300_fp8mx_config() -> ConfigContainer:
    """20B on 72 GPUs in MXFP8: two GPUs share each sequence."""
    cfg = common.whole_step_graph(common.gpt_oss_20b_tuned("fp8mx", cp=2, ep=4), capacity=5)
    cfg.env_vars["NVTE_USE_FAST_MATH"] = 1
    return common.learning(vary(cfg, batch=36), lr=4e-4, warmup=256)


@recipe
def gpt_oss_20b_pretrain_72gpu_gb300_nvfp4_config() -> ConfigContainer:
    """20B on 72 GPUs in NVFP4: two GPUs share each sequence."""
    return common.learning(vary(common.gpt_oss_20b_tuned("nvfp4", cp=2, ep=4), batch=36), lr=6e-4, warmup=64)


@recipe
def gpt_oss_20b_pretrain_512gpu_gb300_fp8mx_config() -> ConfigContainer:
    """20B on 512 GPUs in MXFP8: eight GPUs share each sequence."""
    cfg = common.whole_step_graph(common.gpt_oss_20b_tuned("fp8mx", tp=2, cp=4, ep=8), capacity=7)
    return common.learning(vary(cfg, batch=64), lr=5.2e-4, warmup=32)
