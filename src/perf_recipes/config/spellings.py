"""Keys that are not fields: other spellings of a field, and keys that are refused because nothing would act on them."""

_OTHER_SPELLINGS: dict[str, tuple[str, ...]] = {
    "model.seq_length": ("dataset.seq_length", "dataset.sequence_length"),
    "model.make_vocab_size_divisible_by": ("tokenizer.make_vocab_size_divisible_by",),
    "train.eval_interval": ("validation.eval_interval",),
    "train.eval_iters": ("validation.eval_iters",),
    "ddp.use_megatron_fsdp": ("dist.use_megatron_fsdp",),
    "model.cuda_graph_modules": ("model.cuda_graph_scope",),
    "model.use_te_rng_tracker": ("rng.te_rng_tracker",),
    "model.moe_flex_dispatcher_num_sms": ("model.moe_hybridep_num_sms", "model.moe_deepep_num_sms"),
    "model.overlap_p2p_comm": ("comm_overlap.overlap_p2p_comm",),
    "model.batch_p2p_comm": ("comm_overlap.batch_p2p_comm",),
    "model.gtp_remat_nccl_ub": ("dist.gtp_remat_nccl_ub_collectives",),
    "model.fp8_amax_compute_algo": ("mixed_precision.fp8_amax_compute_algo",),
    "model.fp8_amax_history_len": ("mixed_precision.fp8_amax_history_len",),
    "mixed_precision.bf16": ("model.bf16", "optimizer.bf16"),
    "mixed_precision.fp8": ("model.fp8",),
    "mixed_precision.fp8_recipe": ("model.fp8_recipe", "optimizer.fp8_recipe"),
    "mixed_precision.fp8_param_gather": (
        "mixed_precision.fp8_param",
        "model.fp8_param",
        "model.fp8_param_gather",
        "ddp.fp8_param_gather",
    ),
    "mixed_precision.fp8_dot_product_attention": ("model.fp8_dot_product_attention",),
    "mixed_precision.fp4": ("model.fp4",),
    "mixed_precision.fp4_recipe": ("model.fp4_recipe",),
    "mixed_precision.fp4_param_gather": ("mixed_precision.fp4_param", "model.fp4_param", "ddp.fp4_param_gather"),
    "mixed_precision.reuse_grad_buf_for_mxfp8_param_ag": (
        "ddp.reuse_grad_buf_for_mxfp8_param_ag",
        "optimizer.reuse_grad_buf_for_mxfp8_param_ag",
    ),
    "mixed_precision.first_last_layers_bf16": ("model.first_last_layers_bf16",),
    "mixed_precision.num_layers_at_start_in_bf16": ("model.num_layers_at_start_in_bf16",),
    "mixed_precision.num_layers_at_end_in_bf16": ("model.num_layers_at_end_in_bf16",),
    "comm_overlap.tp_comm_overlap": ("model.tp_comm_overlap",),
    "comm_overlap.overlap_moe_expert_parallel_comm": ("model.overlap_moe_expert_parallel_comm",),
    "comm_overlap.delay_wgrad_compute": ("model.delay_wgrad_compute", "ddp.delay_wgrad_compute"),
    "comm_overlap.overlap_grad_reduce": ("ddp.overlap_grad_reduce",),
    "comm_overlap.overlap_param_gather": ("ddp.overlap_param_gather", "optimizer.overlap_param_gather"),
    "ddp.align_param_gather": ("comm_overlap.align_param_gather",),
    "ddp.bucket_size": ("comm_overlap.bucket_size",),
    "ddp.grad_reduce_in_fp32": ("mixed_precision.grad_reduce_in_fp32",),
    "optimizer.use_distributed_optimizer": ("ddp.use_distributed_optimizer",),
    "optimizer.overlap_param_gather_with_optimizer_step": ("comm_overlap.overlap_param_gather_with_optimizer_step",),
}

DTYPE_KEYS = (
    "mixed_precision.params_dtype",
    "mixed_precision.pipeline_dtype",
    "model.params_dtype",
    "model.pipeline_dtype",
    "optimizer.params_dtype",
)
"""Spellings of `mixed_precision.bf16` whose value is "bfloat16" or "float32"."""

ALIASES: dict[str, str] = {
    **{alias: field for field, aliases in _OTHER_SPELLINGS.items() for alias in aliases},
    **dict.fromkeys(DTYPE_KEYS, "mixed_precision.bf16"),
}
"""Each other spelling, and the field that it leads to."""

_REFUSED: dict[str, tuple[str, ...]] = {
    "batches are made in the training process, with no data loader or attention mask. Remove it": (
        "dataset.num_workers",
        "dataset.mmap_bin_files",
        "dataset.defer_npy_index_mmap",
        "dataset.fast_cache_load",
        "dataset.create_attention_mask",
        "dataset.skip_getting_attention_mask_from_dataset",
    ),
    "a run that resumes takes all of its state. For the weights alone, set checkpoint.pretrained_checkpoint": (
        "checkpoint.load_optim",
        "checkpoint.load_rng",
        "checkpoint.finetune",
    ),
    "a checkpoint always holds all that resuming needs. For the weights alone, use `perf-recipes export`": (
        "checkpoint.save_optim",
        "checkpoint.save_rng",
    ),
    "the batch rises evenly here. Set train.rampup_batch_size=[FIRST,INCREMENT,SAMPLES], or resume with another -gb": (
        "train.step_batch_size_schedule",
    ),
    "every run writes its config to config.yaml in its directory. For a copy, give --save_config_filepath": (
        "logger.save_config_filepath",
    ),
    "one blend, dataset.paths, serves every split. Use --data indexed --dataset_paths PREFIX, with dataset.split": (
        "dataset.blend_per_split",
    ),
    "the model decides the vocabulary. Set model.vocab_size to your tokenizer's size": (
        "tokenizer.vocab_size",
        "tokenizer.use_tokenizer_vocab_size",
    ),
    "the model decides the padding. Set model.should_pad_vocab": ("tokenizer.pad_vocab_size",),
    "garbage is collected only every train.manual_gc_interval steps. Remove it": ("train.manual_gc_eval",),
    "Megatron-Core reads it from the DDP config. Set ddp.average_in_collective": ("model.average_in_collective",),
    "Megatron-Core reads it from the DDP config. Set ddp.bucket_size": ("optimizer.bucket_size",),
    "it is on when there are collectives to register. List them in model.gtp_remat_nccl_ub": (
        "dist.gtp_remat_nccl_ub",
    ),
    "only Megatron-LM's own training loop reads it. Remove it": (
        "train.check_optimizer_step_success",
        "train.skip_sync_grad_norm_across_mp",
    ),
    "mock samples take their sizes from the model. Set model.vocab_size or model.cuda_graph_thd_max_packed_sequences": (
        "dataset.vocab_size",
        "dataset.metadata_capacity",
    ),
    "Megatron-Core 0.21 has no such field. Set optimizer.optimizer_cpu_offload": (
        "optimizer.offload_optimizer_states",
    ),
    "it applies only to inference. Remove it": ("model.moe_pad_experts_for_cuda_graph_inference",),
    "the backend chooses the layers. Use --backend nvidia or --backend portable": (
        "model.transformer_impl",
        "model.transformer_layer_spec",
    ),
    "FP16 is not supported. Remove it to train in BF16, or set mixed_precision.bf16=false for FP32": (
        "mixed_precision.fp16",
        "model.fp16",
        "optimizer.fp16",
    ),
    "it is deprecated. Set model.cuda_graph_impl": ("model.enable_cuda_graph", "model.external_cuda_graph"),
    "it is deprecated. Set model.moe_flex_dispatcher_backend": ("model.moe_enable_deepep",),
    "it is deprecated. Set model.recompute_modules=[moe]": ("model.moe_layer_recompute",),
    "it is deprecated. Set ddp.use_megatron_fsdp": ("ddp.use_custom_fsdp",),
}

REFUSED: dict[str, str] = {key: reason for reason, keys in _REFUSED.items() for key in keys}
"""Keys of Megatron-Bridge or Megatron-Core that a config cannot hold: why, and what to do in their place."""
