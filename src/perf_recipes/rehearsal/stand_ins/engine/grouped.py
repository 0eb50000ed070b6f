"""Grouped tensors: all experts' rows in one buffer, with the split between them known only to the GPU."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch

from perf_recipes.rehearsal.gpu import values
from perf_recipes.rehearsal.gpu.memory import empty
from perf_recipes.rehearsal.ledger import LEDGER
from perf_recipes.rehearsal.stand_ins.engine import quantize
from perf_recipes.rehearsal.stand_ins.engine.enums import torch_type
from perf_recipes.rehearsal.stand_ins.engine.gemm import role_of
from perf_recipes.rehearsal.stand_ins.library import in_place, require

# A grouped tensor's names for the buffers of a single one.
_NAMES = {
    "rowwise_data": "data",
    "data_transpose": "columnwise_data",
    "rowwise_scale_inv": "scale_inv",
    "fp8_scale_inv": "scale_inv",
    "amax_rowwise": "amax",
    "amax_columnwise": "columnwise_amax",
}


def _offsets(splits: torch.Tensor, stride: int, from_zero: bool = True, dtype: torch.dtype = torch.int64) -> Any:
    ends = [end * stride for end in itertools.accumulate(values.numbers(splits))]
    return values.counts([0] * from_zero + ends, dtype)


def _several_offsets(
    splits: torch.Tensor, device: Any, *, strides: Any, include_leading_zero: Any, dtypes: Any, **options: Any
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    each = [_offsets(splits, *kind) for kind in zip(strides, include_leading_zero, dtypes, strict=True)]
    return splits.to(device=device, dtype=torch.int64, non_blocking=True), each


def _buffers(quantizer: Any, shape: tuple[int, ...], groups: int) -> dict[str, Any]:
    """Each buffer is flat, and what a single tensor has one of, this has for each group."""
    specs = {_NAMES.get(name, name): spec for name, spec in quantize.buffers(quantizer, shape).items()}
    return {
        name: spec and empty([groups if spec[0] == (1,) else math.prod(spec[0])], spec[1])
        for name, spec in specs.items()
    }


def _quantize(
    tensor: torch.Tensor, quantizer: Any, num_tensors: int, first_dims: Any, *others: Any, **given: Any
) -> Any:
    from transformer_engine.pytorch.tensor import grouped_tensor

    if given.get("output") is not None:
        return given["output"]
    require(tensor.dim() == 2, "Tensor must be 2D")
    offsets = given.get("tensor_offsets")
    if offsets is None and first_dims is not None:
        offsets = _offsets(first_dims, tensor.shape[1])
    fields = _buffers(quantizer, tuple(tensor.shape), num_tensors)
    if quantize.format_of(quantizer) == "fp8" and quantizer.columnwise_usage:
        fields["columnwise_scale_inv"] = fields["scale_inv"]
    return (grouped_tensor.GroupedTensorStorage if quantizer.internal else grouped_tensor.GroupedTensor)(
        shape=tuple(tensor.shape),
        dtype=tensor.dtype,
        num_tensors=num_tensors,
        quantizer=quantizer,
        first_dims=first_dims,
        tensor_offsets=offsets,
        with_gemm_swizzled_scales=quantizer.optimize_for_gemm,
        **fields,
    )


def _quantize_with_bias_gradient(tensor: torch.Tensor, quantizer: Any, groups: int, *args: Any, **given: Any) -> Any:
    return _quantize(tensor, quantizer, groups, *args, **given), empty((groups, tensor.shape[1]), tensor.dtype)


def _requantize(grouped: Any, quantizer: Any, groups: int, first_dims: Any, dtype: int, **given: Any) -> Any:
    shape = tuple(grouped.logical_shape)
    require(not any(size % 128 for size in shape), f"Requantizing requires dims that are multiples of 128: {shape}")
    fresh = _buffers(quantizer, shape, groups)
    for name in ("scale_inv", "columnwise_data", "columnwise_scale_inv"):
        setattr(grouped, name, fresh[name])
    grouped._with_gemm_swizzled_scales = True
    return empty(shape, torch_type(dtype)) if given.get("return_dequantized") else None


def _swizzle(tensor: Any, rowwise: bool, columnwise: bool) -> None:
    tensor._with_gemm_swizzled_scales = True


def _gemm(a: Any, transa: bool, b: Any, transb: bool, output: Any, *others: Any) -> Any:
    capacity, width = b.logical_shape
    rows = capacity if b.first_dims is None else min(capacity, sum(values.numbers(b.first_dims)))
    if transb:
        weight = (width, a.logical_shape[1])
    elif isinstance(a, list):
        weight = quantize.flat(quantize.shape_of(a[0]))
    else:
        weight = (a.logical_shape[0] // a.num_tensors, a.logical_shape[1])
    require(weight[transa] == width, f"Grouped GEMM: a weight of {weight} does not fit rows of {width}")
    LEDGER.multiplied_by_experts(rows, weight, role_of(transa, transb), quantize.precision_of(b))
    return output


def _pointers(tensors: list[torch.Tensor], *others: Any) -> torch.Tensor:
    return empty([len(tensors)], torch.int64)


def _weight_pointers(data: list[torch.Tensor], scales: list[torch.Tensor], *others: Any, **options: Any) -> Any:
    return _pointers(data), _pointers(scales), empty([sum(tensor.nbytes for tensor in scales)], torch.uint8)


def _allocate(shapes: Any, dtypes: Any, *others: Any, **options: Any) -> list[torch.Tensor]:
    return [empty(shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]


KERNELS: dict[str, Callable[..., Any]] = {
    "splits_to_offsets": _offsets,
    "splits_to_offsets_multi": _several_offsets,
    "group_quantize": _quantize,
    "nvfp4_group_quantize_with_amax": _quantize,
    "bgrad_group_quantize": _quantize_with_bias_gradient,
    "group_requantize_inplace": _requantize,
    "grouped_swizzle_for_gemm": _swizzle,
    "te_general_grouped_gemm_for_grouped_tensor": _gemm,
    "te_general_grouped_gemm_for_discrete_in": _gemm,
    "te_general_grouped_gemm_for_discrete_out": _gemm,
    "get_grouped_gemm_setup_workspace_size": lambda groups: 256 * groups,
    "copy_data_ptrs_to_device": _pointers,
    "bulk_allocate": _allocate,
    "fused_multi_row_padding": in_place,
    "fused_multi_row_unpadding": in_place,
    # The names that Transformer Engine 2.16 has for the pointer kernels.
    "convert_host_pointers_to_tensor": lambda lists: [_pointers(tensors) for tensors in lists],
    "get_device_pointer_for_data_and_scales": _weight_pointers,
}
EXPERIMENTAL: dict[str, Callable[..., Any]] = {"swizzle_scales_and_pack_ptrs_for_discrete_weights": _weight_pointers}
