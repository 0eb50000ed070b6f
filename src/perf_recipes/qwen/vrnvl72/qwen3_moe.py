"""Qwen3 on Vera Rubin NVL72."""

from perf_recipes import tuning
from perf_recipes.qwen import common
from perf_recipes.qwen.common import ConfigContainer
from perf_recipes.qwen.gb300 import qwen3_moe as gb300
from perf_recipes.tuning import recipe


@recipe
def qwen3_30b_a3b_pretrain_8gpu_vrnvl72_bf16_config() -> ConfigContainer:
    """30B on 8 GPUs in BF16: GB300's, with rotary embeddings applied to the unsplit QKV."""
    cfg = gb300.qwen3_30b_a3b_pretrain_8gpu_gb300_bf16_config()
    cfg.model.update(fused_single_qkv_rope=True)
    return cfg


@recipe
def qwen3_30b_a3b_pretrain_8gpu_vrnvl72_fp8mx_config() -> ConfigContainer:
    """30B on 8 GPUs in MXFP8: GB300's, on a token budget tight enough to need no stash."""
    cfg = gb300.qwen3_30b_a3b_pretrain_8gpu_gb300_fp8mx_config()
    cfg.model.update(fused_single_qkv_rope=True, moe_expert_rank_capacity_factor=1.25, moe_paged_stash=False)
    return cfg


@recipe
def qwen3_30b_a3b_pretrain_8gpu_vrnvl72_nvfp4_config() -> ConfigContainer:
    """30B on 8 GPUs in NVFP4."""
    return common.on_nccl_ep(gb300.qwen3_30b_a3b_pretrain_8gpu_gb300_nvfp4_config())


@recipe
def qwen3_235b_a22b_pretrain_256gpu_vrnvl72_bf16_config() -> ConfigContainer:
    """235B on 256 GPUs in BF16: GB300's, but for the environment."""
    cfg = gb300.qwen3_235b_a22b_pretrain_256gpu_gb300_bf16_config()
    cfg.env_vars = {"PYTORCH_CUDA_ALLOC_CONF": tuning.REUSING_ALLOCATOR}
    return cfg


@recipe
def qwen3_235b_a22b_pretrain_256gpu_vrnvl72_fp8mx_config() -> ConfigContainer:
    """235B on 256 GPUs in MXFP8."""
    return gb300.qwen3_235b_a22b_pretrain_256gpu_gb300_fp8mx_config()


@recipe
def qwen3_235b_a22b_pretrain_256gpu_vrnvl72_nvfp4_config() -> ConfigContainer:
    """235B on 256 GPUs in NVFP4."""
    return gb300.qwen3_235b_a22b_pretrain_256gpu_gb300_nvfp4_config()
