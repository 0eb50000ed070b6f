"""What becomes of each key: our rules check it, Megatron-Core does, or nothing acts on it.

The sections' own fields are ours. Every other field of Megatron-Core's configs is listed here by name, so that one
that a new version adds has no standing until someone has read what it does.
"""

from typing import Annotated, Any, Literal, NamedTuple

from perf_recipes.config.sections import Sharding
from perf_recipes.config.values import Count, DType, Fraction, NonNegative, Range, Size

_ContextMethod = Literal["p2p", "all_gather", "a2a", "a2a+p2p"]

OURS: dict[str, Any] = {
    "model.account_for_embedding_in_pipeline_split": bool,
    "model.account_for_loss_in_pipeline_split": bool,
    "model.num_layers_in_first_pipeline_stage": Size | None,
    "model.num_layers_in_last_pipeline_stage": Size | None,
    "model.microbatch_group_size_per_vp_stage": Size | None,
    "model.tensor_parallel_num_weight_shards": Size | None,
    "model.expert_tensor_parallel_num_weight_shards": Size | None,
    "model.gtp_remat_opt_in_modules": list[Literal["moe_latent_proj"]],
    "model.tp_comm_bootstrap_backend": Literal["nccl", "mpi", "gloo"],
    "model.tp_comm_bulk_wgrad": bool,
    "model.tp_only_amax_red": bool,
    "model.cp_comm_type": _ContextMethod | list[_ContextMethod] | None,
    "model.deterministic_mode": bool,
    "model.fused_residual_rmsnorm": bool,
    "model.fused_single_qkv_rope": bool,
    "model.mamba_kernel_backend": Literal["triton", "cudnn"],
    "model.gdn_kernel_backend": Literal["fla", "torch", "transformer_engine"],
    "model.hetereogenous_dist_checkpoint": bool,
    "model.dsa_kernel_backend": Literal[
        "none", "tilelang", "cudnn", "min-memory-triton", "min-memory-torch", "reference"
    ]
    | None,
    "model.mhc_recompute_attn_cuda_graph_split": bool,
    "model.moe_megakernel_backend": Literal["mok"] | None,
    "model.moe_megakernel_backend_config": dict[str, int | float] | None,
    "model.batch_p2p_sync": bool,
    "model.sequence_packing_scheduler": Literal["dp_balanced", "default_dynamic_cp"] | None,
    "model.attention_cp_layout": Literal["contiguous", "zigzag"],
    "model.linear_cp_layout": Literal["contiguous", "zigzag"],
    "model.max_seqlen_per_dp_cp_rank": Size | None,
    "model.pad_packed_seq_alignment": Size | Literal["max"] | None,
    "model.cuda_graph_thd_max_packed_sequences": Size | None,
    "model.beta_fast": NonNegative,
    "model.beta_slow": NonNegative,
    "model.mscale": float,
    "model.moe_expert_capacity_factor": float | None,
    "model.moe_pad_expert_input_to_capacity": bool,
    "model.moe_dispatch_fwd_dtype": Literal["bf16", "mxfp8", "nvfp4"],
    "model.moe_combine_bwd_dtype": Literal["bf16", "mxfp8", "nvfp4"],
    "model.moe_permute_fusion_into_hybridep": bool,
    "model.moe_router_aux_loss_fusion": bool | None,
    "model.min_offloaded_tensor_size": Count,
    "model.delay_offload_until_cuda_graph": bool,
    "model.fine_grained_offloading_max_inflight_offloads": Count | None,
    "ddp.num_buckets": Size | None,
    "ddp.num_distributed_optimizer_instances": Size,
    "ddp.gradient_reduce_div_fusion": bool,
    "ddp.megatron_fsdp_version": Annotated[int, Range(1, 2)],
    "ddp.expert_data_parallel_sharding_strategy": Sharding | None,
    "ddp.outer_dp_sharding_strategy": Literal["no_shard", "optim"],
    "ddp.expert_outer_dp_sharding_strategy": Sharding | None,
    "ddp.fsdp_all_gather_in_start_param_sync": bool,
    "ddp.megatron_fsdp_cuda_graph_mode": bool,
    "ddp.megatron_fsdp_use_decoupled_grad": bool,
    "ddp.megatron_fsdp_main_grads_dtype": DType | None,
    "ddp.megatron_fsdp_grad_comm_dtype": DType | None,
    "optimizer.apply_wd_to_qk_layernorm": bool,
    "optimizer.optimizer_cuda_graph": bool,
    "optimizer.store_param_remainders": bool,
    "optimizer.optimizer_cpu_offload": bool,
    "optimizer.optimizer_offload_fraction": Fraction,
    "optimizer.use_layer_wise_distributed_optimizer": bool,
    "optimizer.muon_momentum": Fraction,
    "optimizer.muon_nesterov": bool,
    "optimizer.muon_num_ns_steps": Size,
    "optimizer.muon_coefficient_type": Literal["simple", "quintic", "polar_express", "cans", "aol", "deepseekv4"],
    "optimizer.muon_fp32_matmul_prec": Literal["medium", "high", "highest"],
    "optimizer.muon_scale_mode": Literal["spectral", "shape_scaling", "unit_rms_norm"],
    "optimizer.muon_extra_scale_factor": NonNegative,
    "optimizer.muon_tp_mode": Literal["blockwise", "duplicated", "distributed", "auto", "layer_sharded"],
    "optimizer.muon_split_qkv": bool,
    "optimizer.muon_scalar_optimizer": Literal["adam", "lion"],
}
"""Keys that recipes and rules use, with the values that each takes. A config holds one only once it is set."""


def keys_of(**names: str) -> tuple[str, ...]:
    """Dotted keys, from the names in each section."""
    return tuple(f"{section}.{name}" for section, text in names.items() for name in text.split())


PASSED_ON = frozenset(
    keys_of(
        model="""
        gtp_weight_remat_size expert_gtp_weight_remat_size gtp_expert_remat_nccl_ub tensor_parallel_num_sequence_shards
        tp_comm_bulk_dgrad tp_comm_overlap_ag tp_comm_overlap_rs tp_comm_overlap_rs_dgrad tp_comm_overlap_disable_qkv
        tp_comm_overlap_disable_fc1 symmetric_ar_type clone_scatter_output_in_embedding
        pipeline_model_parallel_comm_backend variable_seq_lengths use_ring_exchange_p2p
        overlap_p2p_comm_warmup_flush defer_embedding_wgrad_compute wgrad_deferral_limit
        hierarchical_context_parallel_sizes linear_cp_mode
        perform_initialization use_cpu_initialization embedding_init_method_std enable_autocast autocast_dtype
        use_mup mup_base_hidden_size mup_embedding_mult mup_output_mult mup_base_head_dim mup_attn_scale_power
        flash_attention_version softmax_scale attn_logit_softcapping apply_query_key_layer_scaling rotary_interleaved
        no_rope_freq qk_l2_norm qk_clip qk_clip_alpha qk_clip_threshold log_max_attention_logit
        use_fused_mla_q_uproj use_fused_mla_kv_rope_quant
        fp32_residual_connection rmsnorm_impl gdn_pre_gated_delta_rule_fusion gdn_gated_output_norm_fusion
        activation_func_fp8_input_store activation_func_tanh_clamp_scale activation_func_tanh_clamp_scale_linear
        use_te_activation_func use_grouped_gemm_for_dense_mlp mlp_chunks_for_training
        mtp_ce_loss_weight mtp_kl_loss_weight mtp_kd_logit_temperature mtp_kd_loss_scale keep_mtp_in_bf16 mtp_hsm
        mtp_normalize_loss_by_main_tokens mtp_detach_heads mtp_loss_early_backward mtp_standalone
        fp8_margin fp8_recipe_attrs fp4_recipe_attrs fp8_multi_head_attention cross_entropy_mxfp8_grad
        disable_parameter_transpose_cache
        use_grouped_gemm_for_shared_expert moe_shared_expert_glu_interleave_size
        moe_router_skip_muon
        moe_shortcut_connection moe_shortcut_post_norm moe_shortcut_disable_mtp moe_shortcut_parallel
        moe_single_grouped_weight moe_single_grouped_bias
        moe_router_topk_limited_devices moe_router_padding_for_fp8 moe_router_bias_update_rate moe_router_force_biased
        moe_z_loss_coeff moe_input_jitter_eps moe_token_drop_policy
        moe_apply_probs_on_input moe_use_norm_before_up_proj moe_virtual_expert_load_balance moe_ep_invariant_combine
        moe_hybridep_pad_uneven_dispatch_inputs moe_hybridep_num_blocks_permute moe_hybridep_num_blocks_unpermute
        moe_hybridep_routing_map_mode moe_ncclep_zero_copy moe_paged_stash_page_size
        overlap_dispatch_backward_with_experts_wgrad ep_overlap_early_attn_memory_release
        mhc_init_gating_factor mhc_keep_mappings_in_fp32 mhc_learned_output_contract mhc_fused_backend csa_dense_mode
        mamba_training_ssm_states_dtype use_mamba_mem_eff_path
        distribute_saved_activations residual_stream_recompute_num_layers
        cpu_offloading_activations cpu_offloading_weights cpu_offloading_double_buffering
        cpu_offloading_retain_pinned_cpu_buffers delta_offload_bytes_across_pp_ranks activation_offload_fraction
        fine_grained_offloading_buffer_size_gib
        cuda_graph_use_single_mempool cuda_graph_retain_backward_graph cuda_graph_pair_hybrid_layers
        heterogeneous_block_specs test_mode config_logger_dir
        """,
        ddp="""
        expert_num_distributed_optimizer_instances check_for_large_grads pad_buckets_for_high_nccl_busbw
        reduce_scatter_with_fp32_accumulation gtp_remat_reduce_scatter_with_fp32_accumulation grad_buffer_offload
        param_name_patterns_for_fp32_local_accumulation disable_symmetric_registration overlap_outer_communication
        keep_fp8_transpose_cache fsdp_db_use_persist_buf_on_alloc_fail megatron_fsdp_main_params_dtype
        megatron_fsdp_enable_fine_grained_param_gather megatron_fsdp_padded_shards hfsdp_param_gather_overlap
        megatron_fsdp_max_pool_double_buffer
        """,
        optimizer="""
        decoupled_lr decoupled_min_lr rmsnorm_weight_decay_mult embedding_min_norm loss_scale
        decoupled_weight_decay sgd_momentum grad_norm_skip_threshold log_num_zeros_in_grad config_logger_dir
        use_torch_optimizer_for_cpu_offload overlap_cpu_optimizer_d2h_h2d pin_cpu_grads pin_cpu_params
        muon_split_qkv_per_head muon_split_mla_qkv muon_use_syrk muon_ns_batch_size muon_concurrent_groups
        dsa_indexer_clip_grad
        """,
    )
)
"""Megatron-Core acts on these. Only it can say whether they go with the rest, and no prediction allows for them."""


class Ignored(NamedTuple):
    """Why nothing acts on a key, and whether its user would expect another model or other training from it."""

    why: str
    matters: bool


_REFUSED = {
    "only Megatron-LM's own training loop freezes the base model": keys_of(model="freeze_base_model_for_mtp"),
    "every sample has model.seq_length tokens": keys_of(model="dynamic_context_parallel"),
    "each layer's ratio is its symbol in model.hybrid_layer_pattern: W for 0, C for 4, H for 128": keys_of(
        model="csa_compress_ratios"
    ),
    "Megatron-Core 0.21 never reads it": keys_of(model="apply_residual_connection_post_layernorm"),
    "Megatron-Core 0.21 never reads it; tokens are dropped by model.moe_expert_capacity_factor": keys_of(
        model="moe_token_dropping"
    ),
    "Transformer Engine 2 always computes weight gradients in the recipe's precision": keys_of(model="fp8_wgrad"),
    "latent attention takes its norms' epsilon from model.layernorm_epsilon": keys_of(
        model="attention_latent_norm_epsilon"
    ),
    "latent attention does not read it; model.quant_recipe keeps modules in BF16": keys_of(
        model="mla_proj_use_quantization"
    ),
    "Megatron-Core computes it from model.hidden_size and model.mup_base_hidden_size": keys_of(model="mup_width_mult"),
    "router losses are logged as means over the layers": keys_of(model="moe_per_layer_logging"),
    "only Megatron-LM's own start-up applies it": keys_of(
        model="batch_invariant_mode disable_bf16_reduced_precision_matmul"
    ),
    "the models recompute the same layers in every microbatch": keys_of(
        model="num_microbatches_with_partial_activation_checkpoints"
    ),
    "layers are built from Transformer Engine, not from Kitchen": keys_of(model="use_kitchen use_kitchen_attention"),
    "it is for custom quantization recipes, which are not supported": keys_of(
        model="fp8_quantizer_factory fp4_quantizer_factory"
    ),
    "it is for inference and reinforcement learning": keys_of(
        model="moe_enable_routing_replay moe_training_matches_inference cache_mla_latents"
    ),
}
_HARMLESS = {
    "it is for adaptive Muon, SOAP or Lion, which are not supported": keys_of(
        optimizer="""
        lion_beta1 lion_beta2 soap_shampoo_beta soap_use_kl_shampoo adaptive_muon_moment2_method adaptive_muon_beta2
        adaptive_muon_eps
        """,
    ),
    "it is for FP16's dynamic loss scaling, and FP16 is not supported": keys_of(
        optimizer="initial_loss_scale min_loss_scale loss_scale_window hysteresis"
    ),
    "it applies only to inference": keys_of(
        model="""
        inference_rng_tracker inference_sampling_seed inference_grouped_gemm_backend inference_moe_router_backend
        inference_moe_disable_fused_quant_kernels inference_flashinfer_mxfp8_token_capacity inference_moe_nvfp4_recipe
        inference_moe_token_dispatcher_type inference_fuse_tp_communication inference_disable_triton_nvls_kernels
        use_inference_optimized_layers nccl_all_reduce_for_prefill flash_decode mlp_chunks_for_prefill
        """
    ),
    "it is for kinds of sparse or linear attention that are not built here": keys_of(
        model="""
        dsa_indexer_mode dsa_indexer_topk_freq
        dsa_indexer_skip_topk_offset dsa_fwd_use_dense_attn dsa_reset_indexer_on_load
        dsa_indexer_rope_interleaved dsa_indexer_rotate_activation
        dsa_indexer_scoring_relu dsa_indexer_qk_proj_use_quantization dsa_indexer_k_norm_epsilon dsa_indexer_kpool
        dsa_indexer_k_norm_fp32 dsa_indexer_weights_proj_use_quantization dsa_indexer_weights_proj_output_dtype
        dsa_indexer_kpool_use_quantization dsa_indexer_kpool_always_select_tail
        gdn_conv_pad_alignment gdp_num_householder gdp_g_clamp_value gdp_cutedsl_kernel
        gdp_num_chunk_states_to_recompute
        """,
    ),
    "it is for samples of varying length, which are not supported": keys_of(
        model="max_seq_length_per_sample min_dynamic_context_parallel_size"
    ),
    "it is for batch-invariant mode, which is not supported": keys_of(
        model="batch_invariant_backend batch_invariant_collective batch_invariant_peer_tp_size"
    ),
    "it is for quantile balancing, which is not supported": keys_of(
        model="""moe_router_quantile_balancing_ema moe_router_quantile_balancing_estimation_scope
        moe_router_qb_num_bins"""
    ),
    "it is for multimodal rotary embeddings, which are not supported": keys_of(model="mrope_section"),
    "it is for Kitchen, which is not supported": keys_of(model="kitchen_attention_backend"),
    "Transformer Engine 2 no longer reads it": keys_of(
        model="fp8_interval tp_comm_split_ag tp_comm_atomic_ag tp_comm_split_rs tp_comm_atomic_rs"
    ),
    "it is for Apex's norms, which neither backend uses": keys_of(model="memory_efficient_layer_norm"),
    "timers never wait at a barrier here": keys_of(model="barrier_with_L1_time", optimizer="barrier_with_L1_time"),
}

IGNORED = {
    key: Ignored(why, table is _REFUSED)
    for table in (_REFUSED, _HARMLESS)
    for why, keys in table.items()
    for key in keys
}
"""A config can hold these, so that one that was saved opens. `check` refuses those that matter, and warns of others."""
