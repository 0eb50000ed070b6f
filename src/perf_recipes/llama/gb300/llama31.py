"""Llama 3.1 on GB300."""

from perf_recipes import tuning
from perf_recipes.llama import common
from perf_recipes.llama.common import ConfigContainer
from perf_recipes.tuning import recipe, vary


def _8b_to_convergence(precision: tuning.Precision, *, lr: float, warmup: int) -> ConfigContainer:
    """A whole pretraining run, not a 50-step benchmark: small batches, and the whole step in one graph."""
    cfg = vary(common.llama_tuned(common.llama31_8b()), precision)
    tuning.full_iteration_graph(cfg)
    tuning.norm_margin(cfg, 16)
    cfg.model.update(cuda_graph_warmup_steps=1, fused_single_qkv_rope=True, tp_only_amax_red=True)
    cfg.ddp.update(bucket_size=768_000_000, average_in_collective=False)
    cfg.optimizer.update(lr=lr, min_lr=lr / 10, adam_eps=1e-5)
    cfg.scheduler.update(
        lr_warmup_iters=warmup, lr_decay_iters=1_200_000 - warmup, start_weight_decay=0.1, end_weight_decay=0.1
    )
    cfg.train.update(train_iters=1_168_251, manual_gc_interval=500)
    cfg.env_vars.update(CUDA_DEVICE_MAX_CONNECTIONS=1, NVTE_USE_FAST_MATH=0)
    cfg.env_vars.update(PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True", TORCH_NCCL_AVOID_RECORD_STREAMS=1)
    if precision == "nvfp4":
        common.current_scaled_attention(cfg)
        tuning.gather_in_bf16(cfg)
        cfg.model.use_transformer_engine_op_fuser = True
    return cfg


@recipe
def llama31_8b_pretrain_8gpu_gb300_nvfp4_config() -> ConfigContainer:
    """8B on 8 GPUs in NVFP4."""
    return vary(_8b_to_convergence("nvfp4", lr=4e-4, warmup=16), batch=16, micro=2)


@recipe
def llama31_8b_pretrain_72gpu_gb300_nvfp4_config() -> ConfigContainer:
    """8B on 72 GPUs in NVFP4: one sequence for each GPU of a rack."""
    return vary(_8b_to_convergence("nvfp4", lr=8e-4, warmup=64), batch=72)


@recipe
def llama31_8b_pretrain_512gpu_gb300_fp8cs_config() -> ConfigContainer:
    """8B on 512 GPUs in FP8 with current scaling: eight GPUs share each of the 64 sequences."""
    cfg = vary(_8b_to_convergence("fp8cs", lr=8e-4, warmup=64), batch=64)
    tuning.parallelize(cfg, tp=2, cp=4)
    cfg.comm_overlap.tp_comm_overlap = True
    cfg.model.update(tp_comm_bootstrap_backend="gloo")
    cfg.mixed_precision.update(num_layers_at_start_in_bf16=0, num_layers_at_end_in_bf16=0)
    return cfg


@recipe
def llama31_405b_pretrain_128gpu_gb300_bf16_config() -> ConfigContainer:
    """405B on 128 GPUs in BF16: Megatron-FSDP over tensor-parallel pairs, with 40 layers' activations on the host."""
    return common.sharded(common.llama31_405b_tuned("bf16", tp=2), offloaded_layers=40)


@recipe
def llama31_405b_pretrain_128gpu_gb300_fp8cs_config() -> ConfigContainer:
    """405B on 128 GPUs in FP8 with current scaling."""
    cfg = common.llama31_405b_tuned("fp8cs", tp=4, pp=8, vp=4)
    tuning.cudnn_norms(cfg)
    return cfg


@recipe
def llama31_405b_pretrain_128gpu_gb300_fp8mx_config() -> ConfigContainer:
    """405B on 128 GPUs in MXFP8."""
    return common.llama31_405b_tuned("fp8mx", tp=2, pp=8, vp=4, cp=2)


@recipe
def llama31_405b_pretrain_128gpu_gb300_nvfp4_config() -> ConfigContainer:
    """405B on 128 GPUs in NVFP4."""
    return common.llama31_405b_tuned("nvfp4", tp=4, pp=8, vp=4)


@recipe
def llama31_405b_pretrain_256gpu_gb300_bf16_config() -> ConfigContainer:
    """405B on 256 GPUs in BF16."""
    return vary(llama31_405b_pretrain_128gpu_gb300_bf16_config(), batch=1536)


@recipe
def llama31_405b_pretrain_256gpu_gb300_fp8cs_config() -> ConfigContainer:
    """405B on 256 GPUs in FP8 with current scaling."""
    return vary(llama31_405b_pretrain_128gpu_gb300_fp8cs_config(), batch=1536)


@recipe
def llama31_405b_pretrain_256gpu_gb300_fp8mx_config() -> ConfigContainer:
    """405B on 256 GPUs in MXFP8."""
    return vary(llama31_405b_pretrain_128gpu_gb300_fp8mx_config(), batch=1536)


@recipe
def llama31_405b_pretrain_256gpu_gb300_nvfp4_config() -> ConfigContainer:
    """405B on 256 GPUs in NVFP4."""
    return vary(llama31_405b_pretrain_128gpu_gb300_nvfp4_config(), batch=1536)
