"""What data parallelism and the optimizer cost, for a rank's dense and expert parameters."""

from perf_recipes.config import ConfigContainer
from perf_recipes.model.parallel import replicas
from perf_recipes.model.precision import MXFP8, gradient_format, matmul_format, parameter_format, plain_format
from perf_recipes.model.work import Collective, Work

_UPDATE_BYTES = 46
"""For one parameter: Adam reads and writes three FP32 values, and the gradient is copied, measured and clipped."""


def sharded_traffic(cfg: ConfigContainer, parameters: tuple[float, float]) -> Work:
    """For each microbatch, sharded weights are gathered for both passes, and sharded gradients scattered."""
    work = Work()
    for routed, count in ((routed, count) for routed, count in enumerate(parameters) if count):
        _, stride, weight_shards, gradient_shards, _ = replicas(cfg, routed=bool(routed))
        work[Collective("dp", "all_gather", weight_shards, stride, count * _gathered_bytes(cfg))] += 2
        work[Collective("dp", "reduce_scatter", gradient_shards, stride, count * gradient_format(cfg).bytes)] += 1
    return work


def update_work(cfg: ConfigContainer, parameters: tuple[float, float]) -> Work:
    """Once a step: reducing the gradients, the optimizer, and gathering the new weights."""
    work, gradient, weight = Work(), gradient_format(cfg).bytes, _gathered_bytes(cfg)
    is_distributed = cfg.optimizer.use_distributed_optimizer or cfg.ddp.use_megatron_fsdp
    requantized = 6 if matmul_format(cfg).is_quantized else 0
    for routed, count in ((routed, count) for routed, count in enumerate(parameters) if count):
        ranks, stride, weight_shards, shards, optimizer_shards = replicas(cfg, routed=bool(routed))
        reduction = Collective("reduce", "all_reduce", ranks // shards, stride * shards, count / shards * gradient)
        work[reduction._replace(operation="reduce_scatter") if is_distributed else reduction] += 1
        if is_distributed:
            size = count / weight_shards * weight
            work[Collective("gather", "all_gather", ranks // weight_shards, stride * weight_shards, size)] += 1
        updated = count / optimizer_shards
        work["optimizer"] += updated * _UPDATE_BYTES
        work["buffers"] += count / shards * (2 * gradient + requantized)  # Zeroing, scaling, and casting the weights.
        if cfg.get("optimizer.optimizer_cpu_offload"):
            work["optimizer_offload"] += updated * cfg.get("optimizer.optimizer_offload_fraction") * (4 + weight)
    return work


def _gathered_bytes(cfg: ConfigContainer) -> float:
    """MXFP8 weights are gathered in BF16, and quantized on arrival."""
    stored = parameter_format(cfg)
    return plain_format(cfg).bytes if stored == MXFP8 else stored.bytes
