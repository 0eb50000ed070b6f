"""Llama 3 on H100."""

from perf_recipes import tuning
from perf_recipes.llama import common
from perf_recipes.llama.common import ConfigContainer
from perf_recipes.tuning import recipe, vary


@recipe
def llama3_8b_pretrain_8gpu_h100_bf16_config() -> ConfigContainer:
    """8B on 8 GPUs in BF16: each sequence is split over two GPUs, to fit 80 GB."""
    cfg = vary(common.llama_tuned(common.llama3_8b()), batch=128)
    tuning.parallelize(cfg, cp=2)
    return cfg


@recipe
def llama3_8b_pretrain_8gpu_h100_fp8cs_config() -> ConfigContainer:
    """8B on 8 GPUs in FP8 with current scaling: recomputing five layers is enough to fit 80 GB."""
    cfg = vary(common.llama_tuned(common.llama3_8b()), "fp8cs", batch=128)
    tuning.cudnn_norms(cfg)
    cfg.model.update(recompute_granularity="full", recompute_method="block", recompute_num_layers=5)
    cfg.env_vars.update(CUDA_DEVICE_MAX_CONNECTIONS=32, NCCL_CTA_POLICY=1)
    return cfg


@recipe
def llama3_8b_pretrain_64gpu_h100_bf16_config() -> ConfigContainer:
    """8B on 64 GPUs in BF16."""
    return vary(llama3_8b_pretrain_8gpu_h100_bf16_config(), batch=1024)


@recipe
def llama3_8b_pretrain_64gpu_h100_fp8cs_config() -> ConfigContainer:
    """8B on 64 GPUs in FP8 with current scaling."""
    return vary(llama3_8b_pretrain_8gpu_h100_fp8cs_config(), batch=1024)


@recipe
def llama3_70b_pretrain_64gpu_h100_bf16_config() -> ConfigContainer:
    """70B on 64 GPUs in BF16: tensor, pipeline and context parallelism."""
    cfg = common.llama3_70b_tuned("bf16", tp=4, pp=4, cp=2)
    common.userbuffer_sms(cfg, qkv=(4, 24), fc1=(2, 4), pipelined=(24, 16))
    return cfg


@recipe
def llama3_70b_pretrain_64gpu_h100_fp8cs_config() -> ConfigContainer:
    """70B on 64 GPUs in FP8 with current scaling: 40 stages, of which the last gives up a layer to the loss."""
    cfg = common.llama3_70b_tuned("fp8cs", tp=4, pp=8)
    cfg.model.pipeline_model_parallel_layout = "Et*2|(t*2|)*34,t*3|(t*2|)*3,tL"
    return cfg
