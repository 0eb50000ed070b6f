"""The optimizer, and the DDP or Megatron-FSDP wrapper that feeds it."""

from collections.abc import Iterator

from perf_recipes.config import ConfigContainer
from perf_recipes.config.arithmetic import PP, VP, is_interleaved, weight_shards
from perf_recipes.resolve.conflicts.conflict import (
    BF16,
    FP4,
    FP8,
    FSDP,
    GATHER_OVERLAP,
    GRAPHS,
    REUSE_GRAD_BUFFER,
    STEP_OVERLAP,
    Conflict,
    needs,
)
from perf_recipes.resolve.shape import WEIGHT_SHARDS

_PRECISION_AWARE = "optimizer.use_precision_aware_optimizer"
_DISTRIBUTED = "optimizer.use_distributed_optimizer"
_REDUCE_OVERLAP = "comm_overlap.overlap_grad_reduce"
_ON_HOST = "optimizer.optimizer_cpu_offload"


def conflicts(cfg: ConfigContainer) -> Iterator[Conflict]:
    """The optimizer's kind and Megatron-FSDP come first, since they decide whether there is a distributed optimizer."""
    if cfg.optimizer.optimizer != "adam" and not cfg.get(_PRECISION_AWARE):  # which has a rule of its own
        for key in (FSDP, _DISTRIBUTED):
            yield from needs(cfg, "sharded-adam", key, False, "only Adam's state is sharded", "optimizer.optimizer")
    yield from _fsdp(cfg)
    yield from _state(cfg)
    yield from _collectives(cfg)


def _fsdp(cfg: ConfigContainer) -> Iterator[Conflict]:
    """Mostly what Megatron-LM's own entry point sets, without a word, once Megatron-FSDP is on."""
    ddp, version = cfg.ddp, cfg.get("ddp.megatron_fsdp_version")
    met, why = ddp.use_megatron_fsdp and ddp.nccl_ub and version == 1, "it registers Megatron-FSDP 1's user buffers"
    yield from needs(cfg, "fsdp-registration", "ddp.fsdp_manual_registration", met, why, FSDP, "ddp.nccl_ub")
    if not ddp.use_megatron_fsdp:
        return
    graphs = cfg.model.cuda_graph_impl
    if version == 1 and cfg.model.pipeline_model_parallel_size > 1:
        yield Conflict("fsdp-pipeline", "Megatron-FSDP's device mesh has no pipeline", {FSDP: False}, (PP,))
    if graphs == "transformer_engine":
        why = "layers cannot be captured with Megatron-FSDP's hooks on them"
        yield Conflict("fsdp-layer-graphs", why, {GRAPHS: "none", FSDP: False})
    required: dict[str, object] = {REUSE_GRAD_BUFFER: False, "ddp.megatron_fsdp_cuda_graph_mode": graphs != "none"}
    if version == 1:
        required |= {_DISTRIBUTED: True, "ddp.megatron_fsdp_use_decoupled_grad": cfg.get(_PRECISION_AWARE)}
        if graphs == "full_iteration":
            required["ddp.fsdp_all_gather_in_start_param_sync"] = False
    else:
        off = (_REDUCE_OVERLAP, GATHER_OVERLAP, _DISTRIBUTED, "ddp.fsdp_all_gather_in_start_param_sync")
        required |= dict.fromkeys(
            (*off, "model.gradient_accumulation_fusion", "model.deallocate_pipeline_outputs"), False
        )
    if ddp.grad_reduce_in_fp32:
        required["ddp.megatron_fsdp_main_grads_dtype"] = "float32"
        if cfg.get(key := "ddp.megatron_fsdp_grad_comm_dtype"):
            required[key] = "float32"
    for key, value in required.items():
        if cfg.get(key) != value:
            yield Conflict("fsdp-settings", "Megatron-FSDP needs it with these settings", {key: value}, (FSDP,))
    strategy, why = "ddp.data_parallel_sharding_strategy", "only sharded weights are built from the meta device"
    yield from needs(
        cfg, "fsdp-meta-device", "model.init_model_with_meta_device", cfg.get(strategy) != "no_shard", why, strategy
    )
    for key in ("model.moe_single_grouped_weight", "model.moe_single_grouped_bias"):
        yield from needs(cfg, "fsdp-grouped-weights", key, False, "Megatron-FSDP cannot shard a grouped tensor", FSDP)


def _state(cfg: ConfigContainer) -> Iterator[Conflict]:
    optimizer, precision = cfg.optimizer, cfg.mixed_precision
    sharded = optimizer.use_distributed_optimizer or cfg.ddp.use_megatron_fsdp
    for key in (GATHER_OVERLAP, _PRECISION_AWARE, f"{FP8}_param_gather", f"{FP4}_param_gather"):
        yield from needs(
            cfg, "needs-distributed-optimizer", key, sharded, "it needs the distributed optimizer", _DISTRIBUTED
        )
    yield from needs(
        cfg,
        "precision-aware-adam",
        _PRECISION_AWARE,
        optimizer.optimizer == "adam",
        "it is for Adam",
        "optimizer.optimizer",
    )
    yield from needs(cfg, "precision-aware-bf16", _PRECISION_AWARE, precision.bf16, "it is for BF16 weights", BF16)
    for state in ("main_params", "main_grads", "exp_avg", "exp_avg_sq"):
        if cfg.get(key := f"optimizer.{state}_dtype") != "float32" and not optimizer.use_precision_aware_optimizer:
            why = "only the precision-aware optimizer keeps narrower state"
            yield Conflict("narrow-optimizer-state", why, {key: "float32", _PRECISION_AWARE: True})
    if cfg.get(graph := "optimizer.optimizer_cuda_graph") and optimizer.use_precision_aware_optimizer:
        why = "a captured Adam step needs whole FP32 main weights"
        yield from needs(cfg, "optimizer-graph", "optimizer.store_param_remainders", False, why, graph)
    if cfg.get(_ON_HOST):
        if not optimizer.use_precision_aware_optimizer:
            yield Conflict(
                "optimizer-offload",
                "it runs inside the precision-aware optimizer",
                {_ON_HOST: False, _PRECISION_AWARE: True},
            )
        met, why = precision.fp8_recipe == "delayed", "the host's optimizer cannot write these FP8 weights"
        yield from needs(cfg, "optimizer-offload-fp8", f"{FP8}_param_gather", met, why, _ON_HOST)


def _collectives(cfg: ConfigContainer) -> Iterator[Conflict]:
    overlap = cfg.comm_overlap
    yield from needs(
        cfg, "step-overlap", STEP_OVERLAP, overlap.overlap_param_gather, "it needs gather overlap", GATHER_OVERLAP
    )
    yield from needs(
        cfg, "step-overlap-pipeline", STEP_OVERLAP, is_interleaved(cfg), "it needs an interleaved pipeline", VP
    )
    yield from needs(
        cfg,
        "step-overlap",
        STEP_OVERLAP,
        not cfg.get(REUSE_GRAD_BUFFER),
        "the gather would overwrite gradients",
        REUSE_GRAD_BUFFER,
    )
    average, per_token = "ddp.average_in_collective", "model.calculate_per_token_loss"
    yield from needs(
        cfg, "averaged-gradients", average, not cfg.get(per_token), "a per-token loss sums its gradients", per_token
    )
    yield from needs(
        cfg, "sharded-weights", average, weight_shards(cfg) == 1, "sharded weights sum their gradients", WEIGHT_SHARDS
    )
    if cfg.get("ddp.num_buckets") is not None and cfg.ddp.bucket_size is not None:
        yield Conflict(
            "bucket-size-or-count",
            "buckets are given a size or a number",
            {"ddp.bucket_size": None, "ddp.num_buckets": None},
        )
