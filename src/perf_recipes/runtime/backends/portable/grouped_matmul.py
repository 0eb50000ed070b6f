"""One matmul for many experts: consecutive runs of rows, each times its own expert's weight."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from perf_recipes.runtime.backends.portable.matmul import add_product, gradient_buffer, multiply_into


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


def _multiply(x: Tensor, matrices: Tensor, counts: list[int], offsets: Tensor | None) -> Tensor:
    if offsets is not None:
        return F.grouped_mm(x, matrices, offs=offsets)
    y = x.new_empty(len(x), matrices.shape[-1])
    for out, rows, matrix in zip(y.split_with_sizes(counts), x.split_with_sizes(counts), matrices, strict=True):
        if len(rows):
            multiply_into(out, rows, matrix)
    return y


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
            for out, grad_rows, rows in zip(total, grad_y.split_with_sizes(counts), x.split(counts), strict=True):
                if len(rows):
                    add_product(out, grad_rows.T, rows)
        return _multiply(grad_y, ctx.weight, counts, ctx.offsets), grad_weight, None


def grouped_linear(x: Tensor, weight: Tensor, counts: list[int]) -> Tensor:
    """The next ``counts[e]`` rows of ``x`` times ``weight[e].T``, for each expert ``e`` in turn."""
    y: Tensor = _GroupedLinear.apply(x.contiguous(), weight, counts)
    return y
