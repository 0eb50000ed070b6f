"""The optimizer, and the gradient and weight collectives that feed it."""

from collections.abc import Iterator

from perf_recipes.config import ConfigContainer
from perf_recipes.config.arithmetic import VP, is_interleaved
from perf_recipes.config.optimizers import is_sharded
from perf_recipes.findings import Rule
from perf_recipes.resolve.conflicts import fsdp, muon
from perf_recipes.resolve.conflicts.conflict import (
    BF16,
    DISTRIBUTED_OPTIMIZER,
    FP4,
    FP8,
    FSDP,
    GATHER_OVERLAP,
    PRECISION_AWARE,
    REUSE_GRAD_BUFFER,
    STEP_OVERLAP,
    Conflict,
    requires,
)

SHARDED_ADAM = Rule("sharded-adam", "policy")
NEEDS_DISTRIBUTED_OPTIMIZER = Rule("needs-distributed-optimizer", "policy")
PARTIAL_SHARDING = Rule("partial-sharding", "impossible")
PRECISION_AWARE_ADAM = Rule("precision-aware-adam", "impossible")
PRECISION_AWARE_BF16 = Rule("precision-aware-bf16", "policy")
NARROW_OPTIMIZER_STATE = Rule("narrow-optimizer-state", "impossible")
OPTIMIZER_STATE_TYPE = Rule("optimizer-state-type", "impossible")
NARROW_GRADIENTS = Rule("narrow-gradients", "policy")
OPTIMIZER_GRAPH = Rule("optimizer-graph", "impossible")
OPTIMIZER_OFFLOAD = Rule("optimizer-offload", "impossible")
OPTIMIZER_OFFLOAD_FP8 = Rule("optimizer-offload-fp8", "policy")
GATHER_DURING_STEP = Rule("step-overlap", "impossible")
STEP_OVERLAP_PIPELINE = Rule("step-overlap-pipeline", "policy")
AVERAGED_GRADIENTS = Rule("averaged-gradients", "impossible")
BUCKET_SIZE_OR_COUNT = Rule("bucket-size-or-count", "impossible")

_KIND, _ON_HOST = "optimizer.optimizer", "optimizer.optimizer_cpu_offload"


def conflicts(cfg: ConfigContainer) -> Iterator[Conflict]:
    """The optimizer's kind and Megatron-FSDP come first, since they decide whether there is a distributed optimizer."""
    if cfg.optimizer.optimizer == "sgd" and not cfg.get(PRECISION_AWARE):  # which has a rule of its own
        for key in (FSDP, DISTRIBUTED_OPTIMIZER):
            yield from requires(
                cfg, SHARDED_ADAM, key, False, "sharding the optimizer's state requires Adam or Muon", _KIND
            )
    yield from muon.conflicts(cfg)
    yield from fsdp.conflicts(cfg)
    yield from _state(cfg)
    yield from _collectives(cfg)


def _state(cfg: ConfigContainer) -> Iterator[Conflict]:
    optimizer, precision = cfg.optimizer, cfg.mixed_precision
    sharded = is_sharded(cfg)
    for key, name in (
        (GATHER_OVERLAP, "overlapping the parameter gather"),
        (PRECISION_AWARE, "the precision-aware optimizer"),
        (f"{FP8}_param_gather", "gathering weights in FP8"),
        (f"{FP4}_param_gather", "gathering weights in FP4"),
    ):
        why = f"{name} requires the distributed optimizer"
        yield from requires(cfg, NEEDS_DISTRIBUTED_OPTIMIZER, key, sharded, why, DISTRIBUTED_OPTIMIZER)
    if cfg.get(key := "ddp.num_distributed_optimizer_instances") > 1 and not sharded:
        why = "several optimizer instances require the distributed optimizer"
        yield Conflict(PARTIAL_SHARDING, why, {key: 1}, (DISTRIBUTED_OPTIMIZER,))
    why = "the precision-aware optimizer requires Adam"
    yield from requires(cfg, PRECISION_AWARE_ADAM, PRECISION_AWARE, optimizer.optimizer == "adam", why, _KIND)
    why = "the precision-aware optimizer requires BF16 weights"
    yield from requires(cfg, PRECISION_AWARE_BF16, PRECISION_AWARE, precision.bf16, why, BF16)
    for state in ("main_params", "main_grads", "exp_avg", "exp_avg_sq"):
        if cfg.get(key := f"optimizer.{state}_dtype") != "float32" and not optimizer.use_precision_aware_optimizer:
            why = "optimizer state below FP32 requires the precision-aware optimizer"
            yield Conflict(NARROW_OPTIMIZER_STATE, why, {key: "float32", PRECISION_AWARE: True})
    if optimizer.use_precision_aware_optimizer and not cfg.get(_ON_HOST):
        yield from _state_types(cfg)
    if optimizer.main_grads_dtype != "float32" and cfg.ddp.grad_reduce_in_fp32:
        why = "reducing gradients in FP32 requires FP32 main gradients"
        yield Conflict(
            NARROW_GRADIENTS, why, {"ddp.grad_reduce_in_fp32": False, "optimizer.main_grads_dtype": "float32"}
        )
    if cfg.get(graph := "optimizer.optimizer_cuda_graph"):
        why = "a CUDA graph of the optimizer step requires whole FP32 main weights"
        met = not optimizer.use_precision_aware_optimizer
        yield from requires(cfg, OPTIMIZER_GRAPH, "optimizer.store_param_remainders", met, why, graph)
        why = "counting zeros reads a value on the host, which a CUDA graph of the optimizer step cannot"
        yield from requires(
            cfg, OPTIMIZER_GRAPH, graph, not cfg.get(key := "optimizer.log_num_zeros_in_grad"), why, key
        )
    if cfg.get(_ON_HOST):
        if not optimizer.use_precision_aware_optimizer:
            why = "offloading the optimizer requires the precision-aware optimizer"
            yield Conflict(OPTIMIZER_OFFLOAD, why, {_ON_HOST: False, PRECISION_AWARE: True})
        met, why = (
            precision.fp8_recipe == "delayed",
            "an offloaded optimizer writes FP8 weights only with delayed scaling",
        )
        yield from requires(cfg, OPTIMIZER_OFFLOAD_FP8, f"{FP8}_param_gather", met, why, _ON_HOST)


def _state_types(cfg: ConfigContainer) -> Iterator[Conflict]:
    """What Transformer Engine's Adam takes."""
    main, first, second = (f"optimizer.{state}_dtype" for state in ("main_params", "exp_avg", "exp_avg_sq"))
    rule, graph, gathered = OPTIMIZER_STATE_TYPE, "optimizer.optimizer_cuda_graph", f"{FP8}_param_gather"
    if cfg.get(main) not in ("float32", "float16"):
        yield Conflict(rule, "main weights must be float32 or float16", {main: "float32"})
    elif cfg.get(main) == "float16" and cfg.get(gathered) and cfg.mixed_precision.fp8_recipe != "delayed":
        yield Conflict(rule, "these FP8 weights require FP32 main weights", {gathered: False, main: "float32"})
    types = cfg.get(main), cfg.get(first), cfg.get(second)
    met = types[0] == "float32" and types[1:] in (("float32",) * 2, ("bfloat16",) * 2)
    why = "a CUDA graph of the optimizer step requires FP32 main weights, and both moments in FP32 or both in BF16"
    yield from requires(cfg, OPTIMIZER_GRAPH, graph, met, why, main, first, second)


def _collectives(cfg: ConfigContainer) -> Iterator[Conflict]:
    for rule, met, requirement, cause in (
        (GATHER_DURING_STEP, cfg.get(GATHER_OVERLAP), "requires overlap_param_gather", GATHER_OVERLAP),
        (STEP_OVERLAP_PIPELINE, is_interleaved(cfg), "requires an interleaved pipeline", VP),
        (GATHER_DURING_STEP, not cfg.get(REUSE_GRAD_BUFFER), "would overwrite the gradient buffer", REUSE_GRAD_BUFFER),
    ):
        yield from requires(cfg, rule, STEP_OVERLAP, met, f"gathering during the optimizer step {requirement}", cause)
    average, per_token = "ddp.average_in_collective", "model.calculate_per_token_loss"
    why = "a per-token loss requires gradients that are summed, not averaged"
    yield from requires(cfg, AVERAGED_GRADIENTS, average, not cfg.get(per_token), why, per_token)
    if cfg.get("ddp.num_buckets") is not None and cfg.ddp.bucket_size is not None:
        why = "gradient buckets are set by size or by number, not both"
        yield Conflict(BUCKET_SIZE_OR_COUNT, why, {"ddp.bucket_size": None, "ddp.num_buckets": None})
