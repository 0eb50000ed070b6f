"""DeepSeek-V3 on H100."""

from perf_recipes import tuning
from perf_recipes.deepseek import common
from perf_recipes.deepseek.common import ConfigContainer, allow_nondeterminism, deepseek_v3_tuned
from perf_recipes.tuning import recipe, vary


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


@recipe
def deepseek_v3_pretrain_1024gpu_h100_fp8cs_config() -> ConfigContainer:
    """1,024 GPUs in FP8 with current scaling."""
    return vary(deepseek_v3_pretrain_1024gpu_h100_bf16_config(), "fp8cs")


@recipe
def deepseek_v3_pretrain_1024gpu_h100_fp8sc_config() -> ConfigContainer:
    """1,024 GPUs in FP8 with block scaling: DeepSeek's own format, over 16 stages."""
    cfg = vary(deepseek_v3_pretrain_1024gpu_h100_bf16_config(), "fp8sc")
    tuning.parallelize(cfg, tp=2, pp=8, vp=2, ep=64)
    tuning.gather_in_bf16(cfg)
    cfg.model.pipeline_model_parallel_layout = common.SIXTEEN_STAGES
    return cfg


@recipe
def deepseek_v3_pretrain_1024gpu_h100_fp8sc_large_scale_config() -> ConfigContainer:
    """1,024 GPUs in FP8 with block scaling: the few microbatches that each rank gets in a still larger job."""
    return vary(deepseek_v3_pretrain_1024gpu_h100_fp8sc_config(), batch=1024)


@recipe
def deepseek_v3_pretrain_64gpu_h100_bf16_config() -> ConfigContainer:
    """64 GPUs in BF16: an expert group in each node. Optimizer state cannot fit the GPUs, and stays on the host."""
    cfg = vary(deepseek_v3_pretrain_1024gpu_h100_bf16_config(), batch=1024)
    tuning.parallelize(cfg, tp=2, pp=8, vp=4, ep=8)
    cfg.optimizer.update(optimizer_cpu_offload=True, optimizer_offload_fraction=1.0)
    return cfg


@recipe
def deepseek_v3_pretrain_64gpu_h100_fp8cs_config() -> ConfigContainer:
    """64 GPUs in FP8 with current scaling: the host's optimizer updates BF16 weights."""
    cfg = vary(deepseek_v3_pretrain_64gpu_h100_bf16_config(), "fp8cs")
    tuning.gather_in_bf16(cfg)
    return cfg


@recipe
def deepseek_v3_pretrain_64gpu_h100_bf16_proxy_config() -> ConfigContainer:
    """64 GPUs in BF16: a debugging proxy of 13 layers."""
    return common.thirteen_layers(vary(deepseek_v3_pretrain_1024gpu_h100_bf16_config(), batch=1024), tp=2, ep=64)


@recipe
def deepseek_v3_pretrain_64gpu_h100_fp8cs_proxy_config() -> ConfigContainer:
    """64 GPUs in FP8 with current scaling: a debugging proxy of 13 layers."""
    return vary(deepseek_v3_pretrain_64gpu_h100_bf16_proxy_config(), "fp8cs")
