"""What the portable backend does not have. An inherited value is switched off; one that the user set is refused."""

ONLY_IF_QUANTIZING: dict[str, dict[str, object]] = {
    "the portable backend does not quantize without --quantize": {
        "mixed_precision.fp8": None,
        "mixed_precision.fp4": None,
        "mixed_precision.first_last_layers_bf16": False,
        "model.fp8_output_proj": False,
        "model.quant_recipe": None,
    },
}
"""Like `NVIDIA_ONLY`, unless `target.quantize` is on."""

NVIDIA_ONLY: dict[str, dict[str, object]] = {
    "the portable backend does not quantize the weights that it stores and gathers": {
        "mixed_precision.fp8_param_gather": False,
        "mixed_precision.reuse_grad_buf_for_mxfp8_param_ag": False,
        "mixed_precision.fp4_param_gather": False,
    },
    "the portable backend does not quantize attention": {
        "mixed_precision.fp8_dot_product_attention": False,
        "model.fp8_multi_head_attention": False,
    },
    "the portable backend does not quantize by this setting": {
        "model.fp8_recipe_attrs": None,
        "model.fp4_recipe_attrs": None,
        "model.cross_entropy_mxfp8_grad": False,
        "model.moe_router_padding_for_quantization": False,
        "model.moe_router_padding_for_fp8": False,
    },
    "the portable backend has no CUDA graphs": {
        "model.cuda_graph_impl": "none",
        "model.cuda_graph_modules": [],
        "model.use_te_rng_tracker": False,
        "optimizer.optimizer_cuda_graph": False,
    },
    "the portable backend dispatches tokens by all-to-all": {
        "model.moe_flex_dispatcher_backend": None,
        "model.moe_flex_dispatcher_num_sms": None,
        "model.high_priority_a2a_comm_stream": False,
        "model.moe_expert_rank_capacity_factor": None,
        "model.moe_paged_stash": False,
        "model.moe_megakernel_backend": None,
    },
    "the portable backend does not use Transformer Engine's or Apex's kernels": {
        "model.attention_backend": "auto",
        "model.apply_rope_fusion": False,
        "model.masked_softmax_fusion": False,
        "model.persist_layer_norm": False,
        "model.gradient_accumulation_fusion": False,
        "model.cross_entropy_loss_fusion": False,
        "model.cross_entropy_fusion_impl": "native",
        "model.mla_down_proj_fusion": False,
        "model.use_fused_mhc": False,
        "model.fused_single_qkv_rope": False,
        "model.fused_residual_rmsnorm": False,
        "model.moe_permute_fusion": False,
        "model.moe_router_fusion": False,
        "model.moe_use_grouped_tensor": False,
        "model.moe_mlp_glu_interleave_size": None,
        "model.use_transformer_engine_op_fuser": False,
        "model.use_te_activation_func": False,
        "model.gdn_pre_gated_delta_rule_fusion": False,
        "model.gdn_gated_output_norm_fusion": False,
    },
    "the portable backend does not support this overlap": {
        "comm_overlap.tp_comm_overlap": False,
        "comm_overlap.delay_wgrad_compute": False,
    },
    "the portable backend uses PyTorch's Adam, with FP32 state": {
        "optimizer.use_precision_aware_optimizer": False,
        "optimizer.main_params_dtype": "float32",
        "optimizer.main_grads_dtype": "float32",
        "optimizer.exp_avg_dtype": "float32",
        "optimizer.exp_avg_sq_dtype": "float32",
    },
    "the portable backend supports only basic Megatron-FSDP 1, without NCCL user buffers": {
        "ddp.megatron_fsdp_version": 1,
        "ddp.fsdp_double_buffer": False,
        "ddp.fsdp_manual_registration": False,
        "ddp.suggested_communication_unit_size": None,
        "ddp.nccl_ub": False,
        "model.init_model_with_meta_device": False,
    },
    "the portable backend does not offload": {
        "model.cpu_offloading": False,
        "model.cpu_offloading_num_layers": 0,
        "model.fine_grained_activation_offloading": False,
        "optimizer.optimizer_cpu_offload": False,
    },
    "the portable backend does not support this setting": {
        "model.attn_logit_softcapping": None,
        "model.use_mamba_mem_eff_path": True,
        "model.mamba_kernel_backend": "triton",
        "model.defer_embedding_wgrad_compute": False,
        "model.tensor_parallel_num_weight_shards": None,
        "model.expert_tensor_parallel_num_weight_shards": None,
        "model.gtp_weight_remat_size": 1,
        "model.expert_gtp_weight_remat_size": 1,
        "ddp.num_distributed_optimizer_instances": 1,
        "model.gtp_remat_nccl_ub": None,
    },
    "the portable backend has no hierarchical context parallelism": {"model.hierarchical_context_parallel_sizes": None},
}
"""For each reason, the keys concerned and the only value that each can have."""
