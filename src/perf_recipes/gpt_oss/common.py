"""The GPT-OSS architectures, and the tuning that their recipes share."""

from perf_recipes import tuning
from perf_recipes.config import ConfigContainer

__all__ = ["ConfigContainer", "gpt_oss_20b", "gpt_oss_120b"]


def gpt_oss_20b() -> ConfigContainer:
    """GPT-OSS 20B, untuned. Every head has a learned sink, and the odd layers see only the last 128 tokens."""
    cfg = ConfigContainer()
    cfg.model.update(
        hf_model_id="openai/gpt-oss-20b",
        num_layers=24,
        hidden_size=2880,
        ffn_hidden_size=2880,
        seq_length=4096,
        vocab_size=201088,
        add_bias_linear=True,
        add_qkv_bias=True,
        activation_func="quick_gelu",
        activation_func_clamp_value=7.0,
        glu_linear_offset=1.0,
        num_attention_heads=64,
        num_query_groups=8,
        kv_channels=64,
        softmax_type="learnable",
        window_size=[127, 0],
        window_attn_skip_freq=2,
        position_embedding_type="yarn",
        rotary_base=150_000.0,
        yarn_rotary_scaling_factor=32.0,
        yarn_original_max_position_embeddings=4096,
        yarn_correction_range_round_to_int=False,
        num_moe_experts=32,
        moe_ffn_hidden_size=2880,
        moe_router_topk=4,
        moe_router_load_balancing_type="none",
        expert_tensor_parallel_size=1,
    )
    return cfg


def gpt_oss_120b() -> ConfigContainer:
    """GPT-OSS 120B, untuned."""
    cfg = gpt_oss_20b()
    cfg.model.update(hf_model_id="openai/gpt-oss-120b", num_layers=36, num_moe_experts=128)
    return cfg


def _tuned(cfg: ConfigContainer, precision: tuning.Precision) -> ConfigContainer:
    tuning.set_precision(tuning.benchmark(cfg), precision)
    # Of the ways to share a sequence, only all-to-all has both sinks and windows.
    cfg.model.update(bias_activation_fusion=True, cp_comm_type="a2a")
    return cfg


def gpt_oss_120b_tuned(precision: tuning.Precision, *, ep: int, pp: int = 1) -> ConfigContainer:
    """What the 120B recipes share."""
    cfg = tuning.vary(_tuned(gpt_oss_120b(), precision), batch=1280, micro=4)
    tuning.parallelize(cfg, pp=pp, ep=ep)
    cfg.model.update(
        apply_rope_fusion=True, moe_router_fusion=True, calculate_per_token_loss=True, moe_aux_loss_coeff=0.9
    )
    cfg.ddp.bucket_size = None
    return cfg


def gpt_oss_20b_tuned(precision: tuning.Precision, *, ep: int = 1, cp: int = 1, tp: int = 1) -> ConfigContainer:
    """The start of a real pretraining run, with a learned router, Llama 3's vocabulary and plain rotary embeddings."""
    cfg = _tuned(gpt_oss_20b(), precision)
    tuning.parallelize(cfg, tp=tp, cp=cp, ep=ep)
    tuning.dispatch(cfg, "hybridep", sms=128)
    tuning.layer_graphs(cfg, "attn", "moe_router", "moe_preprocess")
    tuning.cudnn_norms(cfg)
    cfg.model.update(
        seq_length=8192,
        vocab_size=128256,
        position_embedding_type="rope",
        fused_single_qkv_rope=True,
        tp_only_amax_red=True,
        cuda_graph_warmup_steps=2,
        moe_permute_fusion=False,
        moe_router_force_load_balancing=False,
        moe_router_padding_for_quantization=True,
    )
    tuning.gather_in_bf16(cfg)
    if precision == "nvfp4":
        tuning.last_layers_in_bf16(cfg, 4)
    cfg.ddp.update(bucket_size=768_000_000, nccl_ub=True)
    cfg.optimizer.adam_eps = 1e-5
    cfg.scheduler.update(start_weight_decay=0.1, end_weight_decay=0.1)
    return cfg


def whole_step_graph(cfg: ConfigContainer, capacity: float) -> ConfigContainer:
    """Capture the step, experts included. A learned router is uneven, so wider expert groups need more `capacity`."""
    tuning.fused_experts(cfg, capacity)
    tuning.full_iteration_graph(cfg)
    cfg.env_vars["TORCH_NCCL_AVOID_RECORD_STREAMS"] = 1
    return cfg


def learning(cfg: ConfigContainer, *, lr: float, warmup: int, min_lr: float | None = None) -> ConfigContainer:
    """Set the rate that suits the batch. Its warm-up outlasts a benchmark, so the decay is that of a whole run."""
    cfg.optimizer.update(lr=lr, min_lr=min_lr or lr / 10)
    cfg.scheduler.update(lr_warmup_iters=warmup, lr_decay_iters=1_200_000)
    return cfg
