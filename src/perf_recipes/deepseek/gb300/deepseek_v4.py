"""DeepSeek-V4 on GB300."""

from perf_recipes import tuning
from perf_recipes.config import ConfigContainer
from perf_recipes.deepseek import v4
from perf_recipes.deepseek.common import allow_nondeterminism
from perf_recipes.deepseek.gb200 import deepseek_v4 as gb200
from perf_recipes.tuning import recipe, vary


@recipe
def deepseek_v4_flash_pretrain_128gpu_gb300_fp8mx_config() -> ConfigContainer:
    """GB200's recipe with expert groups of 64, microbatches of two and no recompute."""
    cfg = gb200.deepseek_v4_flash_pretrain_128gpu_gb200_fp8mx_config()
    tuning.parallelize(cfg, ep=64)
    tuning.megakernel(cfg, sms=40, rows=49152)
    tuning.recompute(cfg)
    return vary(cfg, micro=2)


@recipe
def deepseek_v4_pro_pretrain_256gpu_gb300_bf16_config() -> ConfigContainer:
    """256 GPUs in BF16: four pipeline ranks, each an expert group of 64, with the experts recomputed."""
    cfg = v4.tuned(v4.deepseek_v4_pro())
    tuning.parallelize(cfg, pp=4, vp=4, ep=64)
    v4.split(cfg, *[4] * 15, 1)
    tuning.dispatch(cfg, "hybridep")
    tuning.fused_experts(cfg, capacity=1.5)
    tuning.recompute(cfg, "mla_up_proj", "mhc", "moe")
    tuning.cudnn_norms(cfg)
    cfg.model.moe_paged_stash_buffer_size_factor_cuda = 1.2
    cfg.ddp.average_in_collective = True
    cfg.env_vars["TORCH_NCCL_AVOID_RECORD_STREAMS"] = 0
    return vary(cfg, batch=4096)


@recipe
def deepseek_v4_pro_pretrain_256gpu_gb300_fp8mx_config() -> ConfigContainer:
    """256 GPUs in MXFP8 with Muon, on sequences of 65,536 that 16 ranks share, and graphs of attention alone."""
    cfg = v4.in_mxfp8(v4.deepseek_v4_pro())
    tuning.parallelize(cfg, pp=4, vp=4, cp=16, ep=64)
    v4.split(cfg, 3, *[4] * 14, 2)
    tuning.dispatch(cfg, "hybridep")
    tuning.megakernel(cfg, sms=28, rows=32768)
    tuning.layer_graphs(cfg, "attn")
    tuning.recompute(cfg, "mla_up_proj", "mhc")
    tuning.cudnn_norms(cfg)
    cfg.model.update(
        seq_length=65536,
        make_vocab_size_divisible_by=128,
        calculate_per_token_loss=True,
        attention_softmax_in_fp32=True,
        bias_activation_fusion=True,
        mhc_recompute_layer_num=2,
        mhc_recompute_attn_cuda_graph_split=True,
        cuda_graph_warmup_steps=1,
        attention_cp_layout="contiguous",
        linear_cp_layout="contiguous",
        sequence_packing_scheduler="dp_balanced",
        max_seqlen_per_dp_cp_rank=4096,
        pad_packed_seq_alignment="max",
        cuda_graph_thd_max_packed_sequences=8,
    )
    cfg.optimizer.update(lr=2e-4, min_lr=2e-5, adam_beta2=0.999, adam_eps=1e-8)
    cfg.optimizer.update(use_precision_aware_optimizer=False, exp_avg_dtype="float32", exp_avg_sq_dtype="float32")
    cfg.optimizer.update(optimizer="muon", use_distributed_optimizer=False, use_layer_wise_distributed_optimizer=True)
    cfg.optimizer.update(muon_coefficient_type="deepseekv4", muon_num_ns_steps=10, muon_tp_mode="blockwise")
    cfg.scheduler.update(lr_warmup_init=2e-5, lr_warmup_iters=0)
    cfg.ddp.update(grad_reduce_in_fp32=True, bucket_size=64_000_000)
    cfg.comm_overlap.overlap_param_gather = False
    allow_nondeterminism(cfg, True)
    cfg.env_vars.update(
        PYTORCH_CUDA_ALLOC_CONF=tuning.REUSING_ALLOCATOR,
        TORCH_NCCL_AVOID_RECORD_STREAMS=0,
        NUM_OF_IN_FLIGHT_S2G_DISPATCH_API=8,
        NUM_OF_STAGES_DISPATCH_API=10,
        NVTE_CPU_OFFLOAD_V1=1,
        NVTE_FUSED_ATTN=1,
        TORCH_DIST_USE_NCCL2=0,
        TORCH_CPP_LOG_LEVEL="ERROR",
    )
    return vary(cfg, batch=256)


@recipe
def deepseek_v4_pro_pretrain_64gpu_gb300_fp8mx_proxy_config() -> ConfigContainer:
    """One pipeline rank's share of the 256-GPU recipe, on one rack."""
    return v4.sixteen_pairs(deepseek_v4_pro_pretrain_256gpu_gb300_fp8mx_config())
