"""The settings that go with a feature that the user turned on or off."""

from perf_recipes.config.optimizers import LAYER_WISE, is_layer_wise, uses_muon
from perf_recipes.resolve.conflicts.muon import MUON_UNDER_FSDP
from perf_recipes.resolve.resolution import Resolution
from perf_recipes.tuning import precision_of

_NO_FULL_RECOMPUTE = {"model.recompute_method": None, "model.recompute_num_layers": None}

# For each key: what follows when it is changed to a true value, and when to a false one.
_COMPANIONS: dict[str, tuple[dict[str, object], dict[str, object]]] = {
    "ddp.use_megatron_fsdp": (
        {
            "ddp.data_parallel_sharding_strategy": "optim_grads_params",
            "ddp.average_in_collective": False,
            "model.init_model_with_meta_device": True,
            "model.gradient_accumulation_fusion": True,
        },
        {
            "ddp.data_parallel_sharding_strategy": "no_shard",
            "ddp.fsdp_double_buffer": False,
            "ddp.fsdp_manual_registration": False,
            "model.init_model_with_meta_device": False,
        },
    ),
    "dataset.eod_mask_loss": ({"model.calculate_per_token_loss": True}, {}),
    "ddp.nccl_ub": ({"ddp.average_in_collective": False}, {"ddp.fsdp_manual_registration": False}),
    "comm_overlap.overlap_moe_expert_parallel_comm": ({"comm_overlap.delay_wgrad_compute": True}, {}),
    "model.recompute_num_layers": ({"model.recompute_granularity": "full"}, {"model.recompute_granularity": None}),
    "model.recompute_modules": ({"model.recompute_granularity": "selective"}, {}),
    "model.cpu_offloading_num_layers": ({"model.cpu_offloading": True}, {"model.cpu_offloading": False}),
    "model.offload_modules": ({"model.fine_grained_activation_offloading": True}, {}),
    # Only the fused kernel reads interleaved rows. Any other would run the activation unfused.
    "model.use_transformer_engine_op_fuser": ({}, {"model.moe_mlp_glu_interleave_size": None}),
    "model.moe_flex_dispatcher_backend": (
        {"model.moe_token_dispatcher_type": "flex"},
        {"model.moe_token_dispatcher_type": "alltoall"},
    ),
}


def follow_data(resolution: Resolution) -> None:
    """Paths choose the kind of data, and the reverse."""
    cfg = resolution.config
    if resolution.is_typed("dataset.kind") and cfg.dataset.kind == "mock":
        resolution.adapt("dataset.paths", [], "follows dataset.kind")
    if resolution.changed("dataset.paths"):
        resolution.adapt("dataset.weights", None, "follows dataset.paths")
        if cfg.dataset.paths and cfg.dataset.kind == "mock":
            resolution.adapt("dataset.kind", "indexed" if cfg.dataset.weights else "text", "follows dataset.paths")


def follow_typed_features(resolution: Resolution) -> None:
    """Apply each changed feature's companions. `settle_conflicts` then turns off what cannot run."""
    cfg = resolution.config
    _follow_optimizer(resolution)
    for key, (when_on, when_off) in _COMPANIONS.items():
        if resolution.changed(key):
            for companion, value in (when_on if cfg.get(key) else when_off).items():
                resolution.adapt(companion, value, f"follows {key}")
    if resolution.changed("ddp.nccl_ub", "ddp.use_megatron_fsdp") and cfg.ddp.nccl_ub and cfg.ddp.use_megatron_fsdp:
        resolution.adapt("ddp.fsdp_manual_registration", True, "follows ddp.nccl_ub")
    if resolution.changed("model.moe_flex_dispatcher_backend"):
        grouped = cfg.model.moe_flex_dispatcher_backend == "ncclep"
        resolution.adapt("model.moe_use_grouped_tensor", grouped, "follows model.moe_flex_dispatcher_backend")
    _follow_recompute(resolution)
    _follow_graphs(resolution)
    wants_precision_aware = precision_of(cfg) == "bf16" and cfg.optimizer.optimizer == "adam"
    if wants_precision_aware and cfg.target.backend != "portable" and not resolution.saved:
        why = "the default for BF16 with Adam on the NVIDIA backend"
        resolution.adapt("optimizer.use_precision_aware_optimizer", True, why)


def _follow_optimizer(resolution: Resolution) -> None:
    """Sharding has a switch for any optimizer and one for Muon alone, and lasts through a change of optimizer."""
    cfg, kind, distributed = resolution.config, "optimizer.optimizer", "optimizer.use_distributed_optimizer"
    if not uses_muon(cfg):
        if is_layer_wise(resolution.original) and cfg.optimizer.optimizer == "adam":
            resolution.adapt(distributed, True, f"follows {kind}")
        return
    for key, other in ((distributed, LAYER_WISE), (LAYER_WISE, distributed)):
        if resolution.is_typed(key) and not cfg.get(key):
            resolution.adapt(other, False, f"follows {key}")
    if not cfg.mixed_precision.bf16 and resolution.changed("mixed_precision.bf16", kind):
        resolution.adapt("optimizer.muon_fp32_matmul_prec", "highest", "follows mixed_precision.bf16")
    if cfg.ddp.use_megatron_fsdp and resolution.adapt("ddp.use_megatron_fsdp", False, MUON_UNDER_FSDP):
        resolution.adapt(distributed, True, f"follows {kind}")


def _follow_recompute(resolution: Resolution) -> None:
    model = resolution.config.model
    if not resolution.changed("model.recompute_granularity"):
        return
    follows: dict[str, object] = dict(_NO_FULL_RECOMPUTE)
    if model.recompute_granularity == "full":  # A given number of layers on each stage, or else every layer.
        method = "block" if model.recompute_num_layers else "uniform"
        follows = {"model.recompute_method": method, "model.recompute_num_layers": model.recompute_num_layers or 1}
    if model.recompute_granularity != "selective":
        follows["model.recompute_modules"] = None
    for key, value in follows.items():
        resolution.adapt(key, value, "follows model.recompute_granularity")


def _follow_graphs(resolution: Resolution) -> None:
    model, impl = resolution.config.model, "model.cuda_graph_impl"
    if model.cuda_graph_modules == ["full_iteration"]:
        resolution.adapt(impl, "full_iteration", "follows model.cuda_graph_modules")
        if model.cuda_graph_impl in ("local", "full_iteration"):
            model.update(cuda_graph_impl="full_iteration", cuda_graph_modules=[])
            if scope := resolution.typed.get("model.cuda_graph_modules"):
                resolution.typed.setdefault(impl, scope)
            resolution.notes.append(f"The CUDA graph scope full_iteration is read as {impl}=full_iteration.")
    if resolution.changed(impl):
        resolution.adapt("model.use_te_rng_tracker", model.cuda_graph_impl != "none", f"follows {impl}")
