"""SwiGLU and squared ReLU, times an optional weight per token, keeping only their input for the backward pass."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.activations import squared_relu
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from perf_recipes.runtime.backends.portable.fusion import fused


def has_tuned_activation(config: TransformerConfig) -> bool:
    """Whether the model's MLPs are plain SwiGLU or squared ReLU. Any other runs on Megatron-Core's own modules."""
    variants = (
        config.add_bias_linear,
        config.glu_linear_offset,
        config.activation_func_clamp_value,
        config.activation_func_tanh_clamp_scale,
        config.activation_func_fp8_input_store,
        config.moe_apply_probs_on_input,
    )
    return config.activation_func is (F.silu if config.gated_linear_unit else squared_relu) and not any(variants)


def expert_activation(config: TransformerConfig) -> Callable[[Tensor, Tensor], Tensor] | None:
    """The routed experts' activation, times a weight for each row; ``None`` if only Megatron-Core's modules have it."""
    if (
        config.activation_func_tanh_clamp_scale
        or config.activation_func_fp8_input_store
        or config.moe_apply_probs_on_input
    ):
        return None
    limit, offset = config.activation_func_clamp_value, config.glu_linear_offset
    if config.gated_linear_unit and config.activation_func is quick_gelu:
        return functools.partial(_quick_geglu, limit=limit, offset=offset)
    if config.gated_linear_unit and config.activation_func is F.silu and limit and not offset:
        return functools.partial(_clamped_swiglu, limit=limit)
    plain = config.activation_func is (F.silu if config.gated_linear_unit else squared_relu) and not (limit or offset)
    return functools.partial(activate, gated=config.gated_linear_unit) if plain else None


@fused
def _quick_geglu(x: Tensor, weights: Tensor, *, limit: float | None, offset: float) -> Tensor:
    """GPT-OSS's activation."""
    gate, up = x.chunk(2, -1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return (gate * torch.sigmoid(1.702 * gate) * (up + offset) * weights[..., None]).to(x.dtype)


def _clamped_swiglu(x: Tensor, weights: Tensor, *, limit: float) -> Tensor:
    """DeepSeek-V4's activation."""
    gate, up = x.chunk(2, -1)
    return activate(torch.cat([gate.clamp(max=limit), up.clamp(-limit, limit)], -1), weights, gated=True)


@fused
def _forward(x: Tensor, weights: Tensor | None, gated: bool) -> Tensor:
    if gated:
        gate, up = x.chunk(2, -1)
        y = F.silu(gate).mul_(up)
    else:
        y = x.relu().square_()
    return y if weights is None else y.mul_(weights)


@fused
def _backward(grad_y: Tensor, x: Tensor, weights: Tensor | None, gated: bool) -> tuple[Tensor, Tensor | None]:
    # Both activations are a product of two factors, and the gradient of the second one is needed twice.
    first, second = x.chunk(2, -1) if gated else (x, x)
    grad_second = (F.silu(first) if gated else first.relu()).mul_(grad_y)
    grad_weights = None if weights is None else (grad_second * second).sum(-1, keepdim=True, dtype=weights.dtype)
    if gated:
        grad_x = torch.cat([torch.ops.aten.silu_backward(grad_y * second, first), grad_second], -1)
    else:
        grad_x = grad_second.mul_(2)
    return grad_x if weights is None else grad_x.mul_(weights), grad_weights


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor | None, gated: bool) -> Tensor:
        ctx.save_for_backward(x, weights)
        ctx.gated = gated
        return _forward(x, weights, gated)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weights = ctx.saved_tensors
        return *_backward(grad_y, x, weights, ctx.gated), None


def activate(x: Tensor, weights: Tensor | None = None, *, gated: bool) -> Tensor:
    """SwiGLU of the two halves of ``x`` if ``gated``, else squared ReLU; times ``weights``, one per row."""
    y: Tensor = _Activation.apply(x, None if weights is None else weights[..., None], gated)
    return y
