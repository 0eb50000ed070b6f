"""A linear's three matmuls on quantized operands, for a dense weight or a stack of experts' weights."""

import contextlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from perf_recipes.results import marks
from perf_recipes.runtime.backends.portable.matmul import gradient_buffer
from perf_recipes.runtime.backends.portable.quantization import native
from perf_recipes.runtime.backends.portable.quantization.blocks import Along, Blocking
from perf_recipes.runtime.backends.portable.quantization.quantizers import Quantizer


class Scheme(NamedTuple):
    """A precision's quantizers, and the side of its blocks."""

    input: Quantizer
    weight: Quantizer
    gradient: Quantizer
    block: int


class _Operand:
    """A tensor that is quantized in each direction at most once, and always from its own values."""

    def __init__(self, quantizer: Quantizer, blocking: Blocking, is_native: bool) -> None:
        self.quantizer, self.blocking, self.is_native = quantizer, blocking, is_native
        self._ready: dict[Along, Any] = {}

    def prepare(self, rows: Tensor, *directions: Along) -> None:
        if all(along in self._ready for along in directions):
            return
        profiling = torch.autograd.profiler._is_profiler_enabled
        with torch.profiler.record_function(marks.QUANTIZE) if profiling else contextlib.nullcontext():
            self._quantize(rows, directions[:1] if self.quantizer.is_symmetric else directions)

    def _quantize(self, rows: Tensor, directions: tuple[Along, ...]) -> None:
        blocks = self.blocking.cut(rows)
        for along in directions:
            quantized = self.quantizer(blocks, self.blocking, along, rows.dtype)
            served = tuple(Along) if self.quantizer.is_symmetric else (along,)
            if self.is_native:
                self._ready |= {one: native.pack(quantized, one) for one in served}
            else:
                self._ready |= dict.fromkeys(served, quantized.dequantize_().split_with_sizes(self.blocking.padded))

    def __getitem__(self, along: Along) -> Any:
        """Packed for the GPU, or else each matrix with the values that the format would hold, in FP32."""
        return self._ready[along]


@dataclass(slots=True)
class QuantizedLinear:
    """What a module keeps between calls.

    Attributes:
        is_native: Whether the GPU multiplies in the format. Otherwise the products are emulated in FP32.
        in_step: While it is true the weight does not change, and is quantized only once.
    """

    scheme: Scheme
    is_native: bool = False
    in_step: bool = False
    weight: _Operand | None = None

    def operand(self, quantizer: Quantizer, rows: Tensor, counts: list[int]) -> _Operand:
        """A new tensor, not yet quantized."""
        blocking = Blocking(counts, self.scheme.block, rows.device)
        return _Operand(quantizer.for_tensor(rows, blocking), blocking, self.is_native and len(rows) > 0)


def _rows(tensor: Tensor) -> Tensor:
    return tensor.detach().flatten(0, -2)


class Products:
    """One call of a linear: `output`, and in the backward pass `input_gradient` and then `add_weight_gradient`.

    The next ``counts[e]`` rows of ``x`` go to expert ``e``. No activation is kept between the passes.
    """

    def __init__(self, linear: QuantizedLinear, x: Tensor, weight: Tensor, counts: list[int] | None = None) -> None:
        self.linear, self.weight, self.counts = linear, weight, counts or [len(_rows(x))]
        self._input = linear.operand(linear.scheme.input, _rows(x), self.counts)
        sizes = [weight.shape[-2]] * len(self.counts)
        self._weight = linear.weight or linear.operand(linear.scheme.weight, _rows(weight), sizes)
        linear.weight = self._weight if linear.in_step else None

    def output(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """``x @ weight.T``."""
        return self._times_weight(self._quantized_input(x, Along.ROWS), Along.ROWS, x.shape[:-1], dtype)

    def input_gradient(self, grad_y: Tensor) -> Tensor:
        """``grad_y @ weight``."""
        self._gradient = self.linear.operand(self.linear.scheme.gradient, _rows(grad_y), self.counts)
        self._gradient.prepare(_rows(grad_y), *Along)
        return self._times_weight(self._gradient, Along.COLUMNS, grad_y.shape[:-1], grad_y.dtype)

    def add_weight_gradient(self, total: Tensor, x: Tensor) -> None:
        """``total += grad_y.T @ x``."""
        gradient, inputs = self._gradient[Along.COLUMNS], self._quantized_input(x, Along.COLUMNS)[Along.COLUMNS]
        outputs, width = total.shape[-2:]
        del self._gradient
        if self._input.is_native:
            total.add_(native.multiply(gradient, inputs)[:outputs, :width])
            return
        for out, left, right in zip(total.view(-1, outputs, width), gradient, inputs, strict=True):
            if len(left):
                out.add_((left.T @ right)[:outputs, :width])

    def _quantized_input(self, x: Tensor, along: Along) -> _Operand:
        operand = _Operand(self._input.quantizer, self._input.blocking, self._input.is_native)
        operand.prepare(_rows(x), along)
        return operand

    def _times_weight(self, left: _Operand, along: Along, leading: torch.Size, dtype: torch.dtype) -> Tensor:
        width = self.weight.shape[-2 if along is Along.ROWS else -1]
        result = self.weight.new_empty((*leading, width), dtype=dtype)  # a pipeline cannot free a view's memory
        if not result.numel():
            return result
        self._weight.prepare(_rows(self.weight), along)
        if left.is_native:
            padded = native.multiply(left[Along.ROWS], self._weight[along])
        else:
            matrices = [matrix.T if along is Along.ROWS else matrix for matrix in self._weight[along]]
            padded = matrices[0].new_empty(sum(left.blocking.padded), matrices[0].shape[1])
            for out, rows, matrix in zip(
                padded.split_with_sizes(left.blocking.padded), left[Along.ROWS], matrices, strict=True
            ):
                torch.mm(rows, matrix, out=out)
        result.view(-1, width).copy_(left.blocking.unpadded(padded, width))
        return result


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, counts: list[int], linear: QuantizedLinear) -> Tensor:
        ctx.save_for_backward(x)
        ctx.products = products = Products(linear, x, weight, counts)
        return products.output(x, x.dtype)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        grad_x = ctx.products.input_gradient(grad_y)
        total, grad_weight = gradient_buffer(ctx.products.weight)
        ctx.products.add_weight_gradient(total, *ctx.saved_tensors)
        return grad_x, grad_weight, None, None


def quantized_grouped_linear(x: Tensor, weight: Tensor, counts: list[int], linear: QuantizedLinear) -> Tensor:
    """`grouped_linear` on quantized operands. Each expert has its own scales."""
    y: Tensor = _Grouped.apply(x, weight, counts, linear)
    return y
