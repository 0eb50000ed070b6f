"""The memory-bound kernels of a layer: norms, activations, rotary embeddings, softmax, dropout and the router."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from perf_recipes.rehearsal.gpu.memory import empty, like
from perf_recipes.rehearsal.stand_ins.engine.enums import torch_type
from perf_recipes.rehearsal.stand_ins.engine.quantize import create, flat, shape_of
from perf_recipes.rehearsal.stand_ins.library import require


def _norm(x: Any, weight: torch.Tensor, output: Any, quantizer: Any, dtype: int, centred: bool) -> list[Any]:
    shape = shape_of(x)
    rows, width = flat(shape)
    require(weight.numel() == width, f"A norm's weight has {weight.numel()} elements, and its input {width} columns")
    output = create(shape, torch_type(dtype), quantizer) if output is None else output
    return [output, empty([rows], torch.float32) if centred else None, empty([rows], torch.float32)]


def _rms_norm(x: Any, weight: Any, eps: float, output: Any, quantizer: Any, dtype: int, *tuning: Any) -> list[Any]:
    return _norm(x, weight, output, quantizer, dtype, centred=False)


def _layer_norm(x: Any, weight: Any, bias: Any, eps: float, output: Any, quantizer: Any, dtype: int, *rest: Any) -> Any:
    return _norm(x, weight, output, quantizer, dtype, centred=True)


def _activate(halves: int, x: torch.Tensor, quantizer: Any, *options: Any, **named: Any) -> Any:
    return create((*x.shape[:-1], x.shape[-1] // halves), x.dtype, quantizer)


def _activate_scaled(halves: int, x: torch.Tensor, scales: Any, quantizer: Any, *options: Any, **named: Any) -> Any:
    return _activate(halves, x, quantizer)


def _activation_gradient(grad: torch.Tensor, x: torch.Tensor, quantizer: Any, *options: Any, **named: Any) -> Any:
    return create(x.shape, x.dtype, quantizer)


def _scaled_gradient(grad: Any, x: torch.Tensor, scales: Any, quantizer: Any, *options: Any, **named: Any) -> Any:
    return create(x.shape, x.dtype, quantizer), like(scales)


def _activation_and_bias_gradient(grad: torch.Tensor, x: torch.Tensor, quantizer: Any) -> list[Any]:
    return [empty(x.shape[-1:], x.dtype), create(x.shape, x.dtype, quantizer)]


def _like_first(x: torch.Tensor, *others: Any) -> torch.Tensor:
    return like(x)


def _rotate(x: torch.Tensor, frequencies: torch.Tensor, *others: Any) -> torch.Tensor:
    require(x.shape[-1] >= frequencies.shape[-1], "expected the last dim of the input to cover the freqs tensor's")
    require(frequencies.dtype is torch.float32, "Dtype of the freqs tensor must be float")
    return like(x)


def _split_and_rotate(qkv: torch.Tensor, q_freqs: Any, k_freqs: Any, start: Any, split: Any, *others: Any) -> Any:
    *outer, groups, _ = qkv.shape
    q = empty((*outer, groups * split[0] // split[2], split[2]), qkv.dtype)
    return q, *(empty((*outer, groups, width), qkv.dtype) for width in split[1:])


def _join_rotated(q: Any, k: torch.Tensor, v: Any, q_freqs: Any, k_freqs: Any, split: Any, *others: Any) -> Any:
    return empty((*k.shape[:-1], sum(split)), k.dtype)


def _dropout(x: Any, probability: float, out: Any = None) -> list[Any]:
    return [like(x) if out is None else out, empty([x.numel() // 8], torch.uint8)]


def _route(logits: torch.Tensor, topk: int, *options: Any, topk_indices: Any = None, **named: Any) -> Any:
    require(0 < topk <= logits.shape[-1], f"topk must be between 1 and the number of experts, got {topk}")
    topk_indices = options[7] if len(options) > 7 else topk_indices
    chosen = empty(logits.shape, torch.bool) if topk_indices is None else topk_indices
    return like(logits), chosen, empty(logits.shape, torch.float32)


def _score(logits: torch.Tensor, *options: Any, **named: Any) -> Any:
    return tuple(empty(logits.shape, dtype) for dtype in (torch.float32, torch.bool, torch.float32))


def _logits_gradient(*args: Any, **named: Any) -> Any:
    """Later releases pass, after the incoming gradient, the tensor to write. Early ones are given a new one."""
    tensors = [arg for arg in (*args, *named.values()) if isinstance(arg, torch.Tensor) and arg.is_floating_point()]
    return like(tensors[-1]) if len(tensors) == 2 else None


def _aux_loss(probs: torch.Tensor, *others: Any, **named: Any) -> Any:
    return empty((), probs.dtype), empty([2], torch.float32)


def _aux_loss_gradient(Const_buf: Any, tokens_per_expert: Any, num_rows: int, num_cols: int, grad_aux_loss: Any) -> Any:
    return empty((num_rows, num_cols), grad_aux_loss.dtype)


_PLAIN = ("gelu", "qgelu", "relu", "srelu", "silu")
_GATED = ("glu", "geglu", "qgeglu", "reglu", "sreglu", "swiglu")
_SOFTMAXES = ("scaled", "scaled_masked", "scaled_upper_triang_masked", "scaled_aligned_causal_masked")

KERNELS: dict[str, Callable[..., Any]] = {
    "rmsnorm_fwd": _rms_norm,
    "rmsnorm_bwd": lambda grad, x, rsigma, weight, *tuning: [like(x), like(weight)],
    "rmsnorm_bwd_add": lambda grad, x, add, rsigma, weight, *tuning: [like(x), like(weight)],
    "layernorm_fwd": _layer_norm,
    "layernorm_bwd": lambda grad, x, mean, rsigma, weight, *tuning: [like(x), like(weight), like(weight)],
    **{name: functools.partial(_activate, 1) for name in _PLAIN},
    **{name: functools.partial(_activate, 2) for name in (*_GATED, "clamped_swiglu")},
    **{f"d{name}": _activation_gradient for name in _PLAIN + _GATED},
    **{f"dbias_d{name}": _activation_and_bias_gradient for name in _PLAIN},
    "clamped_dswiglu": _activation_gradient,
    "scaled_srelu": functools.partial(_activate_scaled, 1),
    "scaled_swiglu": functools.partial(_activate_scaled, 2),
    "scaled_clamped_swiglu": functools.partial(_activate_scaled, 2),
    **dict.fromkeys(("scaled_dsrelu", "scaled_dswiglu", "scaled_clamped_dswiglu"), _scaled_gradient),
    **{f"{name}_softmax_{way}": _like_first for name in _SOFTMAXES for way in ("forward", "backward")},
    "fused_rope_forward": _rotate,
    "fused_rope_backward": _rotate,
    "fused_qkv_rope_forward": _split_and_rotate,
    "fused_qkv_rope_backward": _join_rotated,
    "dropout_fwd": _dropout,
    "dropout_bwd": _like_first,
    "fused_topk_with_score_function_fwd": _route,
    "fused_topk_with_score_function_bwd": _logits_gradient,
    "fused_score_for_moe_aux_loss_fwd": _score,
    "fused_score_for_moe_aux_loss_bwd": _logits_gradient,
    "fused_moe_aux_loss_fwd": _aux_loss,
    "fused_moe_aux_loss_fwd_graph_safe": _aux_loss,
    "fused_moe_aux_loss_bwd": _aux_loss_gradient,
}
