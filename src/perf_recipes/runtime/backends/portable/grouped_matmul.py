"""One matmul for many experts: consecutive runs of rows, each times its own expert's weight."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from perf_recipes.config.arithmetic import round_up
from perf_recipes.runtime.backends.portable.matmul import (
    add_product,
    compiles_each_shape,
    gradient_buffer,
    multiply_into,
)


def _kernel_offsets(x: Tensor, weight: Tensor, counts: list[int]) -> Tensor | None:
    """Where each expert's rows end, if PyTorch's grouped CUDA kernel can do this product.

    Everywhere else ``grouped_mm`` is itself a loop, and ours can add gradients in place.
    """
    aligned = all(size % 8 == 0 for size in weight.shape[1:])
    if not (x.is_cuda and x.dtype == torch.bfloat16 and aligned and len(x) and 1 < len(counts) < 1024):
        return None
    if torch.cuda.get_device_capability(x.device)[0] not in (9, 10):
        return None
    ends = torch.tensor(list(itertools.accumulate(counts)), dtype=torch.int32, pin_memory=True)
    return ends.to(x.device, non_blocking=True)


def _runs(x: Tensor, counts: list[int]) -> Iterator[tuple[int, int, int, int]]:
    """Each expert that has rows: its index, its first row, their number, and how many rows to multiply.

    Where each new shape is costly, that is the next of eight sizes in an octave.
    """
    start, is_rounded = 0, compiles_each_shape(x)
    for expert, count in enumerate(counts):
        if count:
            yield expert, start, count, round_up(count, max(32, 1 << count.bit_length() >> 4)) if is_rounded else count
        start += count


def _rows(x: Tensor, start: int, count: int, size: int) -> Tensor:
    """``count`` rows, and zeros up to ``size``."""
    rows = x[start : start + count]
    return rows if count == size else F.pad(rows, (0, 0, 0, size - count))


def _multiply(x: Tensor, matrices: Tensor, counts: list[int], offsets: Tensor | None) -> Tensor:
    if offsets is not None:
        return F.grouped_mm(x, matrices, offs=offsets)
    y, total = x.new_empty(len(x), matrices.shape[-1]), len(x)
    for expert, start, count, size in _runs(x, counts):
        if start + size <= total:  # The spare rows are a later expert's, which overwrites them.
            multiply_into(y[start : start + size], x[start : start + size], matrices[expert])
        else:
            y[start : start + count] = (_rows(x, start, count, size) @ matrices[expert])[:count]
    return y


def _add_weight_gradients(total: Tensor, grad_y: Tensor, x: Tensor, counts: list[int]) -> None:
    """Zeros in the narrower factor's spare rows are enough to keep a later expert's rows out."""
    for expert, start, count, size in _runs(x, counts):
        left, right = count, min(size, len(x) - start)
        if grad_y.shape[1] > x.shape[1]:
            left, right = right, left
        add_product(total[expert], _rows(grad_y, start, left, size).T, _rows(x, start, right, size))


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, counts: list[int]) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight, ctx.counts, ctx.offsets = weight, counts, _kernel_offsets(x, weight, counts)
        return _multiply(x, weight.mT, counts, ctx.offsets)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        (x,), counts = ctx.saved_tensors, ctx.counts
        grad_y = grad_y.contiguous()
        total, grad_weight = gradient_buffer(ctx.weight)
        if ctx.offsets is not None:
            products = F.grouped_mm(grad_y.T, x, offs=ctx.offsets)
            for expert in (expert for expert, count in enumerate(counts) if count == 0):
                products[expert].zero_()  # the kernel may leave an empty product unwritten
            total.add_(products)
        else:
            _add_weight_gradients(total, grad_y, x, counts)
        return _multiply(grad_y, ctx.weight, counts, ctx.offsets), grad_weight, None


def grouped_linear(x: Tensor, weight: Tensor, counts: list[int]) -> Tensor:
    """The next ``counts[e]`` rows of ``x`` times ``weight[e].T``, for each expert ``e`` in turn."""
    y: Tensor = _GroupedLinear.apply(x.contiguous(), weight, counts)
    return y
