"""Qwen3 on GB200."""

from perf_recipes import tuning
from perf_recipes.qwen import common
from perf_recipes.qwen.common import ConfigContainer
from perf_recipes.qwen.gb300 import qwen3_moe as gb300
from perf_recipes.tuning import recipe, vary


@recipe
def qwen3_30b_a3b_pretrain_8gpu_gb200_bf16_config() -> ConfigContainer:
    """30B on 8 GPUs in BF16."""
    cfg = common.qwen3_30b_tuned("bf16", micro=4)
    cfg.comm_overlap.tp_comm_overlap = False
    return cfg


@recipe
def qwen3_30b_a3b_pretrain_8gpu_gb200_fp8cs_config() -> ConfigContainer:
    """30B on 8 GPUs in FP8 with current scaling."""
    return common.qwen3_30b_tuned("fp8cs", micro=4)


@recipe
def qwen3_30b_a3b_pretrain_8gpu_gb200_fp8mx_config() -> ConfigContainer:
    """30B on 8 GPUs in MXFP8: GB300's, with half the microbatch."""
    return vary(gb300.qwen3_30b_a3b_pretrain_8gpu_gb300_fp8mx_config(), micro=4)


@recipe
def qwen3_30b_a3b_pretrain_8gpu_gb200_nvfp4_config() -> ConfigContainer:
    """30B on 8 GPUs in NVFP4."""
    cfg = common.qwen3_30b_tuned("nvfp4", micro=4)
    cfg.optimizer.use_precision_aware_optimizer = True
    return cfg


@recipe
def qwen3_30b_a3b_pretrain_32gpu_gb200_bf16_config() -> ConfigContainer:
    """30B on 32 GPUs in BF16."""
    return vary(qwen3_30b_a3b_pretrain_8gpu_gb200_bf16_config(), batch=2048)


@recipe
def qwen3_30b_a3b_pretrain_32gpu_gb200_fp8cs_config() -> ConfigContainer:
    """30B on 32 GPUs in FP8 with current scaling."""
    return vary(qwen3_30b_a3b_pretrain_8gpu_gb200_fp8cs_config(), batch=2048)


def _30b_dev(precision: tuning.Precision) -> ConfigContainer:
    """One expert group of 16, whose data-parallel collectives run between steps."""
    cfg = common.qwen3_30b_dev(precision, micro=4)
    tuning.parallelize(cfg, ep=16)
    tuning.gather_in_bf16(cfg)
    cfg.comm_overlap.update(overlap_grad_reduce=False, overlap_param_gather=False)
    return cfg


@recipe
def qwen3_30b_a3b_pretrain_16gpu_gb200_bf16_dev_config() -> ConfigContainer:
    """30B on 16 GPUs in BF16: no graphs."""
    return _30b_dev("bf16")


@recipe
def qwen3_30b_a3b_pretrain_16gpu_gb200_fp8mx_paged_stash_dev_config() -> ConfigContainer:
    """30B on 16 GPUs in MXFP8: the whole step in one graph."""
    cfg = _30b_dev("fp8mx")
    tuning.full_iteration_graph(cfg)
    tuning.fused_experts(cfg, capacity=1.5)
    tuning.cluster_margin(cfg)
    cfg.model.moe_paged_stash = True
    return cfg


@recipe
def qwen3_30b_a3b_pretrain_16gpu_gb200_fp8mx_partial_cg_dev_config() -> ConfigContainer:
    """30B on 16 GPUs in MXFP8: dropless experts, with graphs around them."""
    cfg = _30b_dev("fp8mx")
    tuning.layer_graphs(cfg, "attn", "moe_router", "moe_preprocess")
    return cfg


@recipe
def qwen3_235b_a22b_pretrain_64gpu_gb200_bf16_config() -> ConfigContainer:
    """235B on 64 GPUs in BF16."""
    return common.qwen3_235b_tuned("bf16", pp=8, ep=8)


@recipe
def qwen3_235b_a22b_pretrain_64gpu_gb200_fp8cs_config() -> ConfigContainer:
    """235B on 64 GPUs in FP8 with current scaling."""
    return common.qwen3_235b_tuned("fp8cs", pp=8, ep=8)


@recipe
def qwen3_235b_a22b_pretrain_64gpu_gb200_nvfp4_config() -> ConfigContainer:
    """235B on 64 GPUs in NVFP4."""
    return common.qwen3_235b_tuned("nvfp4", pp=8, ep=8)


@recipe
def qwen3_235b_a22b_pretrain_64gpu_gb200_fp8mx_config() -> ConfigContainer:
    """235B on 64 GPUs in MXFP8: the whole step in one graph."""
    return common.in_one_graph(common.qwen3_235b_tuned("fp8mx", pp=8, vp=3, ep=8))


@recipe
def qwen3_235b_a22b_pretrain_64gpu_gb200_nvfp4_full_iteration_config() -> ConfigContainer:
    """235B on 64 GPUs in NVFP4: the whole step in one graph."""
    return common.in_one_graph(common.qwen3_235b_tuned("nvfp4", pp=8, vp=3, ep=8))


@recipe
def qwen3_235b_a22b_pretrain_256gpu_gb200_bf16_config() -> ConfigContainer:
    """235B on 256 GPUs in BF16."""
    cfg = vary(qwen3_235b_a22b_pretrain_64gpu_gb200_bf16_config(), batch=8192)
    cfg.env_vars["TORCH_CPP_LOG_LEVEL"] = "ERROR"
    return cfg


def _on_256(cfg: ConfigContainer) -> ConfigContainer:
    """The extra GPUs widen the expert groups, which still fit a rack."""
    cfg.model.expert_model_parallel_size = 32
    return vary(cfg, batch=8192)


@recipe
def qwen3_235b_a22b_pretrain_256gpu_gb200_fp8cs_config() -> ConfigContainer:
    """235B on 256 GPUs in FP8 with current scaling."""
    return _on_256(qwen3_235b_a22b_pretrain_64gpu_gb200_fp8cs_config())


@recipe
def qwen3_235b_a22b_pretrain_256gpu_gb200_fp8mx_config() -> ConfigContainer:
    """235B on 256 GPUs in MXFP8: the whole step in one graph."""
    return _on_256(qwen3_235b_a22b_pretrain_64gpu_gb200_fp8mx_config())


@recipe
def qwen3_235b_a22b_pretrain_256gpu_gb200_nvfp4_config() -> ConfigContainer:
    """235B on 256 GPUs in NVFP4: the whole step in one graph."""
    return _on_256(qwen3_235b_a22b_pretrain_64gpu_gb200_nvfp4_full_iteration_config())


@recipe
def qwen3_235b_a22b_pretrain_256gpu_gb200_fp8mx_large_scale_config() -> ConfigContainer:
    """235B on 256 GPUs in MXFP8: the few microbatches that each rank gets in a job of thousands of GPUs."""
    return vary(qwen3_235b_a22b_pretrain_256gpu_gb200_fp8mx_config(), batch=512)


@recipe
def qwen3_235b_a22b_pretrain_128gpu_gb200_fp8mx_paged_stash_dev_config() -> ConfigContainer:
    """235B on 128 GPUs in MXFP8: GB300's, with a stash that can spill to the host."""
    cfg = gb300.qwen3_235b_a22b_pretrain_128gpu_gb300_fp8mx_paged_stash_dev_config()
    cfg.model.moe_paged_stash_buffer_size_factor_cpu = 0.8
    return cfg


@recipe
def qwen3_235b_a22b_pretrain_128gpu_gb200_fp8mx_partial_cg_dev_config() -> ConfigContainer:
    """235B on 128 GPUs in MXFP8: dropless experts, with graphs around them."""
    cfg = vary(common.qwen3_235b_dev(ep=64), batch=8192)
    tuning.layer_graphs(cfg, "attn", "moe_router", "moe_preprocess")
    cfg.model.cuda_graph_warmup_steps = 2
    cfg.dist.distributed_timeout_minutes = 220
    return cfg


@recipe
def qwen3_next_80b_a3b_pretrain_64gpu_gb200_bf16_config() -> ConfigContainer:
    """Qwen3-Next on 64 GPUs in BF16."""
    return common.qwen3_next_on_racks("bf16", micro=2)


@recipe
def qwen3_next_80b_a3b_pretrain_64gpu_gb200_fp8mx_config() -> ConfigContainer:
    """Qwen3-Next on 64 GPUs in MXFP8."""
    return common.qwen3_next_on_racks("fp8mx", micro=2)
