"""Settings that cannot go together, and the ways out.

One list serves two ends. `settle_conflicts` takes a way out that changes only an inherited value. A conflict that
remains is between things that the user typed, and `perf_recipes.checks` reports it.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from perf_recipes.config import ConfigContainer
from perf_recipes.config.arithmetic import is_interleaved
from perf_recipes.resolve.portable import NVIDIA_ONLY
from perf_recipes.resolve.resolution import Resolution
from perf_recipes.resolve.shape import EP, PP, TP, VP

_SP = "model.sequence_parallel"
_TP_OVERLAP = "comm_overlap.tp_comm_overlap"
_COMBINED = "comm_overlap.overlap_moe_expert_parallel_comm"
_BF16 = "mixed_precision.bf16"
_FP8 = "mixed_precision.fp8"
_FP4 = "mixed_precision.fp4"
_PRECISION_AWARE = "optimizer.use_precision_aware_optimizer"
_DISTRIBUTED = "optimizer.use_distributed_optimizer"
_DISPATCHER = "model.moe_token_dispatcher_type"
_GRANULARITY = "model.recompute_granularity"
_GRAPHS = "model.cuda_graph_impl"


@dataclass(frozen=True, slots=True)
class Conflict:
    """Why some settings clash; the changes, best first, any one of which ends it; and the other keys involved."""

    why: str
    remedies: dict[str, object]
    causes: tuple[str, ...] = ()


def settle_conflicts(resolution: Resolution) -> None:
    """Change inherited values until none is in a conflict. A key changes at most once, so this ends."""
    settled: set[str] = set()
    while remedy := _next_remedy(resolution, settled):
        resolution.adapt(*remedy)
        settled.add(remedy[0])


def _next_remedy(resolution: Resolution, settled: set[str]) -> tuple[str, object, str] | None:
    for conflict in find_conflicts(resolution.config):
        for key, value in conflict.remedies.items():
            if key not in settled and not resolution.is_typed(key):
                return key, value, conflict.why
    return None


def find_conflicts(cfg: ConfigContainer) -> Iterator[Conflict]:
    """Every conflict in the config. The backend's come first, so that theirs is the reason given."""
    for topic in (_backend, _precision, _fsdp, _optimizer, _tensor_parallel, _pipeline, _experts, _memory, _graphs):
        yield from topic(cfg)


def _needs(cfg: ConfigContainer, key: str, met: object, why: str, *causes: str) -> Iterator[Conflict]:
    """The switch `key` must go off unless its requirement is `met`."""
    if cfg.get(key) and not met:
        yield Conflict(why, {key: False if cfg.get(key) is True else None}, causes)


def _backend(cfg: ConfigContainer) -> Iterator[Conflict]:
    if cfg.target.backend != "portable":
        return
    for why, settings in NVIDIA_ONLY.items():
        for key, value in settings.items():
            if cfg.get(key) != value:
                yield Conflict(why, {key: value}, ("target.backend",))
    if cfg.model.moe_token_dispatcher_type == "flex":
        yield Conflict("the portable backend exchanges tokens by all-to-all", {_DISPATCHER: "alltoall"})


def _precision(cfg: ConfigContainer) -> Iterator[Conflict]:
    precision = cfg.mixed_precision
    for key in (_FP8, _FP4):
        yield from _needs(cfg, key, precision.bf16, "quantized training starts from BF16 weights", _BF16)
    if precision.fp8 and precision.fp4:
        yield Conflict("matmuls are in FP8 or in FP4, not both", {_FP8: None, _FP4: None})
    yield from _needs(cfg, f"{_FP8}_param_gather", precision.fp8, "FP8 weights need FP8 training", _FP8)
    yield from _needs(cfg, f"{_FP4}_param_gather", precision.fp4, "FP4 weights need FP4 training", _FP4)
    for key in (f"{_FP8}_dot_product_attention", "model.quant_recipe"):
        yield from _needs(cfg, key, precision.fp8 or precision.fp4, "it needs FP8 or FP4 training", _FP8, _FP4)
    mxfp8 = precision.fp8 and precision.fp8_recipe == "mxfp8"
    yield from _needs(cfg, "model.fp8_output_proj", mxfp8, "it needs MXFP8", _FP8, f"{_FP8}_recipe")
    reuse, met = "mixed_precision.reuse_grad_buf_for_mxfp8_param_ag", mxfp8 and precision.fp8_param_gather
    yield from _needs(cfg, reuse, met, "it is for gathering MXFP8 weights", f"{_FP8}_recipe", f"{_FP8}_param_gather")


def _fsdp(cfg: ConfigContainer) -> Iterator[Conflict]:
    """What Megatron-LM's own entry point sets, without a word, once Megatron-FSDP is on."""
    if not cfg.ddp.use_megatron_fsdp:
        return
    graphs = cfg.model.cuda_graph_impl
    required: dict[str, object] = {
        "mixed_precision.reuse_grad_buf_for_mxfp8_param_ag": False,
        "ddp.megatron_fsdp_cuda_graph_mode": graphs != "none",
    }
    if cfg.get("ddp.megatron_fsdp_version") == 1:
        required |= {_DISTRIBUTED: True, "ddp.megatron_fsdp_use_decoupled_grad": cfg.get(_PRECISION_AWARE)}
        if graphs == "full_iteration":
            required["ddp.fsdp_all_gather_in_start_param_sync"] = False
    else:
        off = ("comm_overlap.overlap_grad_reduce", "comm_overlap.overlap_param_gather", _DISTRIBUTED)
        off_too = ("model.gradient_accumulation_fusion", "model.deallocate_pipeline_outputs")
        required |= dict.fromkeys((*off, *off_too, "ddp.fsdp_all_gather_in_start_param_sync"), False)
    for key, value in required.items():
        if cfg.get(key) != value:
            yield Conflict("Megatron-FSDP needs it with these settings", {key: value}, ("ddp.use_megatron_fsdp",))


def _optimizer(cfg: ConfigContainer) -> Iterator[Conflict]:
    optimizer = cfg.optimizer
    for key in ("comm_overlap.overlap_param_gather", _PRECISION_AWARE):
        yield from _needs(
            cfg, key, optimizer.use_distributed_optimizer, "it needs the distributed optimizer", _DISTRIBUTED
        )
    met = cfg.mixed_precision.bf16 and optimizer.optimizer == "adam"
    yield from _needs(cfg, _PRECISION_AWARE, met, "it is for Adam over BF16 weights", _BF16, "optimizer.optimizer")
    for state in ("main_params", "main_grads", "exp_avg", "exp_avg_sq"):
        if cfg.get(key := f"optimizer.{state}_dtype") != "float32" and not optimizer.use_precision_aware_optimizer:
            why = "only the precision-aware optimizer keeps narrower state"
            yield Conflict(why, {key: "float32", _PRECISION_AWARE: True})
    met = is_interleaved(cfg) and cfg.comm_overlap.overlap_param_gather
    why, key = (
        "it needs an interleaved pipeline and gather overlap",
        "optimizer.overlap_param_gather_with_optimizer_step",
    )
    yield from _needs(cfg, key, met, why, VP, "comm_overlap.overlap_param_gather")
    why, per_token = "a per-token loss sums its gradients", "model.calculate_per_token_loss"
    yield from _needs(cfg, "ddp.average_in_collective", not cfg.get(per_token), why, per_token)


def _tensor_parallel(cfg: ConfigContainer) -> Iterator[Conflict]:
    model = cfg.model
    split = model.tensor_model_parallel_size > 1
    yield from _needs(cfg, _SP, split, "sequence parallelism needs tensor parallelism", TP)
    if split and model.num_moe_experts and not model.sequence_parallel:
        yield Conflict("MoE layers under tensor parallelism need sequence parallelism", {_SP: True}, (TP,))
    if split and model.multi_latent_attention and cfg.target.backend == "portable" and not model.sequence_parallel:
        why = "the portable backend's latent attention under tensor parallelism needs sequence parallelism"
        yield Conflict(why, {_SP: True}, (TP,))
    yield from _needs(cfg, _TP_OVERLAP, model.sequence_parallel, "it overlaps sequence parallelism's collectives", _SP)
    met = not (model.hybrid_layer_pattern and model.mtp_num_layers)
    yield from _needs(cfg, _TP_OVERLAP, met, "a hybrid's MTP layers do not support it", "model.mtp_num_layers")
    mode = "model.deterministic_mode"
    for key in (_TP_OVERLAP, "model.cross_entropy_loss_fusion"):
        yield from _needs(cfg, key, not cfg.get(mode), "it is not deterministic", mode)


def _pipeline(cfg: ConfigContainer) -> Iterator[Conflict]:
    model = cfg.model
    yield from _needs(cfg, VP, model.pipeline_model_parallel_size > 1, "there is no pipeline to interleave", PP)
    yield from _needs(cfg, "model.overlap_p2p_comm", is_interleaved(cfg), "it needs an interleaved pipeline", VP)
    if model.overlap_p2p_comm and model.batch_p2p_comm:
        why = "sends and receives are overlapped or batched, not both"
        yield Conflict(why, {"model.batch_p2p_comm": False, "model.overlap_p2p_comm": False})


def _experts(cfg: ConfigContainer) -> Iterator[Conflict]:
    model = cfg.model
    for met, requirement, cause in (
        (model.expert_model_parallel_size > 1, "expert parallelism", EP),
        (model.pipeline_model_parallel_size == 1 or is_interleaved(cfg), "an interleaved pipeline, or none", VP),
        (cfg.mixed_precision.bf16, "BF16", _BF16),
        (model.hybrid_layer_pattern is None, "a transformer, not a hybrid", "model.hybrid_layer_pattern"),
        (model.moe_token_dispatcher_type != "allgather", "the alltoall or flex dispatcher", _DISPATCHER),
        ("moe" not in (model.recompute_modules or []), "MoE layers that are not recomputed", "model.recompute_modules"),
    ):
        yield from _needs(cfg, _COMBINED, met, f"combined 1F1B needs {requirement}", cause)
    if cfg.get(_COMBINED) and model.moe_shared_expert_overlap:
        why = "combined 1F1B schedules the shared experts itself"
        yield Conflict(why, {"model.moe_shared_expert_overlap": False, _COMBINED: False})
    yield from _needs(cfg, "comm_overlap.delay_wgrad_compute", cfg.get(_COMBINED), "it needs combined 1F1B", _COMBINED)
    backend, flex = "model.moe_flex_dispatcher_backend", model.moe_token_dispatcher_type == "flex"
    yield from _needs(cfg, backend, flex, "it is for the flex dispatcher", _DISPATCHER)
    if flex and model.moe_flex_dispatcher_backend is None:
        yield Conflict("the flex dispatcher needs a backend", {backend: "hybridep", _DISPATCHER: "alltoall"})


def _memory(cfg: ConfigContainer) -> Iterator[Conflict]:
    model = cfg.model
    for key in ("model.recompute_num_layers", "model.recompute_method"):
        yield from _needs(cfg, key, model.recompute_granularity == "full", "it is for full recompute", _GRANULARITY)
        if model.recompute_granularity == "full" and cfg.get(key) is None:
            yield Conflict(
                "full recompute needs it", {key: "uniform" if key.endswith("method") else 1}, (_GRANULARITY,)
            )
    selective = model.recompute_granularity == "selective"
    yield from _needs(cfg, "model.recompute_modules", selective, "it is for selective recompute", _GRANULARITY)
    for module, needed in (("mla_up_proj", "model.multi_latent_attention"), ("moe_act", "model.moe_grouped_gemm")):
        if module in (modules := model.recompute_modules or []) and not cfg.get(needed):
            others = [other for other in modules if other != module]
            yield Conflict(f"recomputing {module} needs {needed}", {"model.recompute_modules": others}, (needed,))
    offload = "model.cpu_offloading"
    yield from _needs(cfg, offload, model.pipeline_model_parallel_size == 1, "it does not work in a pipeline", PP)
    if model.cpu_offloading and model.recompute_granularity:
        yield Conflict("activations are offloaded or recomputed, not both", {offload: False, _GRANULARITY: None})
    if model.cpu_offloading_num_layers and not model.cpu_offloading:
        yield Conflict("offloading is off", {f"{offload}_num_layers": 0}, (offload,))


def _graphs(cfg: ConfigContainer) -> Iterator[Conflict]:
    model, modules = cfg.model, "model.cuda_graph_modules"
    if "full_iteration" in model.cuda_graph_modules:
        why = f"the full_iteration scope stands alone, with {_GRAPHS}=full_iteration"
        yield Conflict(
            why, {modules: [name for name in model.cuda_graph_modules if name != "full_iteration"]}, (_GRAPHS,)
        )
    elif model.cuda_graph_modules and model.cuda_graph_impl in ("none", "full_iteration"):
        yield Conflict("only per-layer graphs capture modules", {modules: [], _GRAPHS: "transformer_engine"})
    if model.cuda_graph_impl != "none" and not model.use_te_rng_tracker:
        yield Conflict("graphs need Transformer Engine's RNG tracker", {"model.use_te_rng_tracker": True}, (_GRAPHS,))
