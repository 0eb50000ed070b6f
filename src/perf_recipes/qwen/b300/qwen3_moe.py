"""Qwen3 on B300."""

from perf_recipes import tuning
from perf_recipes.qwen import common
from perf_recipes.qwen.common import ConfigContainer
from perf_recipes.qwen.gb200 import qwen3_moe as gb200
from perf_recipes.qwen.gb300 import qwen3_moe as gb300
from perf_recipes.tuning import recipe, vary


@recipe
def qwen3_30b_a3b_pretrain_8gpu_b300_bf16_config() -> ConfigContainer:
    """30B on 8 GPUs in BF16."""
    return gb300.qwen3_30b_a3b_pretrain_8gpu_gb300_bf16_config()


@recipe
def qwen3_30b_a3b_pretrain_8gpu_b300_fp8cs_config() -> ConfigContainer:
    """30B on 8 GPUs in FP8 with current scaling."""
    return gb300.qwen3_30b_a3b_pretrain_8gpu_gb300_fp8cs_config()


@recipe
def qwen3_30b_a3b_pretrain_8gpu_b300_fp8mx_config() -> ConfigContainer:
    """30B on 8 GPUs in MXFP8."""
    return gb300.qwen3_30b_a3b_pretrain_8gpu_gb300_fp8mx_config()


@recipe
def qwen3_30b_a3b_pretrain_8gpu_b300_nvfp4_config() -> ConfigContainer:
    """30B on 8 GPUs in NVFP4."""
    return gb300.qwen3_30b_a3b_pretrain_8gpu_gb300_nvfp4_config()


def _235b(precision: tuning.Precision) -> ConfigContainer:
    """An expert group is one node's NVLink domain, so the pipeline is eight ranks deep."""
    cfg = common.qwen3_235b_tuned(precision, pp=8, ep=8, micro=2)
    tuning.dispatch(cfg, "hybridep" if precision == "fp8cs" else "ncclep")
    tuning.no_graphs(cfg)
    return cfg


@recipe
def qwen3_235b_a22b_pretrain_64gpu_b300_bf16_config() -> ConfigContainer:
    """235B on 64 GPUs in BF16."""
    return _235b("bf16")


@recipe
def qwen3_235b_a22b_pretrain_64gpu_b300_fp8cs_config() -> ConfigContainer:
    """235B on 64 GPUs in FP8 with current scaling."""
    return _235b("fp8cs")


@recipe
def qwen3_235b_a22b_pretrain_64gpu_b300_fp8mx_config() -> ConfigContainer:
    """235B on 64 GPUs in MXFP8."""
    return _235b("fp8mx")


@recipe
def qwen3_235b_a22b_pretrain_64gpu_b300_nvfp4_config() -> ConfigContainer:
    """235B on 64 GPUs in NVFP4."""
    return _235b("nvfp4")


@recipe
def qwen3_235b_a22b_pretrain_256gpu_b300_bf16_config() -> ConfigContainer:
    """235B on 256 GPUs in BF16."""
    return vary(qwen3_235b_a22b_pretrain_64gpu_b300_bf16_config(), batch=8192)


@recipe
def qwen3_235b_a22b_pretrain_256gpu_b300_fp8cs_config() -> ConfigContainer:
    """235B on 256 GPUs in FP8 with current scaling."""
    return vary(qwen3_235b_a22b_pretrain_64gpu_b300_fp8cs_config(), batch=8192)


@recipe
def qwen3_235b_a22b_pretrain_256gpu_b300_fp8mx_config() -> ConfigContainer:
    """235B on 256 GPUs in MXFP8: the whole step in one graph."""
    return vary(common.on_nccl_ep(gb200.qwen3_235b_a22b_pretrain_64gpu_gb200_fp8mx_config()), batch=8192, micro=2)


@recipe
def qwen3_235b_a22b_pretrain_256gpu_b300_nvfp4_config() -> ConfigContainer:
    """235B on 256 GPUs in NVFP4: the whole step in one graph."""
    cfg = vary(
        common.on_nccl_ep(gb200.qwen3_235b_a22b_pretrain_64gpu_gb200_nvfp4_full_iteration_config()), batch=8192, micro=2
    )
    cfg.env_vars["TORCH_NCCL_AVOID_RECORD_STREAMS"] = 1
    return cfg


@recipe
def qwen3_235b_a22b_pretrain_256gpu_b300_fp8mx_large_scale_config() -> ConfigContainer:
    """235B on 256 GPUs in MXFP8: the few microbatches that each rank gets in a job of thousands of GPUs."""
    return vary(qwen3_235b_a22b_pretrain_256gpu_b300_fp8mx_config(), batch=512)


@recipe
def qwen3_235b_a22b_pretrain_128gpu_b300_fp8mx_hybridep_dev_config() -> ConfigContainer:
    """235B on 128 GPUs in MXFP8: no pipeline, and HybridEP across pairs of nodes."""
    cfg = vary(common.qwen3_235b_dev(tp=2, ep=16), batch=9216, micro=3)
    tuning.layer_graphs(cfg, "attn", "moe_router")
    cfg.model.cuda_graph_warmup_steps = 2
    return cfg


@recipe
def qwen3_next_80b_a3b_pretrain_64gpu_b300_bf16_config() -> ConfigContainer:
    """Qwen3-Next on 64 GPUs in BF16."""
    return common.qwen3_next_tuned("bf16", ep=64)


@recipe
def qwen3_next_80b_a3b_pretrain_64gpu_b300_fp8mx_config() -> ConfigContainer:
    """Qwen3-Next on 64 GPUs in MXFP8."""
    return common.qwen3_next_tuned("fp8mx", ep=64, micro=2)
