"""DeepSeek-V4 on VRNVL72."""

from perf_recipes import tuning
from perf_recipes.config import ConfigContainer
from perf_recipes.deepseek import v4
from perf_recipes.deepseek.common import allow_nondeterminism
from perf_recipes.deepseek.gb300 import deepseek_v4 as gb300
from perf_recipes.tuning import recipe


@recipe
def deepseek_v4_flash_pretrain_128gpu_vrnvl72_fp8mx_config() -> ConfigContainer:
    """GB300's recipe, without the clamp on the experts' activations."""
    cfg = gb300.deepseek_v4_flash_pretrain_128gpu_gb300_fp8mx_config()
    cfg.model.activation_func_clamp_value = None
    allow_nondeterminism(cfg, True)
    return cfg


@recipe
def deepseek_v4_pro_pretrain_256gpu_vrnvl72_bf16_config() -> ConfigContainer:
    """GB300's recipe."""
    return gb300.deepseek_v4_pro_pretrain_256gpu_gb300_bf16_config()


@recipe
def deepseek_v4_pro_pretrain_256gpu_vrnvl72_fp8mx_config() -> ConfigContainer:
    """GB300's recipe, with more streaming multiprocessors for the megakernel's traffic."""
    cfg = gb300.deepseek_v4_pro_pretrain_256gpu_gb300_fp8mx_config()
    tuning.megakernel(cfg, sms=40, rows=32768)
    return cfg


@recipe
def deepseek_v4_pro_pretrain_64gpu_vrnvl72_fp8mx_proxy_config() -> ConfigContainer:
    """One pipeline rank's share of the 256-GPU recipe, on one rack."""
    return v4.sixteen_pairs(deepseek_v4_pro_pretrain_256gpu_vrnvl72_fp8mx_config())
