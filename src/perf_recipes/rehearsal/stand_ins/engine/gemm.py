"""cuBLAS products, single and one for each expert. They are column-major: A is the weight, and B the activations."""

from collections.abc import Callable
from typing import Any

import torch

from perf_recipes.rehearsal.gpu.memory import empty
from perf_recipes.rehearsal.ledger import LEDGER, Matmul, Role
from perf_recipes.rehearsal.stand_ins.engine import quantize
from perf_recipes.rehearsal.stand_ins.engine.enums import torch_type
from perf_recipes.rehearsal.stand_ins.engine.quantize import Shape, flat, format_of, precision_of, shape_of
from perf_recipes.rehearsal.stand_ins.library import require


def role_of(transa: bool, transb: bool) -> Role:
    """Which of a linear layer's three products a layout is."""
    return "forward" if transa else "weight gradient" if transb else "input gradient"


def _check_operand(name: str, tensor: Any, by_row: bool) -> None:
    format_ = format_of(tensor)
    if format_ is None:
        return
    rowwise, columnwise = quantize.data_of(tensor)
    if format_ == "fp8" and not quantize.needs_transpose():
        by_row = rowwise is not None
    data = rowwise if by_row else columnwise
    require(data is not None, f"Input {name} is missing {'row' if by_row else 'column'}-wise usage")
    if format_ == "fp8":
        leading = flat(shape_of(tensor))[by_row]
        require(leading % 16 == 0, f"Leading dimension requirement on {name} for FP8 GEMM. Caller must pad.")


def _product(a: Any, transa: bool, b: Any, transb: bool) -> tuple[Shape, tuple[int, int], int]:
    """The output's shape, the weight's shape and the number of tokens."""
    b_shape = shape_of(b)
    (a0, a1), (b0, b1) = flat(shape_of(a)), flat(b_shape)
    require(
        (a1 if transa else a0) == (b0 if transb else b1),
        f"Invalid matrix dimensions for GEMM (A=({a0},{a1}), transa={transa:d}, B=({b0},{b1}), transb={transb:d})",
    )
    require(precision_of(a) == precision_of(b), f"GEMM inputs differ: A is {precision_of(a)}, B is {precision_of(b)}")
    if a0 * a1 and b0 * b1:
        _check_operand("A", a, transa)
        _check_operand("B", b, not transb)
    output = (*((b1,) if transb else b_shape[:-1]), a0 if transa else a1)
    return output, (b1, a1) if transb else (a0, a1), b0


def _gemm(
    a: Any,
    transa: bool,
    b: Any,
    transb: bool,
    output: Any,
    quantizer: Any,
    output_dtype: int | None,
    bias: torch.Tensor | None,
    bias_type: int,
    gelu: bool,
    gelu_in: torch.Tensor | None,
    grad: bool,
    *workspace_and_accumulation: Any,
    comm_overlap: Any = None,
    comm_type: Any = None,
    extra_output: torch.Tensor | None = None,
    **options: Any,
) -> list[Any]:
    shape, weight, tokens = _product(a, transa, b, transb)
    dtype = quantize.dtype_of(a) if output_dtype is None else torch_type(output_dtype)
    if output is None:
        output = quantize.create(shape, dtype, quantizer)
    require(shape_of(output) == shape, f"GEMM output has invalid dims (expected {shape}, got {shape_of(output)})")
    matmul = Matmul("linear", weight, role_of(transa, transb), precision_of(a))
    LEDGER.multiplied(matmul, 2 * tokens * weight[0] * weight[1])
    if comm_overlap is not None:
        comm_overlap.overlap(comm_type.name)
    bias_grad = empty(shape_of(b)[-1:], dtype) if grad and bias is not None else None
    return [output, bias_grad, empty(shape, dtype) if gelu and not grad else None, extra_output]


def _gemm_for_each_expert(
    a: list[Any], transa: bool, b: list[Any], transb: bool, outputs: Any, dtype: int, splits: Any, bias: Any, *rest: Any
) -> Any:
    products = [_product(left, transa, right, transb) for left, right in zip(a, b, strict=True)]
    rows = sum(tokens for _, _, tokens in products)
    LEDGER.multiplied_by_experts(rows, products[0][1], role_of(transa, transb), precision_of(a[0]))
    return bias


KERNELS: dict[str, Callable[..., Any]] = {"generic_gemm": _gemm, "te_general_grouped_gemm": _gemm_for_each_expert}
