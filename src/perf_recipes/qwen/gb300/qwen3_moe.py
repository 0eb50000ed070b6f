"""Qwen3 on GB300."""

from perf_recipes import tuning
from perf_recipes.qwen import common
from perf_recipes.qwen.common import ConfigContainer
from perf_recipes.tuning import recipe, vary


def _30b(precision: tuning.Precision) -> ConfigContainer:
    """Microbatches of eight keep attention's kernels long enough to need no graph."""
    cfg = common.qwen3_30b_tuned(precision, micro=8)
    tuning.layer_graphs(cfg, "moe_router", "moe_preprocess")
    return cfg


@recipe
def qwen3_30b_a3b_pretrain_8gpu_gb300_bf16_config() -> ConfigContainer:
    """30B on 8 GPUs in BF16."""
    return common.on_nccl_ep(_30b("bf16"))


@recipe
def qwen3_30b_a3b_pretrain_8gpu_gb300_fp8cs_config() -> ConfigContainer:
    """30B on 8 GPUs in FP8 with current scaling."""
    return _30b("fp8cs")


@recipe
def qwen3_30b_a3b_pretrain_8gpu_gb300_fp8mx_config() -> ConfigContainer:
    """30B on 8 GPUs in MXFP8: the whole step in one graph."""
    return common.in_one_graph(common.on_nccl_ep(_30b("fp8mx")))


@recipe
def qwen3_30b_a3b_pretrain_8gpu_gb300_nvfp4_config() -> ConfigContainer:
    """30B on 8 GPUs in NVFP4."""
    return _30b("nvfp4")


@recipe
def qwen3_30b_a3b_pretrain_32gpu_gb300_bf16_config() -> ConfigContainer:
    """30B on 32 GPUs in BF16."""
    return vary(qwen3_30b_a3b_pretrain_8gpu_gb300_bf16_config(), batch=2048)


@recipe
def qwen3_30b_a3b_pretrain_32gpu_gb300_fp8cs_config() -> ConfigContainer:
    """30B on 32 GPUs in FP8 with current scaling."""
    return vary(qwen3_30b_a3b_pretrain_8gpu_gb300_fp8cs_config(), batch=2048)


@recipe
def qwen3_235b_a22b_pretrain_64gpu_gb300_bf16_config() -> ConfigContainer:
    """235B on 64 GPUs in BF16."""
    return common.qwen3_235b_tuned("bf16", pp=2, ep=32, micro=2)


@recipe
def qwen3_235b_a22b_pretrain_64gpu_gb300_fp8cs_config() -> ConfigContainer:
    """235B on 64 GPUs in FP8 with current scaling."""
    return common.qwen3_235b_tuned("fp8cs", pp=2, ep=32, micro=2)


@recipe
def qwen3_235b_a22b_pretrain_64gpu_gb300_nvfp4_config() -> ConfigContainer:
    """235B on 64 GPUs in NVFP4."""
    return common.qwen3_235b_tuned("nvfp4", pp=2, ep=32, micro=2)


@recipe
def qwen3_235b_a22b_pretrain_64gpu_gb300_fp8mx_config() -> ConfigContainer:
    """235B on 64 GPUs in MXFP8: the whole step in one graph."""
    return common.in_one_graph(common.qwen3_235b_tuned("fp8mx", pp=2, vp=12, ep=32, micro=2))


@recipe
def qwen3_235b_a22b_pretrain_64gpu_gb300_nvfp4_full_iteration_config() -> ConfigContainer:
    """235B on 64 GPUs in NVFP4: the whole step in one graph."""
    return common.in_one_graph(common.qwen3_235b_tuned("nvfp4", pp=2, vp=12, ep=32, micro=2))


def _235b(precision: tuning.Precision, vp: int | None = None) -> ConfigContainer:
    return vary(common.qwen3_235b_tuned(precision, pp=4, vp=vp, ep=32, micro=2), batch=8192)


@recipe
def qwen3_235b_a22b_pretrain_256gpu_gb300_bf16_config() -> ConfigContainer:
    """235B on 256 GPUs in BF16."""
    cfg = common.on_nccl_ep(_235b("bf16"))
    cfg.env_vars["TORCH_CPP_LOG_LEVEL"] = "ERROR"
    return cfg


@recipe
def qwen3_235b_a22b_pretrain_256gpu_gb300_fp8cs_config() -> ConfigContainer:
    """235B on 256 GPUs in FP8 with current scaling."""
    return _235b("fp8cs")


@recipe
def qwen3_235b_a22b_pretrain_256gpu_gb300_fp8mx_config() -> ConfigContainer:
    """235B on 256 GPUs in MXFP8: the whole step in one graph."""
    return common.in_one_graph(common.on_nccl_ep(_235b("fp8mx", vp=12)))


@recipe
def qwen3_235b_a22b_pretrain_256gpu_gb300_nvfp4_config() -> ConfigContainer:
    """235B on 256 GPUs in NVFP4: the whole step in one graph."""
    return common.in_one_graph(common.on_nccl_ep(_235b("nvfp4", vp=12)))


@recipe
def qwen3_235b_a22b_pretrain_256gpu_gb300_fp8mx_large_scale_config() -> ConfigContainer:
    """235B on 256 GPUs in MXFP8: the few microbatches that each rank gets in a job of thousands of GPUs."""
    return vary(qwen3_235b_a22b_pretrain_256gpu_gb300_fp8mx_config(), batch=512)


@recipe
def qwen3_235b_a22b_pretrain_128gpu_gb300_fp8mx_paged_stash_dev_config() -> ConfigContainer:
    """235B on 128 GPUs in MXFP8: no pipeline, and the whole step in one graph."""
    cfg = vary(common.qwen3_235b_dev(ep=64), batch=8192)
    tuning.full_iteration_graph(cfg)
    tuning.fused_experts(cfg, capacity=1.2)
    cfg.model.update(cuda_graph_warmup_steps=2, moe_paged_stash=True, moe_paged_stash_buffer_size_factor_cuda=1.0)
    cfg.dist.distributed_timeout_minutes = 220
    return cfg


@recipe
def qwen3_next_80b_a3b_pretrain_64gpu_gb300_bf16_config() -> ConfigContainer:
    """Qwen3-Next on 64 GPUs in BF16."""
    return common.qwen3_next_on_racks("bf16", micro=4)


@recipe
def qwen3_next_80b_a3b_pretrain_64gpu_gb300_fp8mx_config() -> ConfigContainer:
    """Qwen3-Next on 64 GPUs in MXFP8."""
    return common.qwen3_next_on_racks("fp8mx", micro=4)
