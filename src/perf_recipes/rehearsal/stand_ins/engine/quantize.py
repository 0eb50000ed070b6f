"""Quantized tensors, with the buffers that the extension allocates for each format."""

import functools
import importlib
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from perf_recipes.rehearsal.gpu.matmuls import PRECISIONS
from perf_recipes.rehearsal.gpu.memory import GPU, HOST, META, empty, like
from perf_recipes.rehearsal.stand_ins.engine.enums import torch_type
from perf_recipes.rehearsal.stand_ins.library import in_place, require

Shape = tuple[int, ...]
Buffers = dict[str, tuple[Shape, torch.dtype] | None]

# For each format: its module under transformer_engine.pytorch.tensor, and its tensor class.
_CLASSES = {
    "fp8": ("float8_tensor", "Float8Tensor"),
    "fp8 blocks": ("float8_blockwise_tensor", "Float8BlockwiseQTensor"),
    "mxfp8": ("mxfp8_tensor", "MXFP8Tensor"),
    "nvfp4": ("nvfp4_tensor", "NVFP4Tensor"),
}
_PREFIXES = {"Float8Block": "fp8 blocks", "Float8": "fp8", "MXFP8": "mxfp8", "NVFP4": "nvfp4"}


@functools.cache
def _format(kind: type) -> str | None:
    names = [base.__name__ for base in kind.__mro__]
    return next((format_ for name in names for prefix, format_ in _PREFIXES.items() if name.startswith(prefix)), None)


def format_of(thing: Any) -> str | None:
    """The format of a quantizer or a quantized tensor, and `None` for a plain tensor."""
    kind: type = type(thing)
    return _format(kind)


def precision_of(tensor: Any) -> str:
    """The name of an operand's number format."""
    return format_of(getattr(tensor, "quantizer", None) or tensor) or PRECISIONS[dtype_of(tensor)]


def dtype_of(tensor: Any) -> Any:
    """The high-precision type that a tensor has, or stands for."""
    return (
        getattr(tensor, "dtype", None)
        or getattr(tensor, "fake_dtype", None)
        or getattr(tensor, "_dtype", torch.bfloat16)
    )


def data_of(tensor: Any) -> tuple[Any, Any]:
    """The data of a quantized tensor, scaled along rows and along columns. Either may be `None`."""
    if format_of(tensor) == "fp8":
        return tensor._data, None if tensor._transpose_invalid else tensor._transpose
    return tensor._rowwise_data, tensor._columnwise_data


def shape_of(tensor: Any) -> Shape:
    """A tensor's shape, read from its data as the extension does."""
    format_ = format_of(tensor)
    if format_ is None:
        return tuple(tensor.shape)
    rowwise, columnwise = data_of(tensor)
    require(rowwise is not None or columnwise is not None, f"{type(tensor).__name__} has no data.")
    *leading, last = (columnwise if rowwise is None else rowwise).shape
    shape = (*leading, last * 2 if format_ == "nvfp4" else last)
    return shape if rowwise is not None or format_ == "mxfp8" else (*shape[1:], shape[0])


def flat(shape: Sequence[int]) -> tuple[int, int]:
    """A shape as rows and columns."""
    return math.prod(shape[:-1]), shape[-1] if shape else 1


def needs_transpose() -> bool:
    """Whether this GPU multiplies per-tensor FP8 in one layout only."""
    return torch.cuda.get_device_capability() < (10, 0)


def buffers(quantizer: Any, shape: Shape) -> Buffers:
    """The shape and type of each buffer, by its argument's name, or `None` for those that the quantizer leaves out."""
    format_, (rows, columns) = format_of(quantizer), flat(shape)
    by_row, by_column, transposed = quantizer.rowwise_usage, quantizer.columnwise_usage, (*shape[-1:], *shape[:-1])
    if format_ == "fp8":
        return {
            "data": (shape, torch.uint8) if by_row or not needs_transpose() else None,
            "data_transpose": (transposed, torch.uint8) if by_column and needs_transpose() else None,
            "fp8_scale_inv": ((1,), torch.float32),
        }
    block = {"mxfp8": 32, "nvfp4": 16}.get(format_ or "", 1)
    require(
        rows % block == 0 and columns % block == 0,
        f"{str(format_).upper()} requires tensor dims that are divisible by {block} (got shape={shape})",
    )
    data = {"rowwise": shape, "columnwise": shape if format_ == "mxfp8" else transposed}
    if format_ == "nvfp4":
        data = {"rowwise": (*shape[:-1], columns // 2), "columnwise": (columns, rows // 2)}
    result: Buffers = {}
    for usage, wanted in (("rowwise", by_row), ("columnwise", by_column)):
        scales = _scale_shape(quantizer, shape, usage == "columnwise")
        result[f"{usage}_data"] = (data[usage], torch.uint8) if wanted else None
        result[f"{usage}_scale_inv"] = (scales, torch.uint8 if block > 1 else torch.float32) if wanted else None
        if format_ == "nvfp4":
            result[f"amax_{usage}"] = ((1,), torch.float32) if wanted else None
    return result


def _scale_shape(quantizer: Any, shape: Shape, columnwise: bool) -> Shape:
    if format_of(quantizer) != "mxfp8":
        return tuple(quantizer.get_scale_shape(shape, columnwise))
    rows, columns = flat(shape)  # early releases work this out only in the extension
    padded = ((rows // 32, 4), (columns, 128)) if columnwise else ((rows, 128), (columns // 32, 4))
    return tuple(size + -size % multiple for size, multiple in padded)


@functools.cache
def _classes(format_: str) -> tuple[Any, Any, frozenset[str]]:
    """The tensor class, the lighter class for internal use, and the arguments that this release's take."""
    module, name = _CLASSES[format_]
    tensor = getattr(importlib.import_module(f"transformer_engine.pytorch.tensor.{module}"), name)
    storage = next(base for base in tensor.__mro__ if base.__name__ == f"{name}Storage")
    return tensor, storage, frozenset(inspect.signature(storage.__new__).parameters)


def create(shape: Sequence[int], dtype: torch.dtype, quantizer: Any = None, device: torch.device = GPU) -> Any:
    """An output in the quantizer's format, or a plain one if there is no quantizer."""
    if quantizer is None:
        return empty(shape, dtype, device)
    format_ = format_of(quantizer)
    if format_ is None:
        raise NotImplementedError(f"The rehearsal cannot simulate the outputs of {type(quantizer).__name__}.")
    tensor, storage, accepted = _classes(format_)
    options = {
        "quantizer": quantizer,
        "fp8_dtype": quantizer.dtype,
        "fp4_dtype": quantizer.dtype,
        "scale_dtype": getattr(quantizer, "scale_dtype", None),
        "is_2D_scaled": getattr(quantizer, "block_scaling_dim", 1) == 2,
        "with_gemm_swizzled_scales": quantizer.optimize_for_gemm and getattr(quantizer, "with_rht", True),
    }
    fields = {name: value for name, value in options.items() if name in accepted}
    fields |= {name: spec and empty(*spec, device) for name, spec in buffers(quantizer, tuple(shape)).items()}
    if quantizer.internal:
        return storage(**fields, **({"fake_dtype": dtype} if "fake_dtype" in accepted else {}))
    return tensor(shape=tuple(shape), dtype=dtype, device=device, **fields)


def _quantize(tensor: torch.Tensor, quantizer: Any, output: Any = None, noop: Any = None) -> Any:
    if getattr(quantizer, "with_amax_reduction", False):
        torch.distributed.all_reduce(empty([1], torch.float32), group=quantizer._canonicalized_amax_reduction_group())
    if output is None:
        return create(tensor.shape, tensor.dtype, quantizer)
    if format_of(output):
        _refit(output, quantizer)
    return output


def _refit(tensor: Any, quantizer: Any) -> None:
    """Quantizing into a tensor gives it the buffers that the quantizer asks for, and takes away the rest."""
    for name, spec in buffers(quantizer, shape_of(tensor)).items():
        attribute = {"data_transpose": "_transpose", "fp8_scale_inv": "_scale_inv"}.get(name, f"_{name}")
        if spec is None or getattr(tensor, attribute) is None:
            setattr(tensor, attribute, spec and empty(*spec))
    if format_of(tensor) == "fp8":
        tensor._transpose_invalid = tensor._transpose is None


def _create_empty(quantizer: Any, shape: Shape, dtype: torch.dtype, device: torch.device, pin_memory: bool) -> Any:
    return create(shape, dtype, quantizer, {"cuda": GPU, "cpu": HOST, "meta": META}[device.type])


def _split_quantize(tensor: torch.Tensor, split_sections: list[int], quantizer_list: Any, *args: Any, **kw: Any) -> Any:
    require(sum(split_sections) <= len(tensor), f"Cannot split {len(tensor)} rows into {split_sections}")
    pairs = zip(split_sections, quantizer_list, strict=True)
    return [create((rows, *tensor.shape[1:]), tensor.dtype, quantizer) for rows, quantizer in pairs]


def _bias_gradient(tensor: torch.Tensor, quantizer: Any) -> list[Any]:
    return [empty(tensor.shape[-1:], tensor.dtype), tensor if quantizer is None else _quantize(tensor, quantizer)]


def _rearranged(shape: Callable[[Any], Sequence[int]]) -> Callable[..., Any]:
    return lambda tensor, dtype=None, out=None: empty(shape(tensor.shape), tensor.dtype) if out is None else out


def _swizzle(tensor: Any) -> None:
    if format_of(tensor) in ("mxfp8", "nvfp4") and not tensor._with_gemm_swizzled_scales:
        for name in ("_rowwise_scale_inv", "_columnwise_scale_inv"):
            if (scales := getattr(tensor, name)) is not None:
                setattr(tensor, name, like(scales))
        tensor._with_gemm_swizzled_scales = True


def _swizzle_each(tensors: list[Any], rowwise_usage: bool, columnwise_usage: bool) -> None:
    for tensor in tensors:
        _swizzle(tensor)


KERNELS: dict[str, Callable[..., Any]] = {
    "quantize": _quantize,
    "nvfp4_quantize_with_amax": lambda tensor, quantizer, *amax: _quantize(tensor, quantizer),
    "dequantize": lambda tensor, dtype: empty(shape_of(tensor), torch_type(dtype)),
    "create_empty_quantized_tensor": _create_empty,
    "split_quantize": _split_quantize,
    "multi_tensor_quantize": lambda tensors, quantizers: list(map(_quantize, tensors, quantizers)),
    "bgrad_quantize": _bias_gradient,
    "fp8_transpose": _rearranged(lambda shape: (shape[-1], *shape[:-1])),
    "nvfp4_data_transpose": _rearranged(lambda shape: (shape[1] * 2, shape[0] // 2)),
    "swap_first_dims": _rearranged(lambda shape: (shape[1], shape[0], *shape[2:])),
    "swizzle_scales_for_gemm_": _swizzle,
    "multi_tensor_swizzle_scales_for_gemm_": _swizzle_each,
    "multi_tensor_swizzle_scales_for_gemm_unchecked_": _swizzle_each,
    "compute_amax": in_place,
    "fused_amax_and_scale_update_after_reduction": in_place,
    "nvfp4_2d_scale_transpose": in_place,
}
