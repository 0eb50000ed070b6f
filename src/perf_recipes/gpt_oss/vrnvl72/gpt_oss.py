"""GPT-OSS on Vera Rubin NVL72."""

from perf_recipes import tuning
from perf_recipes.gpt_oss import common
from perf_recipes.gpt_oss.b300 import gpt_oss as b300
from perf_recipes.gpt_oss.common import ConfigContainer
from perf_recipes.gpt_oss.gb300 import gpt_oss as gb300
from perf_recipes.tuning import recipe, vary


@recipe
def gpt_oss_120b_pretrain_64gpu_vrnvl72_bf16_config() -> ConfigContainer:
    """120B on 64 GPUs in BF16."""
    return gb300.gpt_oss_120b_pretrain_64gpu_gb300_bf16_config()


@recipe
def gpt_oss_120b_pretrain_64gpu_vrnvl72_fp8mx_config() -> ConfigContainer:
    """120B on 64 GPUs in MXFP8."""
    return gb300.gpt_oss_120b_pretrain_64gpu_gb300_fp8mx_config()


@recipe
def gpt_oss_20b_pretrain_8gpu_vrnvl72_fp8mx_config() -> ConfigContainer:
    """20B on 8 GPUs in MXFP8: every GPU has every expert, with graphs around them."""
    cfg = vary(common.gpt_oss_20b_tuned("fp8mx"), batch=24, micro=3)
    cfg.model.cuda_graph_warmup_steps = 1
    return cfg


@recipe
def gpt_oss_20b_pretrain_8gpu_vrnvl72_nvfp4_config() -> ConfigContainer:
    """20B on 8 GPUs in NVFP4."""
    return gb300.gpt_oss_20b_pretrain_8gpu_gb300_nvfp4_config()


@recipe
def gpt_oss_20b_pretrain_64gpu_vrnvl72_nvfp4_config() -> ConfigContainer:
    """20B on 64 GPUs in NVFP4: B300's, with cuDNN's norms."""
    cfg = b300.gpt_oss_20b_pretrain_64gpu_b300_nvfp4_config()
    tuning.cudnn_norms(cfg)
    cfg.model.cuda_graph_warmup_steps = 1
    return cfg
