"""Qwen3 on H100."""

from perf_recipes import tuning
from perf_recipes.qwen import common
from perf_recipes.qwen.common import ConfigContainer
from perf_recipes.tuning import recipe, vary


def _30b(precision: tuning.Precision) -> ConfigContainer:
    """To fit 80 GB, an expert group spans two nodes."""
    cfg = vary(common.qwen3_30b_tuned(precision, micro=1), batch=4096)
    tuning.parallelize(cfg, ep=16)
    return cfg


@recipe
def qwen3_30b_a3b_pretrain_64gpu_h100_bf16_config() -> ConfigContainer:
    """30B on 64 GPUs in BF16: combined 1F1B hides the traffic between nodes."""
    cfg = _30b("bf16")
    tuning.layer_graphs(cfg, "moe_router", "moe_preprocess")
    cfg.comm_overlap.overlap_moe_expert_parallel_comm = True
    cfg.model.update(moe_permute_fusion_into_hybridep=True)
    cfg.optimizer.use_precision_aware_optimizer = True
    return cfg


@recipe
def qwen3_30b_a3b_pretrain_64gpu_h100_fp8cs_config() -> ConfigContainer:
    """30B on 64 GPUs in FP8 with current scaling."""
    return _30b("fp8cs")


@recipe
def qwen3_30b_a3b_pretrain_16gpu_h100_bf16_config() -> ConfigContainer:
    """30B on 16 GPUs in BF16."""
    cfg = vary(qwen3_30b_a3b_pretrain_64gpu_h100_bf16_config(), batch=1024)
    tuning.norm_margin(cfg, 10)
    cfg.env_vars["NUM_OF_TOKENS_PER_CHUNK_COMBINE_API"] = 64
    return cfg


@recipe
def qwen3_30b_a3b_pretrain_16gpu_h100_fp8cs_config() -> ConfigContainer:
    """30B on 16 GPUs in FP8 with current scaling."""
    cfg = vary(qwen3_30b_a3b_pretrain_64gpu_h100_fp8cs_config(), batch=1024)
    tuning.cudnn_norms(cfg)
    return cfg


@recipe
def qwen3_30b_a3b_pretrain_16gpu_h100_fp8ds_config() -> ConfigContainer:
    """30B on 16 GPUs in FP8 with delayed scaling: each scale comes from the largest value of the last 1,024 steps."""
    cfg = vary(qwen3_30b_a3b_pretrain_16gpu_h100_fp8cs_config(), "fp8ds")
    cfg.model.update(fp8_amax_compute_algo="max", fp8_amax_history_len=1024)
    return cfg


@recipe
def qwen3_30b_a3b_pretrain_32gpu_h100_bf16_dev_config() -> ConfigContainer:
    """30B on 32 GPUs in BF16: an expert group in each node, and no graphs."""
    return vary(common.qwen3_30b_dev("bf16", micro=1), batch=256)


@recipe
def qwen3_30b_a3b_pretrain_32gpu_h100_fp8sc_dev_config() -> ConfigContainer:
    """30B on 32 GPUs in FP8 with block scaling: an expert group in each node."""
    cfg = vary(qwen3_30b_a3b_pretrain_32gpu_h100_bf16_dev_config(), "fp8sc")
    tuning.layer_graphs(cfg, "attn", "moe_router", "moe_preprocess")
    tuning.bf16_moments(cfg)
    cfg.mixed_precision.update(num_layers_at_start_in_bf16=1, num_layers_at_end_in_bf16=1)
    return cfg


@recipe
def qwen3_235b_a22b_pretrain_256gpu_h100_bf16_config() -> ConfigContainer:
    """235B on 256 GPUs in BF16: all-to-all over four nodes, hidden by combined 1F1B."""
    cfg = vary(common.qwen3_235b_tuned("bf16", tp=2, pp=8, vp=4, ep=32), batch=8192)
    tuning.all_to_all(cfg)
    tuning.combined_1f1b(cfg)
    tuning.no_graphs(cfg)
    tuning.norm_margin(cfg, 16)
    cfg.comm_overlap.tp_comm_overlap = False
    cfg.env_vars["CUDA_DEVICE_MAX_CONNECTIONS"] = 8
    return cfg


@recipe
def qwen3_235b_a22b_pretrain_256gpu_h100_fp8cs_config() -> ConfigContainer:
    """235B on 256 GPUs in FP8 with current scaling."""
    return vary(qwen3_235b_a22b_pretrain_256gpu_h100_bf16_config(), "fp8cs")


@recipe
def qwen3_235b_a22b_pretrain_256gpu_h100_fp8cs_large_scale_config() -> ConfigContainer:
    """235B on 256 GPUs in FP8 with current scaling: the few microbatches that each rank gets in a larger job."""
    return vary(qwen3_235b_a22b_pretrain_256gpu_h100_fp8cs_config(), batch=512)


@recipe
def qwen3_235b_a22b_pretrain_256gpu_h100_bf16_hybridep_dev_config() -> ConfigContainer:
    """235B on 256 GPUs in BF16: HybridEP over four nodes, hidden by combined 1F1B."""
    cfg = common.for_development(common.qwen3_235b_tuned("bf16", tp=2, pp=8, vp=3, ep=32))
    tuning.dispatch(cfg, "hybridep", sms=16)
    tuning.combined_1f1b(cfg)
    tuning.layer_graphs(cfg, "moe_router", "moe_preprocess")
    tuning.recompute(cfg, "moe_act", "layernorm")
    return cfg


@recipe
def qwen3_next_80b_a3b_pretrain_128gpu_h100_bf16_config() -> ConfigContainer:
    """Qwen3-Next on 128 GPUs in BF16: four experts on each, reached by NCCL's all-to-all."""
    cfg = common.qwen3_next_tuned("bf16", ep=128)
    tuning.all_to_all(cfg)
    cfg.env_vars["CUDA_DEVICE_MAX_CONNECTIONS"] = 32
    return cfg


@recipe
def qwen3_next_80b_a3b_pretrain_128gpu_h100_fp8cs_config() -> ConfigContainer:
    """Qwen3-Next on 128 GPUs in FP8 with current scaling."""
    return vary(qwen3_next_80b_a3b_pretrain_128gpu_h100_bf16_config(), "fp8cs")
