"""Llama 3.1 on H100."""

from perf_recipes import tuning
from perf_recipes.llama import common
from perf_recipes.llama.common import ConfigContainer
from perf_recipes.tuning import recipe, vary


def _405b(precision: tuning.Precision) -> ConfigContainer:
    """A node is one tensor-parallel group, and one copy of the model takes 16 nodes."""
    cfg = common.llama31_405b_tuned(precision, tp=8, pp=8, vp=8, cp=2)
    common.userbuffer_sms(cfg, qkv=(2, 24), fc1=(2, 2), pipelined=(24, 8) if precision == "bf16" else None)
    return cfg


@recipe
def llama31_405b_pretrain_512gpu_h100_bf16_config() -> ConfigContainer:
    """405B on 512 GPUs in BF16."""
    return _405b("bf16")


@recipe
def llama31_405b_pretrain_512gpu_h100_fp8cs_config() -> ConfigContainer:
    """405B on 512 GPUs in FP8 with current scaling."""
    return _405b("fp8cs")


@recipe
def llama31_405b_pretrain_1024gpu_h100_bf16_config() -> ConfigContainer:
    """405B on 1,024 GPUs in BF16."""
    return vary(llama31_405b_pretrain_512gpu_h100_bf16_config(), batch=1536)


@recipe
def llama31_405b_pretrain_1024gpu_h100_fp8cs_config() -> ConfigContainer:
    """405B on 1,024 GPUs in FP8 with current scaling."""
    return vary(llama31_405b_pretrain_512gpu_h100_fp8cs_config(), batch=1536)
