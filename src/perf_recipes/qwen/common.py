"""The Qwen3 mixture-of-experts architectures, and the tuning that their recipes share."""

from perf_recipes import tuning
from perf_recipes.config import ConfigContainer

__all__ = ["ConfigContainer", "qwen3_30b_a3b", "qwen3_235b_a22b", "qwen3_next_80b_a3b"]


def qwen3_30b_a3b() -> ConfigContainer:
    """Qwen3 30B-A3B, untuned. Every layer is MoE, with no shared expert."""
    cfg = ConfigContainer()
    cfg.model.update(
        hf_model_id="Qwen/Qwen3-30B-A3B",
        num_layers=48,
        hidden_size=2048,
        ffn_hidden_size=6144,
        seq_length=4096,
        vocab_size=151936,
        layernorm_epsilon=1e-6,
        num_attention_heads=32,
        num_query_groups=4,
        kv_channels=128,
        qk_layernorm=True,
        rotary_base=1_000_000.0,
        num_moe_experts=128,
        moe_ffn_hidden_size=768,
        moe_router_topk=8,
        moe_aux_loss_coeff=1e-3,
        expert_tensor_parallel_size=1,
    )
    return cfg


def qwen3_235b_a22b() -> ConfigContainer:
    """Qwen3 235B-A22B, untuned."""
    cfg = qwen3_30b_a3b()
    cfg.model.update(
        hf_model_id="Qwen/Qwen3-235B-A22B",
        num_layers=94,
        hidden_size=4096,
        ffn_hidden_size=12288,
        num_attention_heads=64,
        moe_ffn_hidden_size=1536,
    )
    return cfg


def qwen3_next_80b_a3b() -> ConfigContainer:
    """Qwen3-Next 80B-A3B, untuned. Three layers in four have a gated delta net, and the fourth gated attention."""
    cfg = qwen3_30b_a3b()
    cfg.model.update(
        hf_model_id="Qwen/Qwen3-Next-80B-A3B-Instruct",
        ffn_hidden_size=5120,
        layernorm_zero_centered_gamma=True,
        num_attention_heads=16,
        num_query_groups=2,
        kv_channels=256,
        attention_output_gate=True,
        rotary_base=10_000_000.0,
        rotary_percent=0.25,
        experimental_attention_variant="gated_delta_net",
        linear_attention_freq=[1, 1, 1, 0] * 12,
        hetereogenous_dist_checkpoint=True,
        num_moe_experts=512,
        moe_ffn_hidden_size=512,
        moe_router_topk=10,
        moe_router_dtype="fp32",
        moe_router_load_balancing_type="global_aux_loss",
        moe_shared_expert_intermediate_size=512,
        moe_shared_expert_gate=True,
        mtp_num_layers=1,
    )
    cfg.set("optimizer.apply_wd_to_qk_layernorm", True)
    return cfg


def qwen3_tuned(cfg: ConfigContainer, precision: tuning.Precision) -> ConfigContainer:
    """Add what most recipes share to an architecture: HybridEP, and graphs of all but the experts."""
    tuning.set_precision(tuning.benchmark(cfg), precision)
    tuning.dispatch(cfg, "hybridep")
    tuning.layer_graphs(cfg, "attn", "moe_router", "moe_preprocess")
    cfg.model.update(apply_rope_fusion=True, bias_activation_fusion=True, moe_router_fusion=True)
    cfg.comm_overlap.tp_comm_overlap = precision != "nvfp4"  # It counts once tensor parallelism is turned on.
    cfg.ddp.average_in_collective = True
    return cfg


def qwen3_30b_tuned(precision: tuning.Precision, *, micro: int) -> ConfigContainer:
    """30B on one expert group of eight."""
    cfg = tuning.vary(qwen3_tuned(qwen3_30b_a3b(), precision), batch=512, micro=micro)
    tuning.parallelize(cfg, ep=8)
    return cfg


def qwen3_235b_tuned(
    precision: tuning.Precision, *, pp: int, ep: int, tp: int = 1, vp: int | None = None, micro: int = 1
) -> ConfigContainer:
    """235B at the batch for 64 GPUs. Counting the embedding and the loss, its 94 layers split as 96."""
    cfg = tuning.vary(qwen3_tuned(qwen3_235b_a22b(), precision), batch=2048, micro=micro)
    tuning.parallelize(cfg, tp=tp, pp=pp, vp=vp, ep=ep)
    cfg.model.update(account_for_embedding_in_pipeline_split=True, account_for_loss_in_pipeline_split=True)
    return cfg


def qwen3_next_tuned(precision: tuning.Precision, *, ep: int, micro: int = 1) -> ConfigContainer:
    """Qwen3-Next as one expert group, under DeepEP and without graphs."""
    cfg = tuning.vary(qwen3_tuned(qwen3_next_80b_a3b(), precision), batch=1024, micro=micro)
    tuning.parallelize(cfg, ep=ep)
    tuning.dispatch(cfg, "deepep", sms=16)
    tuning.no_graphs(cfg)
    return cfg


def qwen3_next_on_racks(precision: tuning.Precision, *, micro: int) -> ConfigContainer:
    """Qwen3-Next on two pipeline ranks, whose first and last stages are short for the embedding and the losses."""
    cfg = qwen3_next_tuned(precision, ep=32, micro=micro)
    tuning.parallelize(cfg, pp=2, vp=4, ep=32)
    tuning.dispatch(cfg, "hybridep", sms=16)
    tuning.layer_graphs(cfg, "attn", "moe_router", "moe_preprocess")
    cfg.model.pipeline_model_parallel_layout = "Et*4|(t*7|)*5t*8|tmL"
    return cfg


def in_one_graph(cfg: ConfigContainer) -> ConfigContainer:
    """Capture the whole step under combined 1F1B. Under MXFP8, attention is quantized too."""
    tuning.overlap_experts_in_one_graph(cfg)
    if cfg.mixed_precision.fp4:
        tuning.cluster_margin(cfg)
        cfg.model.high_priority_a2a_comm_stream = False
    else:
        cfg.mixed_precision.fp8_dot_product_attention = True
    return cfg


def on_nccl_ep(cfg: ConfigContainer) -> ConfigContainer:
    """Return `cfg` with NCCL EP as its dispatcher."""
    tuning.dispatch(cfg, "ncclep")
    return cfg


def for_development(cfg: ConfigContainer) -> ConfigContainer:
    """What the `_dev` recipes share: an FP32 router, the unfused activation, and frequent garbage collection."""
    tuning.no_graphs(cfg)
    cfg.model.update(bias_activation_fusion=False, moe_router_dtype="fp32")
    cfg.model.make_vocab_size_divisible_by = 1187  # The vocabulary is 128 times this.
    cfg.comm_overlap.tp_comm_overlap = False
    cfg.train.manual_gc_interval = 5
    return cfg


def qwen3_30b_dev(precision: tuning.Precision, *, micro: int) -> ConfigContainer:
    """What the 30B `_dev` recipes share."""
    cfg = for_development(qwen3_30b_tuned(precision, micro=micro))
    tuning.dispatch(cfg, "hybridep", sms=16)
    cfg.ddp.bucket_size = None
    return cfg


def qwen3_235b_dev(*, ep: int, tp: int = 1, pp: int = 1, vp: int | None = None) -> ConfigContainer:
    """What the 235B `_dev` recipes in MXFP8 share: combined 1F1B, and small optimizer state."""
    cfg = for_development(qwen3_235b_tuned("fp8mx", tp=tp, pp=pp, vp=vp, ep=ep))
    tuning.combined_1f1b(cfg)
    tuning.bf16_moments(cfg)
    cfg.model.moe_router_padding_for_quantization = True
    return cfg
