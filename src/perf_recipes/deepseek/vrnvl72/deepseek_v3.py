"""DeepSeek-V3 on Vera Rubin NVL72."""

from perf_recipes import tuning
from perf_recipes.deepseek.common import (
    ConfigContainer,
    allow_nondeterminism,
    deepseek_v3_tuned,
    thirteen_layers,
)
from perf_recipes.deepseek.gb300 import deepseek_v3 as gb300
from perf_recipes.tuning import recipe


def _on_two_racks(precision: tuning.Precision) -> ConfigContainer:
    """Each of two pipeline ranks is an expert group of 64."""
    cfg = deepseek_v3_tuned()
    tuning.set_precision(cfg, precision)
    tuning.parallelize(cfg, pp=2, vp=8, ep=64)
    tuning.dispatch(cfg, "hybridep" if precision == "fp8cs" else "ncclep")
    tuning.layer_graphs(cfg, "attn", "moe_router", "moe_preprocess")
    allow_nondeterminism(cfg, precision in ("fp8mx", "nvfp4"))
    cfg.train.global_batch_size = 2048
    return cfg


@recipe
def deepseek_v3_pretrain_128gpu_vrnvl72_bf16_config() -> ConfigContainer:
    """128 GPUs in BF16."""
    cfg = _on_two_racks("bf16")
    tuning.recompute(cfg, "mla_up_proj")
    return cfg


@recipe
def deepseek_v3_pretrain_128gpu_vrnvl72_fp8cs_config() -> ConfigContainer:
    """128 GPUs in FP8 with current scaling."""
    cfg = _on_two_racks("fp8cs")
    tuning.recompute(cfg, "mlp")
    return cfg


@recipe
def deepseek_v3_pretrain_128gpu_vrnvl72_fp8mx_config() -> ConfigContainer:
    """128 GPUs in MXFP8, with the whole step in one graph."""
    cfg = _on_two_racks("fp8mx")
    tuning.recompute(cfg, "mla_up_proj")
    tuning.cudnn_norms(cfg)
    tuning.overlap_experts_in_one_graph(cfg)
    return cfg


@recipe
def deepseek_v3_pretrain_128gpu_vrnvl72_nvfp4_config() -> ConfigContainer:
    """128 GPUs in NVFP4."""
    cfg = _on_two_racks("nvfp4")
    tuning.recompute(cfg, "mlp")
    return cfg


def _without_gb300_environment(cfg: ConfigContainer, nondeterministic: bool) -> ConfigContainer:
    """An alias shares GB300's settings, but chooses its own kernels."""
    tuning.cudnn_norms(cfg, False)
    allow_nondeterminism(cfg, nondeterministic)
    cfg.env_vars.pop("TORCH_CPP_LOG_LEVEL", None)
    return cfg


@recipe
def deepseek_v3_pretrain_256gpu_vrnvl72_bf16_config() -> ConfigContainer:
    """256 GPUs in BF16; an alias of GB300."""
    return _without_gb300_environment(gb300.deepseek_v3_pretrain_256gpu_gb300_bf16_config(), nondeterministic=False)


@recipe
def deepseek_v3_pretrain_256gpu_vrnvl72_fp8cs_config() -> ConfigContainer:
    """256 GPUs in FP8 with current scaling; an alias of GB300."""
    return _without_gb300_environment(gb300.deepseek_v3_pretrain_256gpu_gb300_fp8cs_config(), nondeterministic=False)


@recipe
def deepseek_v3_pretrain_256gpu_vrnvl72_fp8mx_config() -> ConfigContainer:
    """256 GPUs in MXFP8; an alias of GB300."""
    return gb300.deepseek_v3_pretrain_256gpu_gb300_fp8mx_config()


@recipe
def deepseek_v3_pretrain_256gpu_vrnvl72_nvfp4_config() -> ConfigContainer:
    """256 GPUs in NVFP4, with the whole step in one graph."""
    return _without_gb300_environment(gb300.deepseek_v3_pretrain_256gpu_gb300_nvfp4_config(), nondeterministic=True)


def _thirteen_layers(cfg: ConfigContainer, ep: int) -> ConfigContainer:
    allow_nondeterminism(cfg, True)
    return thirteen_layers(cfg, ep=ep)


@recipe
def deepseek_v3_pretrain_64gpu_vrnvl72_fp8mx_proxy_config() -> ConfigContainer:
    """An MXFP8 debugging proxy on one rack. It shows nothing of pipeline traffic, convergence or memory at scale."""
    return _thirteen_layers(deepseek_v3_pretrain_256gpu_vrnvl72_fp8mx_config(), ep=32)


@recipe
def deepseek_v3_pretrain_64gpu_vrnvl72_nvfp4_proxy_config() -> ConfigContainer:
    """An NVFP4 debugging proxy on one rack, for experiments with features and kernels, not for acceptance."""
    return _thirteen_layers(deepseek_v3_pretrain_256gpu_vrnvl72_nvfp4_config(), ep=32)


def _apply_deepseek_v3_4gpu_vrnvl72_proxy(cfg: ConfigContainer) -> ConfigContainer:
    """Shrink a 256-GPU recipe, in place, to one node where each rank still has 8 experts.

    Everything but the quantization recipe comes out the same for both parents, so their profiles compare directly.
    """
    _thirteen_layers(cfg, ep=4)
    tuning.dispatch(cfg, "hybridep")
    tuning.cudnn_norms(cfg)
    cfg.model.update(num_moe_experts=32, fp8_output_proj=False, mla_down_proj_fusion=True)
    cfg.train.global_batch_size = 128
    cfg.target.update(num_gpus=4, proxy="cluster")
    cfg.ddp.align_param_gather = False
    cfg.env_vars.update(TORCH_NCCL_AVOID_RECORD_STREAMS=0, CUDNNFE_CLUSTER_OVERLAP_MARGIN=8)
    return cfg


@recipe
def deepseek_v3_pretrain_4gpu_vrnvl72_fp8mx_proxy_config() -> ConfigContainer:
    """A profiling proxy on one node: matmuls and attention in MXFP8, and the LM head in BF16."""
    return _apply_deepseek_v3_4gpu_vrnvl72_proxy(deepseek_v3_pretrain_256gpu_vrnvl72_fp8mx_config())


@recipe
def deepseek_v3_pretrain_4gpu_vrnvl72_nvfp4_proxy_config() -> ConfigContainer:
    """A profiling proxy on one node: matmuls in NVFP4, attention in MXFP8, and the LM head in BF16."""
    return _apply_deepseek_v3_4gpu_vrnvl72_proxy(deepseek_v3_pretrain_256gpu_vrnvl72_nvfp4_config())
