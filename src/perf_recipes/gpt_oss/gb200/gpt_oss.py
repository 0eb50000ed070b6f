"""GPT-OSS on GB200."""

from perf_recipes import tuning
from perf_recipes.gpt_oss import common
from perf_recipes.gpt_oss.common import ConfigContainer
from perf_recipes.gpt_oss.gb300 import gpt_oss as gb300
from perf_recipes.tuning import recipe, vary


@recipe
def gpt_oss_120b_pretrain_64gpu_gb200_bf16_config() -> ConfigContainer:
    """120B on 64 GPUs in BF16: one expert group under combined 1F1B, recomputing what is cheap."""
    cfg = common.gpt_oss_120b_tuned("bf16", ep=64)
    tuning.recompute(cfg, "layernorm", "moe_act")
    tuning.combined_1f1b(cfg)
    cfg.ddp.bucket_size = 128 * 1024 * 1024
    return cfg


@recipe
def gpt_oss_120b_pretrain_64gpu_gb200_fp8mx_config() -> ConfigContainer:
    """120B on 64 GPUs in MXFP8: GB300's, with the experts spread over all the GPUs."""
    cfg = gb300.gpt_oss_120b_pretrain_64gpu_gb300_fp8mx_config()
    tuning.parallelize(cfg, ep=64)
    tuning.recompute(cfg)
    return cfg


@recipe
def gpt_oss_20b_pretrain_8gpu_gb200_fp8mx_config() -> ConfigContainer:
    """20B on 8 GPUs in MXFP8: GB300's, fitted to less memory by MXFP8 weights and a smaller token budget."""
    cfg = vary(gb300.gpt_oss_20b_pretrain_8gpu_gb300_fp8mx_config(), "fp8mx", batch=16, micro=2)
    cfg.model.update(cuda_graph_warmup_steps=5, moe_expert_rank_capacity_factor=1.2)
    cfg.ddp.average_in_collective = True
    return common.learning(cfg, lr=4e-4, warmup=128)


@recipe
def gpt_oss_20b_pretrain_8gpu_gb200_nvfp4_config() -> ConfigContainer:
    """20B on 8 GPUs in NVFP4."""
    return common.learning(
        vary(gb300.gpt_oss_20b_pretrain_8gpu_gb300_nvfp4_config(), batch=16, micro=2), lr=6e-4, warmup=128
    )


@recipe
def gpt_oss_20b_pretrain_72gpu_gb200_fp8mx_config() -> ConfigContainer:
    """20B on 72 GPUs in MXFP8."""
    return gb300.gpt_oss_20b_pretrain_72gpu_gb300_fp8mx_config()


@recipe
def gpt_oss_20b_pretrain_72gpu_gb200_nvfp4_config() -> ConfigContainer:
    """20B on 72 GPUs in NVFP4."""
    return common.learning(gb300.gpt_oss_20b_pretrain_72gpu_gb300_nvfp4_config(), lr=6e-4, min_lr=4e-5, warmup=64)


@recipe
def gpt_oss_20b_pretrain_512gpu_gb200_fp8mx_config() -> ConfigContainer:
    """20B on 512 GPUs in MXFP8."""
    return gb300.gpt_oss_20b_pretrain_512gpu_gb300_fp8mx_config()
