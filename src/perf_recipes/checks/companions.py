"""Keys that act only together with another setting."""

from collections.abc import Iterator
from typing import NamedTuple

from perf_recipes.config import ConfigContainer
from perf_recipes.config.arithmetic import CP, PP, TP, VP, is_interleaved, weight_shards
from perf_recipes.config.documents import EOD_ID, MASKS
from perf_recipes.config.layers import has_packed_rows, layer_symbols
from perf_recipes.config.optimizers import LAYER_WISE, is_layer_wise, uses_muon
from perf_recipes.config.standing import keys_of

_PIPELINED = """pipeline_model_parallel_comm_backend batch_p2p_sync use_ring_exchange_p2p variable_seq_lengths
    mtp_standalone delta_offload_bytes_across_pp_ranks"""
_NVIDIA_KERNELS = """flash_attention_version symmetric_ar_type rmsnorm_impl moe_single_grouped_* moe_megakernel_*
    use_grouped_gemm_for_* mamba_training_ssm_states_dtype moe_router_aux_loss_fusion"""
_PROFILERS = "profiling.use_pytorch_profiler profiling.use_nsys_profiler profiling.record_memory_history"
_SWITCHES = {
    " ".join(MASKS): (EOD_ID,),
    "model.window_size": keys_of(model="window_attn_skip_freq"),
    "model.experimental_attention_variant": keys_of(model="linear_attention_freq"),
    "model.rope_scaling": keys_of(model="rope_scaling_factor"),
    "model.gated_linear_unit": keys_of(model="activation_func_clamp_value glu_linear_offset moe_mlp_glu_*"),
    "model.use_mup": keys_of(model="mup_*"),
    "model.qk_clip": keys_of(model="qk_clip_*"),
    "model.enable_autocast": keys_of(model="autocast_dtype"),
    "model.enable_mhc_connections": keys_of(model="mhc_* use_fused_mhc"),
    "model.num_moe_experts": keys_of(
        model="moe_layer_freq expert_tensor_parallel_* use_fused_weighted_squared_relu high_priority_a2a_comm_stream"
    ),
    "model.hybrid_layer_pattern": keys_of(model="mtp_hybrid_override_pattern use_mamba_* cuda_graph_pair_*"),
    "model.mtp_num_layers": keys_of(
        model="mtp_*loss* mtp_kd_* mtp_use_* mtp_detach_* mtp_hsm mtp_hybrid_* keep_mtp_in_bf16"
    ),
    "model.mtp_kl_loss_weight": keys_of(model="mtp_kd_*"),
    "model.moe_router_group_topk model.moe_router_topk_limited_devices": keys_of(model="moe_router_num_groups"),
    "model.moe_router_enable_expert_bias": keys_of(model="moe_router_bias_update_rate"),
    "model.moe_shared_expert_intermediate_size": keys_of(
        model="moe_shared_expert_overlap moe_shared_expert_g* use_grouped_gemm_for_shared_expert"
    ),
    "model.moe_latent_size": keys_of(model="moe_use_norm_before_up_proj"),
    "model.recompute_method": keys_of(model="distribute_saved_activations"),
    "model.sequence_parallel": keys_of(model="clone_scatter_output_in_embedding"),
    "model.moe_shortcut_connection": keys_of(model="moe_shortcut_*"),
    "model.moe_megakernel_backend": keys_of(model="moe_megakernel_backend_config"),
    "model.moe_num_hash_layers": keys_of(model="hash_moe_vocab_size"),
    "model.moe_expert_capacity_factor": keys_of(model="moe_token_drop_policy"),
    "model.moe_flex_dispatcher_backend": keys_of(model="moe_flex_dispatcher_num_sms"),
    "model.moe_paged_stash": keys_of(model="moe_paged_stash_*"),
    "model.cross_entropy_loss_fusion": keys_of(model="cross_entropy_fusion_impl"),
    "model.use_transformer_engine_op_fuser": keys_of(model="use_grouped_gemm_for_dense_mlp"),
    "model.defer_embedding_wgrad_compute": keys_of(model="wgrad_deferral_limit"),
    "model.cpu_offloading": keys_of(model="cpu_offloading_*"),
    "model.fine_grained_activation_offloading": keys_of(
        model="min_offloaded_* delay_offload_* delta_offload_* activation_offload_* fine_grained_offloading_*"
    ),
    "comm_overlap.tp_comm_overlap": keys_of(model="tp_comm_*", comm_overlap="tp_comm_overlap_cfg"),
    "mixed_precision.fp8": keys_of(model="fp8_margin fp8_amax_* fp8_recipe_attrs", mixed_precision="fp8_recipe"),
    "mixed_precision.fp4": keys_of(model="fp4_recipe_attrs"),
    "mixed_precision.fp8 mixed_precision.fp4": keys_of(mixed_precision="first_last_layers_bf16"),
    "mixed_precision.first_last_layers_bf16": keys_of(mixed_precision="num_layers_at_*"),
    "ddp.use_megatron_fsdp": keys_of(
        ddp="*fsdp_* *_sharding_strategy suggested_* gradient_reduce_div_fusion keep_fp8_transpose_cache"
    ),
    "ddp.nccl_ub": keys_of(ddp="disable_symmetric_registration"),
    "optimizer.decoupled_lr": keys_of(optimizer="decoupled_min_lr"),
    "optimizer.optimizer_cpu_offload": keys_of(optimizer="optimizer_offload_* *_for_cpu_offload *_d2h_h2d pin_cpu_*"),
    "train.manual_gc": keys_of(train="manual_gc_interval"),
    "checkpoint.save_interval": keys_of(checkpoint="most_recent_k async_save"),
    "logger.wandb_project": keys_of(logger="wandb_*"),
    "logger.mlflow_experiment": keys_of(logger="mlflow_*"),
    _PROFILERS: keys_of(profiling="profile_*"),
    "profiling.record_memory_history": keys_of(profiling="memory_snapshot_path"),
}
"""Keys that act only while one of some others is on."""
_CHOICES = {
    "model.position_embedding_type=yarn": keys_of(model="yarn_*"),
    "model.rope_type=yarn": keys_of(model="rotary_scaling_factor original_max_* beta_* mscale*"),
    "model.activation_func=squared_relu": keys_of(model="use_fused_weighted_squared_relu"),
    "model.moe_flex_dispatcher_backend=hybridep": keys_of(model="moe_hybridep_* moe_permute_fusion_into_hybridep"),
    "model.moe_flex_dispatcher_backend=ncclep": keys_of(model="moe_ncclep_*"),
    "mixed_precision.fp8_recipe=delayed": keys_of(model="fp8_margin fp8_amax_*"),
    "optimizer.muon_tp_mode=layer_sharded": keys_of(optimizer="muon_ns_batch_size muon_concurrent_groups"),
    "optimizer.optimizer=sgd": keys_of(optimizer="sgd_*"),
    "scheduler.lr_decay_style=WSD": keys_of(scheduler="lr_wsd_*"),
}
"""Keys that act only under one value of another."""


class Companion(NamedTuple):
    """Keys, or patterns of them, that act only with something else.

    Attributes:
        present: Whether the config has that.
        name: What it is, after "without".
        causes: The keys that decide it.
    """

    keys: tuple[str, ...]
    present: object
    name: str
    causes: tuple[str, ...] = ()


def companions(cfg: ConfigContainer) -> Iterator[Companion]:
    """The more general of two that have a key comes first."""
    for switches, keys in _SWITCHES.items():
        yield Companion(keys, any(map(cfg.get, switches.split())), " or ".join(switches.split()), (*switches.split(),))
    for choice, keys in _CHOICES.items():
        key, value = choice.split("=")
        yield Companion(keys, str(cfg.get(key)) == value, choice, (key,))
    model, precision = cfg.model, cfg.mixed_precision
    dense = "-" in layer_symbols(cfg)
    rotated = model.position_embedding_type != "none"
    for names, present, name, cause in (
        ("rotary_* rope_scaling* no_rope_freq", rotated, "rotary position embeddings", "model.position_embedding_type"),
        (
            "kv_channels fused_single_qkv_rope",
            not model.multi_latent_attention,
            "ordinary attention",
            "model.multi_latent_attention",
        ),
        (
            "moe_layer_freq moe_grouped_gemm",
            model.hybrid_layer_pattern is None,
            "a transformer's layers",
            "model.hybrid_layer_pattern",
        ),
        ("ffn_hidden_size", dense or not model.moe_ffn_hidden_size, "a dense MLP", "model.moe_ffn_hidden_size"),
        ("symmetric_ar_type tp_only_amax_red", cfg.get(TP) > 1, "tensor parallelism", TP),
        ("cp_comm_type hierarchical_context_parallel_sizes", cfg.get(CP) > 1, "context parallelism", CP),
        (_PIPELINED, cfg.get(PP) > 1, "pipeline parallelism", PP),
        ("microbatch_group_size_per_vp_stage", is_interleaved(cfg), "an interleaved pipeline", VP),
        (
            "cuda_graph_warmup_steps cuda_graph_*_mempool cuda_graph_*_graph cuda_graph_pair_* delay_offload_*",
            model.cuda_graph_impl != "none",
            "CUDA graphs",
            "model.cuda_graph_impl",
        ),
        (
            "disable_parameter_transpose_cache fp8_multi_head_attention keep_mtp_in_bf16",
            precision.fp8 or precision.fp4,
            "FP8 or FP4 training",
            "mixed_precision.fp8",
        ),
    ):
        yield Companion(keys_of(model=names), present, name, (cause,))
    yield Companion(keys_of(ddp="gtp_*"), weight_shards(cfg) > 1, "model.tensor_parallel_num_weight_shards")
    for keys, present, name in (
        (keys_of(optimizer="adam_* decoupled_weight_decay"), cfg.optimizer.optimizer != "sgd", "adam"),
        (keys_of(optimizer="muon_*", model="moe_router_skip_muon"), uses_muon(cfg), "muon"),
    ):
        yield Companion(keys, present, f"optimizer.optimizer={name}", ("optimizer.optimizer",))
    yield Companion(keys_of(optimizer="layer_wise_param_layout"), is_layer_wise(cfg), "sharded Muon", (LAYER_WISE,))
    packing = keys_of(model="max_seqlen_per_dp_cp_rank")
    yield Companion(packing, has_packed_rows(cfg), "compressed attention under context parallelism", (CP,))
    yield Companion(keys_of(optimizer="dsa_*"), "C" in layer_symbols(cfg), "C layers", ("model.hybrid_layer_pattern",))
    on_nvidia = cfg.target.backend != "portable"
    yield Companion(keys_of(model=_NVIDIA_KERNELS), on_nvidia, "--backend nvidia")
    yield Companion(("target.quantize",), not on_nvidia, "--backend portable (the NVIDIA backend always quantizes)")
    yield Companion(("target.quantize",), precision.fp8 or precision.fp4, "an FP8 or FP4 precision, such as -c fp8_mx")
