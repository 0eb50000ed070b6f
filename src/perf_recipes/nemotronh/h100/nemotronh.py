"""Nemotron-H and Nemotron 3 on H100."""

from perf_recipes import tuning
from perf_recipes.nemotronh import common
from perf_recipes.nemotronh.common import ConfigContainer
from perf_recipes.tuning import recipe, vary


@recipe
def nemotronh_56b_pretrain_64gpu_h100_fp8cs_config() -> ConfigContainer:
    """Nemotron-H 56B on 64 GPUs in FP8 with current scaling: a node is one tensor-parallel group."""
    cfg = common.nemotronh_56b_tuned()
    tuning.parallelize(cfg, tp=8)
    tuning.layer_graphs(cfg, "mamba")
    return cfg


def _nano(precision: tuning.Precision) -> ConfigContainer:
    """To fit 80 GB, the MoE layers stay out of the graphs, and the norms are recomputed."""
    cfg = vary(common.nano_tuned(precision, micro=1), batch=1024)
    tuning.layer_graphs(cfg, "attn", "mamba")
    tuning.recompute(cfg, "layernorm")
    return cfg


@recipe
def nemotron_3_nano_pretrain_16gpu_h100_bf16_config() -> ConfigContainer:
    """Nano on 16 GPUs in BF16: the MoE layers are recomputed too."""
    cfg = _nano("bf16")
    tuning.recompute(cfg, "moe", "layernorm")
    return cfg


@recipe
def nemotron_3_nano_pretrain_16gpu_h100_fp8cs_config() -> ConfigContainer:
    """Nano on 16 GPUs in FP8 with current scaling: the experts are spread over both nodes."""
    cfg = _nano("fp8cs")
    tuning.parallelize(cfg, ep=16)
    return cfg


@recipe
def nemotron_3_5_lightning_pretrain_16gpu_h100_bf16_config() -> ConfigContainer:
    """Lightning on 16 GPUs in BF16: the experts' inputs wait on the host, and Adam's moments are in BF16."""
    cfg = vary(common.as_lightning(_nano("bf16")), batch=512)
    tuning.dispatch(cfg, "hybridep")
    tuning.recompute(cfg, "moe_act", "layernorm")
    tuning.offload(cfg, "expert_fc1")
    tuning.bf16_moments(cfg)
    tuning.norm_margin(cfg, 10)
    cfg.model.update(delay_offload_until_cuda_graph=True, moe_permute_fusion_into_hybridep=True, moe_router_fusion=True)
    cfg.env_vars["NUM_OF_TOKENS_PER_CHUNK_COMBINE_API"] = 64
    return cfg


@recipe
def nemotron_3_5_lightning_pretrain_16gpu_h100_fp8cs_config() -> ConfigContainer:
    """Lightning on 16 GPUs in FP8 with current scaling."""
    return common.as_lightning(_nano("fp8cs"))


@recipe
def nemotron_3_super_pretrain_64gpu_h100_bf16_config() -> ConfigContainer:
    """Super on 64 GPUs in BF16: half the sequence, capped experts and 16-bit optimizer state, to fit 80 GB."""
    cfg = vary(common.super_tuned("bf16", ep=32), batch=1280)
    tuning.parallelize(cfg, pp=2, ep=32)
    tuning.dispatch(cfg, "hybridep")
    tuning.no_graphs(cfg)
    tuning.recompute(cfg, "layernorm", "moe_act", "moe", "core_attn")
    tuning.bf16_moments(cfg)
    cfg.model.update(seq_length=4096, moe_expert_capacity_factor=1.1, moe_pad_expert_input_to_capacity=True)
    cfg.optimizer.main_params_dtype = "float16"
    cfg.comm_overlap.update(overlap_grad_reduce=False, overlap_param_gather=False)
    cfg.dist.distributed_timeout_minutes = 15
    cfg.env_vars["NUM_OF_TOKENS_PER_CHUNK_COMBINE_API"] = 64
    return cfg
