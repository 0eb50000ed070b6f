"""What data parallelism and the optimizer cost, for a rank's dense and expert parameters."""

from collections.abc import Iterator
from typing import NamedTuple

from perf_recipes.config import ConfigContainer, arithmetic
from perf_recipes.plan.hardware import Hardware
from perf_recipes.plan.links import Links
from perf_recipes.plan.work import Work

_UPDATE_BYTES = 46
"""For one parameter: Adam reads and writes three FP32 values, and the gradient is copied, measured and clipped."""


class _Copies(NamedTuple):
    """Parameters that `size` ranks, `stride` apart, have in common; `shards` of them share one copy."""

    parameters: float
    size: int
    stride: int
    shards: int
    shards_weights: bool


def sharded_traffic(cfg: ConfigContainer, hardware: Hardware, dense: float, routed: float) -> Work:
    """For each microbatch, sharded weights are gathered for both passes, and sharded gradients scattered."""
    links, work = Links(cfg, hardware), Work()
    for copies in _copies(cfg, dense, routed):
        each = _gradient_bytes(cfg) + 2 * _weight_bytes(cfg) * copies.shards_weights
        work.add(links.ring("dp", copies.shards, copies.stride, copies.parameters * each / 3, 3))
    return work


def update_work(cfg: ConfigContainer, hardware: Hardware, dense: float, routed: float) -> Work:
    """Once a step: reducing the gradients, the optimizer, and gathering the new weights."""
    links, work = Links(cfg, hardware), Work()
    distributed = cfg.optimizer.use_distributed_optimizer or cfg.ddp.use_megatron_fsdp
    for parameters, size, stride, shards, shards_weights in _copies(cfg, dense, routed):
        own, others = parameters / shards, (size // shards, stride * shards)
        work.add(links.ring("reduce", *others, own * _gradient_bytes(cfg), 1 if distributed else 2))
        if distributed and shards_weights:
            work.add(links.ring("gather", *others, own * _weight_bytes(cfg)))
        elif distributed:
            work.add(links.ring("gather", size, stride, parameters * _weight_bytes(cfg)))
        updated = parameters / size if distributed else parameters
        requantized = 6 * bool(cfg.mixed_precision.fp8 or cfg.mixed_precision.fp4)
        work["optimizer"] += (updated * _UPDATE_BYTES + own * (2 * _gradient_bytes(cfg) + requantized)) / hardware.hbm
        if cfg.get("optimizer.optimizer_cpu_offload"):
            moved = updated * cfg.get("optimizer.optimizer_offload_fraction") * (4 + _weight_bytes(cfg))
            work["optimizer"] += moved / hardware.host_link
    return work


def _copies(cfg: ConfigContainer, dense: float, routed: float) -> Iterator[_Copies]:
    model, split = cfg.model, arithmetic.expert_tensor_parallel_size(cfg)
    replicas = arithmetic.data_parallel_size(cfg) * model.context_parallel_size
    expert_shards = (cfg.get("model.expert_tensor_parallel_num_weight_shards") or split) // split
    groups = (
        ("", dense, replicas, model.tensor_model_parallel_size, arithmetic.weight_shards(cfg)),
        (
            "expert_",
            routed,
            arithmetic.expert_data_parallel_size(cfg),
            split * model.expert_model_parallel_size,
            expert_shards,
        ),
    )
    for prefix, parameters, size, stride, shards in groups:
        if not parameters:
            continue
        size, shards, shards_weights = max(size, 1), max(shards, 1), True
        if cfg.ddp.use_megatron_fsdp:
            strategy = (
                cfg.get(f"ddp.{prefix}data_parallel_sharding_strategy") or cfg.ddp.data_parallel_sharding_strategy
            )
            within = max(size // cfg.get("ddp.num_distributed_optimizer_instances"), 1)
            shards, shards_weights = within if "grads" in strategy else 1, "params" in strategy
        yield _Copies(parameters, size, stride, shards, shards_weights)


def _gradient_bytes(cfg: ConfigContainer) -> int:
    return 2 if cfg.mixed_precision.bf16 and not cfg.ddp.grad_reduce_in_fp32 else 4


def _weight_bytes(cfg: ConfigContainer) -> float:
    """MXFP8 weights are gathered in BF16, and quantized on arrival."""
    precision = cfg.mixed_precision
    if precision.fp4 and precision.fp4_param_gather:
        return 0.5
    if precision.fp8 and precision.fp8_param_gather and precision.fp8_recipe != "mxfp8":
        return 1
    return 2 if precision.bf16 else 4
