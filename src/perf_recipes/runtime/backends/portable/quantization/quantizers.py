"""How each of Transformer Engine's recipes scales and rounds one operand of a matmul.

The FP32 operations that make a scale come in its order, since another order would change the last bit.
"""

import abc
import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from perf_recipes.runtime.backends.portable.quantization.blocks import Along, Blocking
from perf_recipes.runtime.backends.portable.quantization.rounding import (
    E2M1,
    E4M3,
    Element,
    power_of_two_above,
    power_of_two_below,
    round_stochastically_,
    round_to_nearest_,
)

FP32_MAX = torch.finfo(torch.float32).max
_HADAMARD_SIGNS = "+++-+------+-+--"  # Transformer Engine drew them once, and uses them everywhere


class Quantized(NamedTuple):
    """Blocks of ``values``, held in FP32, that stand for their product with both scales."""

    values: Tensor
    element: Element
    block_scales: Tensor | None = None
    tensor_scales: Tensor | None = None

    def dequantize_(self) -> Tensor:
        """The matrix that it stands for, in the memory of ``values``."""
        scales = functools.reduce(torch.mul, (one for one in self[2:] if isinstance(one, Tensor)))
        return self.values.mul_(scales).flatten(2).flatten(0, 1)


class Quantizer(abc.ABC):
    """Quantizes one of a linear's three operands."""

    @property
    def is_symmetric(self) -> bool:
        """Whether both directions give the same result."""
        return False

    def for_tensor(self, rows: Tensor, blocking: Blocking) -> "Quantizer":
        """Called once for each new tensor: what quantizes it, in the forward pass and the backward."""
        return self

    @abc.abstractmethod
    def __call__(self, blocks: Tensor, blocking: Blocking, along: Along, dtype: torch.dtype) -> Quantized:
        """``blocks``, which had ``dtype`` before they were cut, are left alone."""


def quotient(numerator: float, denominators: Tensor) -> Tensor:
    """Rounded once. PyTorch's ``number / tensor`` multiplies by a reciprocal, and so rounds twice."""
    return torch.full_like(denominators, numerator).div_(denominators)


def _scales(amax: Tensor, element: Element, dtype: torch.dtype) -> Tensor:
    scales = quotient(element.largest, amax).nan_to_num_(nan=torch.nan, posinf=torch.finfo(dtype).max)
    return scales.masked_fill_(amax == 0, 1)


def _block_amax(blocks: Tensor, along: Along, square: bool) -> Tensor:
    bits = blocks.abs().view(torch.int32)  # they sort as the magnitudes do, and a CPU reduces them twice as fast
    for axis in (Along.COLUMNS, Along.ROWS) if square else (along,):
        bits = bits.amax(axis, keepdim=True)
    return bits.view(torch.float32)


@dataclass(frozen=True, slots=True)
class PerTensor(Quantizer):
    """One FP32 scale for each matrix: from its own largest value (current scaling), unless ``scales`` are given."""

    element: Element
    scales: Tensor | None = None

    @property
    def is_symmetric(self) -> bool:
        return True

    def __call__(self, blocks: Tensor, blocking: Blocking, along: Along, dtype: torch.dtype) -> Quantized:
        found = _scales(blocking.largest(blocks.abs()), self.element, dtype) if self.scales is None else self.scales
        scales = blocking.spread(found)
        return Quantized(round_to_nearest_(blocks * scales, self.element), self.element, None, scales.reciprocal())


@dataclass(frozen=True, slots=True)
class Blockwise(Quantizer):
    """A power of two for each 128 values, or for each square of 128 by 128."""

    element: Element
    square: bool = False

    @property
    def is_symmetric(self) -> bool:
        return self.square

    def __call__(self, blocks: Tensor, blocking: Blocking, along: Along, dtype: torch.dtype) -> Quantized:
        scales = power_of_two_below(_scales(_block_amax(blocks, along, self.square), self.element, dtype))
        return Quantized(round_to_nearest_(blocks * scales, self.element), self.element, scales.reciprocal())


@dataclass(frozen=True, slots=True)
class Mxfp8(Quantizer):
    """An E8M0 scale for each 32 values. It is rounded up so that none saturates, where the OCP's method rounds down."""

    element: Element

    def __call__(self, blocks: Tensor, blocking: Blocking, along: Along, dtype: torch.dtype) -> Quantized:
        least = _block_amax(blocks, along, False).mul_(1 / self.element.largest)
        scales = power_of_two_above(least).masked_fill_(least <= 2.0**-127, 2.0**-127)
        scales.masked_fill_(least == 0, 1)  # any scale does for zeros, and a subnormal one is slow on a CPU
        return Quantized(round_to_nearest_(blocks / scales, self.element), self.element, scales)


@functools.cache
def _hadamard(device: torch.device) -> Tensor:
    """It multiplies a column of 16 from the left. Being orthogonal, it cancels between a product's two operands."""
    signs = [1 if sign == "+" else -1 for sign in _HADAMARD_SIGNS]
    entries = [[sign * (-1) ** (row & at).bit_count() / 4 for at, sign in enumerate(signs)] for row in range(16)]
    return torch.tensor(entries, dtype=torch.float32, device=device)


@dataclass(frozen=True, slots=True)
class Nvfp4(Quantizer):
    """An E4M3 scale for each 16 values or, for a weight, each 16 by 16; and an FP32 scale for each matrix.

    All but weights have their columns mixed by a Hadamard transform. With a ``generator``, rounding is stochastic.
    """

    square: bool = False
    generator: torch.Generator | None = None

    @property
    def is_symmetric(self) -> bool:
        return self.square

    def __call__(self, blocks: Tensor, blocking: Blocking, along: Along, dtype: torch.dtype) -> Quantized:
        if along is Along.COLUMNS and not self.square:
            mixing = _hadamard(blocks.device).expand(len(blocks), -1, -1)
            blocks = torch.bmm(mixing, blocks.flatten(2)).to(dtype).float().view(blocks.shape)
        amax = _block_amax(blocks, along, self.square)
        outer = blocking.spread(quotient(E4M3.largest * E2M1.largest, blocking.largest(amax)).clamp_(max=FP32_MAX))
        tensor_scales = outer.reciprocal()
        block_scales = round_to_nearest_(amax.mul_(outer * (1 / E2M1.largest)), E4M3)
        scaled = blocks * (block_scales * tensor_scales).reciprocal_().clamp_(max=FP32_MAX)
        if self.generator is None:
            return Quantized(round_to_nearest_(scaled, E2M1), E2M1, block_scales, tensor_scales)
        return Quantized(round_stochastically_(scaled, E2M1, self.generator), E2M1, block_scales, tensor_scales)
