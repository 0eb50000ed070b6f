"""cuDNN's fused attention."""

from collections.abc import Callable
from typing import Any

import torch

from perf_recipes.rehearsal.gpu.memory import empty
from perf_recipes.rehearsal.ledger import LEDGER, Matmul, Role
from perf_recipes.rehearsal.stand_ins.engine import quantize
from perf_recipes.rehearsal.stand_ins.engine.enums import TYPES
from perf_recipes.rehearsal.stand_ins.library import require

_DType = TYPES["DType"]
_MAX_HEAD = 256
_ENUMERATIONS = ("QKV_Layout", "QKV_Format", "Mask_Type", "Softmax_Type")


def choose_backend(*args: Any) -> Any:
    """cuDNN's verdict, by number format and head size alone. The real one also weighs GPU, mask and version."""
    backends = TYPES["NVTE_Fused_Attn_Backend"]
    if len(args) == 1:
        dtype, heads = args[0].qkv_dtype, (args[0].head_dim_qk, args[0].head_dim_v)
    else:  # older releases pass the fields one by one, and get no reason back
        dtype, heads = args[1], args[12:14]
    is_fp8 = int(dtype) in (_DType.kFloat8E4M3, _DType.kFloat8E5M2)
    if int(dtype) == _DType.kFloat32 or any(size % (16 if is_fp8 else 8) or size > _MAX_HEAD for size in heads):
        backend, reason = backends.NVTE_No_Backend, "cuDNN has no kernel for this type and head size"
    else:
        backend, reason = backends.NVTE_FP8 if is_fp8 else backends.NVTE_F16_arbitrary_seqlen, ""
    return (backend, reason) if len(args) == 1 else backend


def _axes(layout: Any, operand: int = 0) -> str:
    """The order of the axes of q (0) or of k and v (-1), such as "sbhd"."""
    axes: str = layout.name.removeprefix("NVTE_").split("_")[operand].lower().replace("3", "").replace("2", "")
    return axes


def _sizes(tensor: Any, axes: str) -> dict[str, int]:
    return dict(zip(axes, quantize.shape_of(tensor), strict=True))


def _output(sizes: dict[str, int], axes: str, dtype: torch.dtype, quantizer: Any) -> Any:
    """Only delayed scaling knows its scale in advance, and so has the kernel write FP8."""
    is_delayed = type(quantizer).__name__ == "Float8Quantizer"
    return quantize.create([sizes[axis] for axis in axes], dtype, quantizer if is_delayed else None)


def _count(role: Role, q: Any, v: Any, layout: Any, mask: Any, window: Any, longest: int) -> None:
    """Packed documents are counted as if each were the `longest`, which is the most that they can cost."""
    queries, values = _sizes(q, _axes(layout)), _sizes(v, _axes(layout, -1))
    if "t" in queries:
        require("PADDING" in mask.name, "packed sequences require a padding mask")
        queries, values = (sizes | {"b": sizes["t"] // longest, "s": longest} for sizes in (queries, values))
    rows, keys = queries["s"], values["s"]
    pairs = rows * keys
    if "CAUSAL" in mask.name:
        reach = keys if window[0] < 0 else min(keys, window[0] + 1)
        growing = max(0, reach - (keys - rows)) if "BOTTOM_RIGHT" in mask.name else min(rows, reach)
        pairs = rows * reach - growing * growing // 2  # the first queries have fewer keys behind them
    flops = 2 * pairs * queries["b"] * queries["h"] * (queries["d"] + values["d"])
    LEDGER.multiplied(
        Matmul("attention", None, role, quantize.precision_of(q)), flops * (1 if role == "forward" else 2)
    )


def _arguments(args: tuple[Any, ...]) -> tuple[dict[str, list[Any]], tuple[Any, ...]]:
    """The enumerations by type, and all that follows the last of them. Releases differ in which of them they pass."""
    kinds = {name: [arg for arg in args if type(arg) is TYPES[f"NVTE_{name}"]] for name in _ENUMERATIONS}
    last = next(index for index, arg in enumerate(args) if arg is kinds["Softmax_Type"][0])
    return kinds, args[last + 1 :]


def _forward(*args: Any) -> list[Any]:
    kinds, rest = _arguments(args)
    (layout,), (mask,), window = kinds["QKV_Layout"], kinds["Mask_Type"], rest[0]
    o_format = next(iter(kinds["QKV_Format"]), layout)
    q, _, v, dtype = rest[4:8]
    o_quantizer, bias, softmax_offset, _, _, wants_max_logit = rest[13:19]
    _count("forward", q, v, layout, mask, window, args[0])
    sizes = _sizes(q, _axes(layout)) | {"d": quantize.shape_of(v)[-1]}
    rows = [sizes[axis] for axis in ("th" if "t" in sizes else "bhs")]
    statistics = [empty((*rows, 1), torch.float32) for _ in range(1 + wants_max_logit)]
    kept = [tensor for tensor in (bias, softmax_offset) if tensor is not None]
    return [_output(sizes, _axes(o_format), dtype, o_quantizer), *statistics, empty([2], torch.int64), *kept]


def _backward(*args: Any) -> list[Any]:
    kinds, rest = _arguments(args)
    layout, grad_layout = kinds["QKV_Layout"][0], kinds["QKV_Layout"][-1]
    (mask,), (softmax,), window = kinds["Mask_Type"], kinds["Softmax_Type"], rest[0]
    q, k, v, _, _, dtype = rest[5:11]
    _count("input gradient", q, v, layout, mask, window, args[0])
    grads = [
        _output(_sizes(tensor, _axes(layout, operand)), _axes(grad_layout, operand), dtype, rest[-2])
        for tensor, operand in ((q, 0), (k, -1), (v, -1))
    ]
    heads = _sizes(q, _axes(layout))["h"]
    return [*grads, None, None if "VANILLA" in softmax.name else empty((1, heads, 1, 1), torch.float32)]


def _to_bhsd(inputs: list[Any], original_format: str, outputs: Any = ()) -> list[Any]:
    def transposed(tensor: Any, output: Any) -> Any:
        if tensor is None or output is not None:
            return output
        return empty([tensor.shape[original_format.index(axis)] for axis in "bhsd"], tensor.dtype)

    return list(map(transposed, inputs, outputs or [None] * len(inputs)))


def _pad_last(inputs: list[torch.Tensor], alignment: int) -> list[torch.Tensor]:
    extras = [-tensor.shape[-1] % alignment for tensor in inputs]
    return [torch.nn.functional.pad(x, (0, extra)) if extra else x for x, extra in zip(inputs, extras, strict=True)]


KERNELS: dict[str, Callable[..., Any]] = {
    "fused_attn_fwd": _forward,
    "fused_attn_bwd": _backward,
    "multi_tensor_transpose_to_bhsd": _to_bhsd,
    "multi_tensor_pad_last_dim": _pad_last,
}
