"""What data parallelism and the optimizer cost, for a rank's dense and expert parameters."""

from collections.abc import Sequence

from perf_recipes.config import ConfigContainer
from perf_recipes.config.optimizers import is_layer_wise, is_sharded
from perf_recipes.memory.muon import MuonShare, orthogonalized_shape, owners
from perf_recipes.model.context import Matrix
from perf_recipes.model.parallel import replicas
from perf_recipes.model.precision import FP32, MXFP8, gradient_format, matmul_format, parameter_format, plain_format
from perf_recipes.model.work import Collective, Work

_UPDATE_BYTES = 46
"""For one parameter: Adam reads and writes three FP32 values, and the gradient is copied, measured and clipped."""
_MUON_BYTES = 106
"""The gradient's 18 as above, and unfused FP32 passes: decay 8, momentum 12, Nesterov 12, norm 12, two casts 12, two
scalings 16 and the update 12; then 4 to read the new weight."""


def sharded_traffic(cfg: ConfigContainer, parameters: tuple[float, float]) -> Work:
    """For each microbatch, sharded weights are gathered for both passes, and sharded gradients scattered."""
    work = Work()
    for routed, count in ((routed, count) for routed, count in enumerate(parameters) if count):
        _, stride, weight_shards, gradient_shards, _ = replicas(cfg, routed=bool(routed))
        work[Collective("dp", "all_gather", weight_shards, stride, count * _gathered_bytes(cfg))] += 2
        work[Collective("dp", "reduce_scatter", gradient_shards, stride, count * gradient_format(cfg).bytes)] += 1
    return work


def update_work(cfg: ConfigContainer, parameters: tuple[float, float], muon: Sequence[MuonShare] = ()) -> Work:
    """Once a step: reducing the gradients, the optimizer, and gathering the new weights."""
    work, gradient, weight = Work(), gradient_format(cfg).bytes, _gathered_bytes(cfg)
    is_distributed = is_sharded(cfg)
    requantized = 6 if matmul_format(cfg).is_quantized else 0
    for routed, count in ((routed, count) for routed, count in enumerate(parameters) if count):
        ranks, stride, weight_shards, shards, optimizer_shards = replicas(cfg, routed=bool(routed))
        by_muon = sum(share.parameters for share in muon if share.routed == routed)
        whole = count if not is_distributed else by_muon if cfg.optimizer.layer_wise_param_layout == "compact" else 0
        reduction = Collective("reduce", "all_reduce", ranks // shards, stride * shards, whole / shards * gradient)
        scatter = reduction._replace(operation="reduce_scatter", size=(count - whole) / shards * gradient)
        work.add(Work({call: 1 for call in (reduction, scatter) if call.size}))
        if is_distributed:
            size = count / weight_shards * weight
            work[Collective("gather", "all_gather", ranks // weight_shards, stride * weight_shards, size)] += 1
        updated = (count - by_muon) / (ranks if is_layer_wise(cfg) else optimizer_shards)
        work["optimizer"] += updated * _UPDATE_BYTES
        work["buffers"] += count / shards * (2 * gradient + requantized)  # Zeroing, scaling, and casting the weights.
        if cfg.get("optimizer.optimizer_cpu_offload"):
            work["optimizer_offload"] += updated * cfg.get("optimizer.optimizer_offload_fraction") * (4 + weight)
    for share in muon:
        work["optimizer"] += share.owned_parameters * _MUON_BYTES
        if owners(cfg, share.routed) > 1:  # What is gathered is copied into the weights.
            work["optimizer"] += share.parameters * 2 * weight
        for matrix, count in share.owned.items():
            work.add(_newton_schulz(cfg, matrix), count)
    return work


def _newton_schulz(cfg: ConfigContainer, matrix: Matrix) -> Work:
    """Each iteration is A = XX', B = bA + cAA and X = aX + BX, on a matrix X with no more rows than columns."""
    (rows, columns), steps = orthogonalized_shape(cfg, matrix), cfg.get("optimizer.muon_num_ns_steps")
    precision = "bf16" if cfg.get("optimizer.muon_fp32_matmul_prec") == "medium" else "fp32"
    work = Work({f"matmul.{precision}": steps * 2 * rows * rows * (2 * columns + rows)})
    ranks, mode = matrix.outputs.ranks * matrix.inputs.ranks, cfg.get("optimizer.muon_tp_mode")
    if mode == "distributed":
        work[Collective("muon", "all_reduce", ranks, 1, rows * rows * plain_format(cfg).bytes)] = steps
    elif mode != "blockwise":
        work[Collective("muon", "all_gather", ranks, 1, rows * columns * FP32.bytes)] = 1
    return work


def _gathered_bytes(cfg: ConfigContainer) -> float:
    """MXFP8 weights are gathered in BF16, and quantized on arrival."""
    stored = parameter_format(cfg)
    return plain_format(cfg).bytes if stored == MXFP8 else stored.bytes
