"""DeepSeek-V3 on B200."""

from perf_recipes import tuning
from perf_recipes.deepseek.b300 import deepseek_v3 as b300
from perf_recipes.deepseek.common import ConfigContainer, allow_nondeterminism, deepseek_v3_tuned
from perf_recipes.tuning import recipe, vary


@recipe
def deepseek_v3_pretrain_256gpu_b200_bf16_config() -> ConfigContainer:
    """256 GPUs in BF16: an expert group is one node's NVLink domain, so the pipeline is eight ranks deep."""
    cfg = deepseek_v3_tuned()
    tuning.parallelize(cfg, pp=8, ep=8)
    tuning.recompute(cfg, "mla_up_proj")
    allow_nondeterminism(cfg, False)
    cfg.model.pipeline_model_parallel_layout = "Et*8|(t*8|)*6t*5mL"
    return cfg


@recipe
def deepseek_v3_pretrain_256gpu_b200_fp8cs_config() -> ConfigContainer:
    """256 GPUs in FP8 with current scaling."""
    return vary(deepseek_v3_pretrain_256gpu_b200_bf16_config(), "fp8cs")


@recipe
def deepseek_v3_pretrain_256gpu_b200_fp8mx_config() -> ConfigContainer:
    """256 GPUs in MXFP8: B300's interleaved pipeline and per-layer graphs."""
    return vary(b300.deepseek_v3_pretrain_256gpu_b300_fp8cs_config(), "fp8mx")


@recipe
def deepseek_v3_pretrain_256gpu_b200_nvfp4_config() -> ConfigContainer:
    """256 GPUs in NVFP4: more recompute, and no graphs."""
    cfg = vary(deepseek_v3_pretrain_256gpu_b200_fp8mx_config(), "nvfp4")
    tuning.no_graphs(cfg)
    tuning.recompute(cfg, "mla_up_proj", "layernorm", "moe_act")
    tuning.gather_in_bf16(cfg)
    return cfg


def _nccl_ep(cfg: ConfigContainer) -> ConfigContainer:
    tuning.dispatch(cfg, "ncclep")
    tuning.recompute(cfg, "mla_up_proj", "mlp", "core_attn")
    cfg.model.moe_use_grouped_tensor = False
    cfg.dist.distributed_timeout_minutes = 30
    return cfg


@recipe
def deepseek_v3_pretrain_256gpu_b200_fp8mx_ep8_ncclep_config() -> ConfigContainer:
    """256 GPUs in MXFP8: NCCL EP inside each node."""
    cfg = _nccl_ep(deepseek_v3_pretrain_256gpu_b200_fp8mx_config())
    cfg.env_vars["NVTE_CUTEDSL_FUSED_GROUPED_MLP"] = 1
    return cfg


@recipe
def deepseek_v3_pretrain_256gpu_b200_fp8mx_ep16_ncclep_fullcg_config() -> ConfigContainer:
    """256 GPUs in MXFP8: NCCL EP across pairs of nodes, with the whole step in one graph."""
    cfg = _nccl_ep(deepseek_v3_pretrain_256gpu_b200_fp8mx_config())
    tuning.parallelize(cfg, pp=8, vp=2, ep=16)
    tuning.overlap_experts_in_one_graph(cfg, capacity=1.2)
    allow_nondeterminism(cfg, True)
    tuning.cluster_margin(cfg, 0)
    cfg.env_vars.update(NCCL_EP_HT_EM_PULL_PUSH=0, TORCH_NCCL_AVOID_RECORD_STREAMS=1)
    return cfg


@recipe
def deepseek_v3_pretrain_256gpu_b200_fp8mx_large_scale_config() -> ConfigContainer:
    """256 GPUs in MXFP8: few microbatches, through a plain pipeline of 16 ranks."""
    cfg = vary(deepseek_v3_pretrain_256gpu_b200_fp8mx_config(), batch=256)
    tuning.parallelize(cfg, pp=16, ep=8)
    tuning.no_graphs(cfg)
    return cfg
