"""PyTorch's scaled matmuls, for a GPU that has the format. This has never run on a GPU, so a run tries it first."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from perf_recipes.model.precision import MXFP8
from perf_recipes.runtime.backends.portable.quantization.blocks import Along
from perf_recipes.runtime.backends.portable.quantization.quantizers import Quantized
from perf_recipes.runtime.backends.portable.quantization.rounding import E2M1


class Packed(NamedTuple):
    """One matrix in its narrow type, with the summed axis last."""

    data: Tensor
    scales: Tensor
    factor: Tensor | None = None
    """NVFP4's scale for the whole tensor, which the kernel does not take."""


def _two_in_a_byte(values: Tensor) -> Tensor:
    """E2M1's codes count up through 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and a fourth bit is the sign."""
    values = F.pad(values, (0, -values.shape[1] % 32))  # the kernel takes rows of whole 16 bytes
    size = values.abs()
    codes = torch.where(size <= 2, 2 * size, (size + 2).clamp_(max=7)).add_(values < 0, alpha=8).to(torch.uint8)
    return (codes[:, ::2] | codes[:, 1::2] << 4).contiguous().view(E2M1.dtype)


def _swizzled(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """cuBLAS reads scales in tiles of 128 rows by 4, in which rows that are 32 apart lie together."""
    padded = F.pad(scales, (0, -scales.shape[1] % 4, 0, -len(scales) % 128), value=1)
    return padded.view(len(padded) // 128, 4, 32, -1, 4).permute(0, 3, 2, 1, 4).flatten().to(dtype)


def pack(quantized: Quantized, along: Along) -> Packed:
    """``quantized`` is a single matrix, and is left alone."""
    values, element, block_scales, tensor_scales = quantized
    if along is Along.COLUMNS:
        values = values.permute(2, 3, 0, 1)
        block_scales = None if block_scales is None else block_scales.permute(2, 3, 0, 1)
    matrix, block = values.flatten(2).flatten(0, 1).contiguous(), values.shape[1]
    if block_scales is None:
        assert tensor_scales is not None
        return Packed(matrix.to(element.dtype), tensor_scales.view(()))
    scales = block_scales.expand(-1, block, -1, 1).reshape(len(matrix), -1)
    if tensor_scales is not None:
        return Packed(_two_in_a_byte(matrix), _swizzled(scales, torch.float8_e4m3fn), tensor_scales.view(()))
    if block == MXFP8.block:
        return Packed(matrix.to(element.dtype), _swizzled(scales, torch.float8_e8m0fnu))
    return Packed(matrix.to(element.dtype), scales.T.contiguous().T)


def multiply(left: Packed, right: Packed) -> Tensor:
    """``left @ right.T`` in FP32."""
    right_scales = right.scales.T if right.scales.dim() == 2 else right.scales
    product = torch._scaled_mm(left.data, right.data.T, left.scales, right_scales, out_dtype=torch.float32)
    return product if left.factor is None or right.factor is None else product.mul_(left.factor * right.factor)
