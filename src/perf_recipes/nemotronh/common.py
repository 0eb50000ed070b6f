"""The Nemotron-H and Nemotron 3 architectures, and the tuning that their recipes share."""

from perf_recipes import tuning
from perf_recipes.config import ConfigContainer
from perf_recipes.config.model import Dispatcher

__all__ = [
    "ConfigContainer",
    "nemotron_3_5_lightning",
    "nemotron_3_nano",
    "nemotron_3_super",
    "nemotron_3_ultra",
    "nemotronh_56b",
]

LIGHTNING_MODEL_ID = "nvidia/NVIDIA-Nemotron-3.5-Lightning-30B-A3B-BF16"
LIGHTNING_MODEL_REVISION = "b3caaabed0263651a17dc1f2d4ce97e794f76c44"


def _hybrid(hf_model_id: str, pattern: str) -> ConfigContainer:
    """Mamba layers carry position, so attention has no positional embedding."""
    cfg = ConfigContainer()
    cfg.model.update(
        hf_model_id=hf_model_id,
        hybrid_layer_pattern=pattern,
        is_hybrid_model=True,
        num_layers=len(pattern),
        seq_length=8192,
        vocab_size=131072,
        activation_func="squared_relu",
        gated_linear_unit=False,
        position_embedding_type="none",
        kv_channels=128,
        mtp_num_layers=0,
    )
    return cfg


def nemotronh_56b() -> ConfigContainer:
    """Nemotron-H 56B, untuned."""
    cfg = _hybrid("nvidia/Nemotron-H-56B-Base-8K", "M-M-M-M*-" + "M-M-M-M-M*-" * 9 + "M-M-M-M-M-")
    cfg.model.update(
        hidden_size=8192,
        ffn_hidden_size=32768,
        num_attention_heads=64,
        num_query_groups=8,
        mamba_num_heads=256,
        mamba_state_dim=256,
    )
    return cfg


def _nemotron_3(hf_model_id: str, pattern: str) -> ConfigContainer:
    cfg = _hybrid(hf_model_id, pattern)
    cfg.model.update(
        num_attention_heads=32,
        num_query_groups=2,
        moe_router_num_groups=1,
        moe_router_group_topk=1,
        moe_router_score_function="sigmoid",
        moe_router_enable_expert_bias=True,
        moe_router_dtype="fp32",
        moe_router_load_balancing_type="seq_aux_loss",
        moe_aux_loss_coeff=1e-4,
        expert_tensor_parallel_size=1,
    )
    return cfg


def nemotron_3_nano() -> ConfigContainer:
    """Nemotron 3 Nano 30B-A3B, untuned."""
    cfg = _nemotron_3("nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME")
    cfg.model.update(
        hidden_size=2688,
        ffn_hidden_size=1856,
        init_method_std=0.0173,
        mamba_num_heads=64,
        num_moe_experts=128,
        moe_ffn_hidden_size=1856,
        moe_shared_expert_intermediate_size=3712,
        moe_router_topk=6,
        moe_router_topk_scaling_factor=2.5,
    )
    cfg.optimizer.update(lr=1.6e-3, min_lr=1.6e-5)
    return cfg


def add_shared_mtp(cfg: ConfigContainer) -> None:
    """Predict two more tokens, with one attention and one MoE layer that both depths share."""
    cfg.model.update(
        mtp_num_layers=2, mtp_hybrid_override_pattern="*E", mtp_use_repeated_layer=True, mtp_loss_scaling_factor=0.3
    )


def nemotron_3_5_lightning() -> ConfigContainer:
    """Nemotron 3.5 Lightning 30B-A3B, untuned: Nano with multi-token prediction."""
    return as_lightning(nemotron_3_nano())


def nemotron_3_super() -> ConfigContainer:
    """Nemotron 3 Super 120B-A12B, untuned. Its routed experts work in a latent space a quarter as wide."""
    pattern = "MEMEMEM*E" * 3 + "MEMEMEMEM*E" * 4 + "MEMEMEM*EMEMEMEME"
    cfg = _nemotron_3("nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16", pattern)
    cfg.model.update(
        hidden_size=4096,
        ffn_hidden_size=2688,
        init_method_std=0.014,
        mamba_num_heads=128,
        num_moe_experts=512,
        moe_ffn_hidden_size=2688,
        moe_shared_expert_intermediate_size=5376,
        moe_latent_size=1024,
        moe_router_topk=22,
        moe_router_topk_scaling_factor=5.0,
        calculate_per_token_loss=True,
    )
    add_shared_mtp(cfg)
    cfg.optimizer.update(lr=4.5e-4, min_lr=4.5e-6)
    cfg.scheduler.update(lr_decay_style="WSD", lr_wsd_decay_iters=10, start_weight_decay=0.1, end_weight_decay=0.1)
    return cfg


def nemotron_3_ultra() -> ConfigContainer:
    """Nemotron 3 Ultra 550B-A55B, untuned: Super, twice as wide and deeper."""
    cfg = nemotron_3_super()
    long, short = "MEMEMEM*E", "MEMEM*E"
    pattern = (long + short + long) * 4 + "MEMEMEME"
    cfg.model.update(
        hf_model_id="nvidia/NVIDIA-Nemotron-3-Ultra-550B-A55B-BF16",
        hybrid_layer_pattern=pattern,
        num_layers=len(pattern),
        hidden_size=8192,
        ffn_hidden_size=5120,
        init_method_std=0.0099,
        num_attention_heads=64,
        mamba_num_heads=256,
        moe_ffn_hidden_size=5120,
        moe_shared_expert_intermediate_size=10240,
        moe_latent_size=2048,
    )
    cfg.optimizer.update(lr=8e-4, min_lr=8e-6)
    return cfg


def nemotron_3_tuned(cfg: ConfigContainer) -> ConfigContainer:
    """Add what all the Nemotron 3 recipes share to an architecture."""
    tuning.benchmark(cfg)
    cfg.model.update(
        attention_backend="fused",
        apply_rope_fusion=True,
        bias_dropout_fusion=True,
        use_fused_weighted_squared_relu=True,
    )
    cfg.train.global_batch_size = 512
    return cfg


def protect_sensitive_layers(cfg: ConfigContainer) -> None:
    """Keep out of NVFP4 the parts of Nemotron 3 Super that its training recipe keeps in higher precision."""
    tuning.last_layers_in_bf16(cfg, 14)
    cfg.model.quant_recipe = {
        "*mtp.layers.*": "bf16",
        "*.linear_qkv": "bf16",
        "*.linear_proj": "bf16",
        "*.fc1_latent_proj": "bf16",
        "*.fc2_latent_proj": "bf16",
        "*.mixer.out_proj": "mxfp8",
    }


def nemotronh_56b_tuned() -> ConfigContainer:
    """56B on 64 GPUs in FP8 with current scaling: overlapped tensor parallelism over pairs of GPUs."""
    cfg = tuning.vary(tuning.benchmark(nemotronh_56b()), "fp8cs", batch=192)
    tuning.parallelize(cfg, tp=2)
    tuning.layer_graphs(cfg, "mamba", "attn")
    cfg.comm_overlap.tp_comm_overlap = True
    cfg.model.vocab_size = 32000  # What Megatron-Bridge's benchmark trains; the released model has 131,072.
    return cfg


def nano_tuned(
    precision: tuning.Precision, *, micro: int, dispatcher: Dispatcher = "hybridep", sms: int = 16
) -> ConfigContainer:
    """Nano on one expert group of eight, with graphs of all but the experts."""
    cfg = tuning.vary(nemotron_3_tuned(nemotron_3_nano()), precision, micro=micro)
    tuning.parallelize(cfg, ep=8)
    tuning.dispatch(cfg, dispatcher, sms)
    tuning.layer_graphs(cfg, "attn", "mamba", "moe_router", "moe_preprocess")
    tuning.cudnn_norms(cfg)
    cfg.comm_overlap.tp_comm_overlap = True  # It counts once tensor parallelism is turned on.
    cfg.ddp.average_in_collective = True
    return cfg


def as_lightning(cfg: ConfigContainer) -> ConfigContainer:
    """Turn Nano, in place, into Lightning: the same execution, with multi-token prediction."""
    cfg.model.update(hf_model_id=LIGHTNING_MODEL_ID, hf_model_revision=LIGHTNING_MODEL_REVISION)
    add_shared_mtp(cfg)
    return cfg


def lightning_in_mxfp8(*, micro: int, sms: int = 16) -> ConfigContainer:
    """Lightning in MXFP8, attention included, with fused experts behind NCCL EP."""
    cfg = as_lightning(nano_tuned("fp8mx", micro=micro, dispatcher="ncclep", sms=sms))
    cfg.mixed_precision.fp8_dot_product_attention = True
    cfg.model.use_transformer_engine_op_fuser = True
    return cfg


def super_tuned(precision: tuning.Precision, *, ep: int, tp: int = 1) -> ConfigContainer:
    """Super on 64 GPUs. In BF16 its experts are dropless; quantized, the whole step is one graph."""
    cfg = tuning.vary(nemotron_3_tuned(nemotron_3_super()), precision)
    tuning.parallelize(cfg, tp=tp, ep=ep)
    tuning.dispatch(cfg, "ncclep")
    tuning.layer_graphs(cfg, "attn", "mamba", "moe_router", "moe_preprocess")
    cfg.ddp.bucket_size = None
    if precision != "bf16":
        tuning.static_moe(cfg)
        tuning.cluster_margin(cfg)
        cfg.model.moe_router_padding_for_quantization = True
        cfg.mixed_precision.update(fp8_dot_product_attention=precision == "fp8mx", fp4_param_gather=False)
    if precision == "nvfp4":
        protect_sensitive_layers(cfg)
    return cfg


def ultra_tuned(precision: tuning.Precision) -> ConfigContainer:
    """Ultra on 256 GPUs, with fused experts whose activations wait on the host."""
    cfg = tuning.vary(nemotron_3_tuned(nemotron_3_ultra()), precision, batch=256)
    tuning.dispatch(cfg, "ncclep")
    tuning.recompute(cfg, "moe_act")
    tuning.offload(cfg, "fused_group_mlp")
    cfg.model.update(
        cross_entropy_fusion_impl="native",
        moe_router_fusion=True,
        moe_router_padding_for_quantization=True,
        use_transformer_engine_op_fuser=True,
        min_offloaded_tensor_size=500_000_000,
    )
    if precision == "nvfp4":
        tuning.last_layers_in_bf16(cfg, 16)
    cfg.ddp.update(bucket_size=None, num_buckets=48)
    cfg.dist.update(distributed_timeout_minutes=30, high_priority_stream_groups=["ep"])
    return cfg


def ultra_on_racks(precision: tuning.Precision) -> ConfigContainer:
    """No pipeline: a rack's 64 GPUs are one expert group, and shard the other weights, gathering each for its use."""
    cfg = ultra_tuned(precision)
    tuning.parallelize(cfg, ep=64)
    tuning.layer_graphs(cfg, "attn", "mamba", "moe_preprocess", "moe_router")
    cfg.model.update(
        cuda_graph_impl="local",
        mamba_kernel_backend="cudnn",
        tensor_parallel_num_weight_shards=64,
        expert_tensor_parallel_num_weight_shards=1,
        gtp_remat_nccl_ub=["ag", "rs"],
    )
    if precision == "fp8mx":  # Gradients cross NVLink already quantized. Tokens cannot, since they are offloaded.
        tuning.cudnn_norms(cfg)
        cfg.model.update(moe_combine_bwd_dtype="mxfp8")
    cfg.env_vars.update(NCCL_NVLS_ENABLE=1, TORCH_DIST_USE_NCCL2=0)
    return cfg


def offload_more(cfg: ConfigContainer) -> ConfigContainer:
    """For GPUs with less memory: offload smaller tensors too, and free each before the next is sent."""
    cfg.model.update(min_offloaded_tensor_size=350_000_000, fine_grained_offloading_max_inflight_offloads=1)
    cfg.env_vars["PYTORCH_CUDA_ALLOC_CONF"] = tuning.REUSING_ALLOCATOR
    return cfg
