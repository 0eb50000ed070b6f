"""Qwen3 on B200."""

from perf_recipes import tuning
from perf_recipes.qwen import common
from perf_recipes.qwen.b300 import qwen3_moe as b300
from perf_recipes.qwen.common import ConfigContainer
from perf_recipes.qwen.gb200 import qwen3_moe as gb200
from perf_recipes.tuning import recipe, vary


@recipe
def qwen3_30b_a3b_pretrain_8gpu_b200_bf16_config() -> ConfigContainer:
    """30B on 8 GPUs in BF16."""
    return common.on_nccl_ep(common.qwen3_30b_tuned("bf16", micro=4))


@recipe
def qwen3_30b_a3b_pretrain_8gpu_b200_fp8cs_config() -> ConfigContainer:
    """30B on 8 GPUs in FP8 with current scaling."""
    return gb200.qwen3_30b_a3b_pretrain_8gpu_gb200_fp8cs_config()


@recipe
def qwen3_30b_a3b_pretrain_8gpu_b200_fp8mx_config() -> ConfigContainer:
    """30B on 8 GPUs in MXFP8: dropless experts under combined 1F1B."""
    cfg = vary(qwen3_30b_a3b_pretrain_8gpu_b200_bf16_config(), "fp8mx")
    tuning.combined_1f1b(cfg)
    tuning.cudnn_norms(cfg)
    return cfg


@recipe
def qwen3_30b_a3b_pretrain_8gpu_b200_nvfp4_config() -> ConfigContainer:
    """30B on 8 GPUs in NVFP4."""
    return common.qwen3_30b_tuned("nvfp4", micro=4)


@recipe
def qwen3_30b_a3b_pretrain_64gpu_b200_bf16_config() -> ConfigContainer:
    """30B on 64 GPUs in BF16."""
    return vary(qwen3_30b_a3b_pretrain_8gpu_b200_bf16_config(), batch=4096)


@recipe
def qwen3_30b_a3b_pretrain_64gpu_b200_fp8cs_config() -> ConfigContainer:
    """30B on 64 GPUs in FP8 with current scaling."""
    return vary(qwen3_30b_a3b_pretrain_8gpu_b200_fp8cs_config(), batch=4096)


def _235b(precision: tuning.Precision, vp: int | None = None) -> ConfigContainer:
    """An expert group is one node's NVLink domain, so the pipeline is eight ranks deep."""
    cfg = common.qwen3_235b_tuned(precision, pp=8, vp=vp, ep=8)
    tuning.dispatch(cfg, "ncclep", sms=16)
    tuning.norm_margin(cfg, 16)
    tuning.no_graphs(cfg)
    return cfg


@recipe
def qwen3_235b_a22b_pretrain_64gpu_b200_bf16_config() -> ConfigContainer:
    """235B on 64 GPUs in BF16."""
    return _235b("bf16", vp=4)


@recipe
def qwen3_235b_a22b_pretrain_64gpu_b200_fp8cs_config() -> ConfigContainer:
    """235B on 64 GPUs in FP8 with current scaling."""
    cfg = _235b("fp8cs")
    tuning.all_to_all(cfg)
    return cfg


@recipe
def qwen3_235b_a22b_pretrain_64gpu_b200_fp8mx_config() -> ConfigContainer:
    """235B on 64 GPUs in MXFP8."""
    return _235b("fp8mx")


@recipe
def qwen3_235b_a22b_pretrain_64gpu_b200_nvfp4_config() -> ConfigContainer:
    """235B on 64 GPUs in NVFP4."""
    return _235b("nvfp4")


@recipe
def qwen3_235b_a22b_pretrain_256gpu_b200_bf16_config() -> ConfigContainer:
    """235B on 256 GPUs in BF16: weights are gathered before the step, not during it."""
    cfg = vary(qwen3_235b_a22b_pretrain_64gpu_b200_bf16_config(), batch=8192)
    cfg.comm_overlap.overlap_param_gather = False
    return cfg


@recipe
def qwen3_235b_a22b_pretrain_256gpu_b200_fp8cs_config() -> ConfigContainer:
    """235B on 256 GPUs in FP8 with current scaling."""
    return vary(qwen3_235b_a22b_pretrain_64gpu_b200_fp8cs_config(), batch=8192)


@recipe
def qwen3_235b_a22b_pretrain_256gpu_b200_fp8mx_config() -> ConfigContainer:
    """235B on 256 GPUs in MXFP8: B300's, with half the microbatch."""
    return vary(b300.qwen3_235b_a22b_pretrain_256gpu_b300_fp8mx_config(), micro=1)


@recipe
def qwen3_235b_a22b_pretrain_256gpu_b200_nvfp4_config() -> ConfigContainer:
    """235B on 256 GPUs in NVFP4: B300's, with half the microbatch and fewer stages."""
    cfg = vary(b300.qwen3_235b_a22b_pretrain_256gpu_b300_nvfp4_config(), micro=1)
    tuning.parallelize(cfg, pp=8, vp=2, ep=8)
    tuning.norm_margin(cfg, 16)
    return cfg


@recipe
def qwen3_235b_a22b_pretrain_256gpu_b200_fp8mx_large_scale_config() -> ConfigContainer:
    """235B on 256 GPUs in MXFP8: the few microbatches that each rank gets in a job of thousands of GPUs."""
    return vary(qwen3_235b_a22b_pretrain_256gpu_b200_fp8mx_config(), batch=512)


@recipe
def qwen3_235b_a22b_pretrain_128gpu_b200_fp8mx_deepep_dev_config() -> ConfigContainer:
    """235B on 128 GPUs in MXFP8: DeepEP across pairs of nodes."""
    cfg = vary(common.qwen3_235b_dev(tp=2, pp=4, vp=2, ep=16), batch=3072, micro=3)
    tuning.dispatch(cfg, "deepep", sms=20)
    return cfg


@recipe
def qwen3_next_80b_a3b_pretrain_64gpu_b200_bf16_config() -> ConfigContainer:
    """Qwen3-Next on 64 GPUs in BF16."""
    return common.qwen3_next_tuned("bf16", ep=64)


@recipe
def qwen3_next_80b_a3b_pretrain_64gpu_b200_fp8mx_config() -> ConfigContainer:
    """Qwen3-Next on 64 GPUs in MXFP8."""
    return common.qwen3_next_tuned("fp8mx", ep=64)
