"""The work of single operations on one GPU, for one microbatch, forward and backward together.

Traffic is counted in passes over a tensor, and launches as the kernels that the usual implementation starts. Both are
estimates from what each operation must read and write; the fitted constants absorb what they have in common.
"""

from perf_recipes.config.arithmetic import EXPERT_ROWS
from perf_recipes.model.context import Context, Matrix
from perf_recipes.model.precision import gradient_format
from perf_recipes.model.work import Collective, Work

_LIBRARY_CALL = 4
"""The host's work for a matmul or a collective, in launches of a plain kernel."""


def elementwise(ctx: Context, values: float, passes: float, launches: float = 2, name: str = "elementwise") -> Work:
    """Work that memory's speed limits."""
    return Work({name: values * passes * ctx.plain.bytes, "launches": launches, "kernels": launches})


def linear(ctx: Context, matrix: Matrix) -> Work:
    """A matmul and its two gradients. The side that sequence parallelism gathers is quantized before it is sent."""
    inputs, outputs = matrix.inputs, matrix.outputs
    tokens = ctx.tokens if inputs.ranks * outputs.ranks > 1 else ctx.sp_tokens
    work = _matmuls(ctx, "matmul", matrix, tokens, 1)
    values = sum(side.local * (tokens if side.ranks > 1 else ctx.sp_tokens) for side in (inputs, outputs))
    work["quantizing"] = values * matrix.format.quantizing
    work["kernels"] = 5 if matrix.format.is_quantized else 3
    work["launches"] = _LIBRARY_CALL * work["kernels"]
    return work


def grouped_linear(ctx: Context, matrix: Matrix, rows: float, *, fused: bool = False) -> Work:
    """The same for each of a rank's experts, which share `rows`. Fused experts quantize as they write."""
    model, sides = ctx.cfg.model, (matrix.inputs.local, matrix.outputs.local)
    experts = matrix.experts // model.expert_model_parallel_size
    fused = fused or (model.use_transformer_engine_op_fuser and model.moe_grouped_gemm)
    rows += experts * EXPERT_ROWS / 2  # Padding wastes half a tile, on average.
    work = _matmuls(ctx, "fused" if fused else "grouped", matrix, rows, experts)
    quantized = rows * (max(sides) if fused else sum(sides))
    work["quantizing" if fused else "split_quantizing"] = quantized * matrix.format.quantizing
    work["kernels"] = (5 if matrix.format.is_quantized else 3) * (1 if model.moe_grouped_gemm else experts)
    work["launches"] = _LIBRARY_CALL * work["kernels"]
    if model.moe_grouped_gemm and not (fused or model.moe_use_grouped_tensor):
        work["expert_launches"] = work["kernels"] * experts
    return work


def tensor_parallel(ctx: Context) -> Work:
    """Around a column- and a row-parallel matmul (Korthikanti et al. 2022, section 4.2.2).

    Sequence parallelism scatters two outputs and gathers three inputs, which travel quantized. Without it there are
    two all-reduces. The one that the weight gradient's matmul hides in any case counts half.
    """
    if ctx.tp == 1:
        return Work()
    values, work = ctx.tokens * ctx.hidden.size, Work({"launches": 5 * _LIBRARY_CALL})
    if ctx.cfg.model.sequence_parallel:
        work[Collective("tp", "all_gather", ctx.tp, 1, values * ctx.format.bytes)] = 2.5
    reduction = Collective("tp", "all_reduce", ctx.tp, 1, values * ctx.plain.bytes)
    work[reduction._replace(operation="reduce_scatter") if ctx.cfg.model.sequence_parallel else reduction] = 1.5
    return work


def _matmuls(ctx: Context, kind: str, matrix: Matrix, rows: float, copies: int) -> Work:
    """Three products of 2mnk FLOPs. Each reads two operands and writes one; the weight gradient is accumulated."""
    inputs, outputs, plain = matrix.inputs.local, matrix.outputs.local, ctx.plain.bytes
    operands = 2 * matrix.format.bytes
    accumulating = 2 * gradient_format(ctx.cfg).bytes + (0 if ctx.cfg.model.gradient_accumulation_fusion else 2 * plain)
    moved = rows * (inputs + outputs) * (operands + plain) + copies * inputs * outputs * (operands + accumulating)
    return Work({f"{kind}.{matrix.format.name}": 6 * rows * inputs * outputs, "operands": moved})
