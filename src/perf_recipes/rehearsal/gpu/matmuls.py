"""FLOPs of the matrix products that torch itself runs, such as the LM head's."""

from typing import Any

import torch

from perf_recipes.rehearsal.ledger import LEDGER, Matmul, in_optimizer

_aten: Any = torch.ops.aten
_OPERANDS = {_aten.mm: 0, _aten.addmm: 1, _aten.addmm_: 1, _aten.bmm: 0, _aten.baddbmm: 1}
OPS = {getattr(op, overload) for op in _OPERANDS for overload in op.overloads()}

PRECISIONS = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32", torch.float64: "fp64"}


def count(func: Any, args: Any) -> None:
    """Enter a product. Which operand is transposed tells the three products of a linear layer apart."""
    first = _OPERANDS[func.overloadpacket]
    left, right = args[first : first + 2]
    precision, flops = PRECISIONS[left.dtype], 2 * left.numel() * right.shape[-1]
    if in_optimizer():
        matmul = Matmul("Newton-Schulz", None, "optimizer", precision)
    elif left.dim() == 3:
        matmul = Matmul("attention", None, "forward" if torch.is_grad_enabled() else "input gradient", precision)
    elif not left.is_contiguous() and left.stride(0) == 1:
        matmul = Matmul("linear", (left.shape[0], right.shape[1]), "weight gradient", precision)
    elif not right.is_contiguous() and right.stride(0) == 1:
        matmul = Matmul("linear", (right.shape[1], right.shape[0]), "forward", precision)
    else:
        matmul = Matmul("linear", (right.shape[0], right.shape[1]), "input gradient", precision)
    LEDGER.multiplied(matmul, flops)
