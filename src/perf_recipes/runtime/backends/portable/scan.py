"""The Mamba-2 recurrence as matmuls over chunks (the state space duality of Dao and Gu, 2024).

Each head carries ``state = exp(dt * rate) * state + dt * outer(b, x)`` and emits ``c @ state + skip * x``. Within
a chunk that is attention with decaying weights, and only the state at a chunk's end reaches later ones.

Chunked tensors are ``[batch, chunk, group, position, head, width]``, less the axes that they lack. The backward
pass is written out so that nothing but the inputs and the chunks' first states has to be kept for it.
"""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from perf_recipes.runtime.backends.portable.fusion import fused_on_cuda

# A decay below exp(-40) is far under FP32's resolution, and stopping there keeps slow denormals out of the matmuls.
_LOG_FLOOR = -40.0


def _chunked(tensor: Tensor, size: int) -> Tensor:
    """From ``[batch, length, group, ...]``. Padding with zeros changes no earlier output."""
    if padding := -tensor.shape[1] % size:
        tensor = F.pad(tensor, (0, 0) * (tensor.dim() - 2) + (0, padding))
    return tensor.reshape(len(tensor), -1, size, *tensor.shape[2:]).transpose(2, 3).contiguous()


def _unchunked(tensor: Tensor, length: int) -> Tensor:
    return tensor.transpose(2, 3).flatten(1, 2)[:, :length]


def _decay(log: Tensor) -> Tensor:
    return log.clamp(_LOG_FLOOR, 0).exp_()


def _pairwise_decay(log: Tensor) -> Tensor:
    """``[..., head, reader, writer]``: how much of what one position writes is left at a later one."""
    by_head = log.mT.contiguous()
    return _decay(by_head[..., :, None] - by_head[..., None, :])


def _times_heads(matrix: Tensor, heads: Tensor) -> Tensor:
    """A group's ``matrix`` times each of its heads' matrices, as one matmul."""
    return (matrix @ heads.flatten(4)).view(*matrix.shape[:4], *heads.shape[4:])


def _carry(written: Tensor, total: Tensor, *, reverse: bool = False) -> Tensor:
    """The state that enters each chunk, from what each chunk writes and the log of its whole decay."""
    return (_carry_at_once if written.is_cuda else _carry_in_turn)(written, total, reverse)


def _carry_in_turn(written: Tensor, total: Tensor, reverse: bool) -> Tensor:
    order = range(written.shape[1])[:: -1 if reverse else 1]
    kept, entering = _decay(total)[..., None], torch.empty_like(written)
    entering[:, order[0]] = 0
    for here, there in itertools.pairwise(order):
        torch.addcmul(written[:, here], entering[:, here], kept[:, here], out=entering[:, there])
    return entering


def _carry_at_once(written: Tensor, total: Tensor, reverse: bool) -> Tensor:
    """One matmul over all pairs of chunks, since a GPU would wait for each launch of a loop."""
    log = total[:, :, :, 0].permute(0, 2, 3, 1)
    through = log.double().cumsum(-1)  # sums over a whole sequence are too large to subtract in FP32
    between = _decay(((through - log)[..., :, None] - through[..., None, :]).float()).tril(-1)
    between = between.mT if reverse else between
    return torch.einsum("bghzc,bcgnhp->bzgnhp", between.to(written.dtype), written).contiguous()


@fused_on_cuda
def _forward(x: Tensor, dt: Tensor, rate: Tensor, b: Tensor, c: Tensor, skip: Tensor) -> tuple[Tensor, Tensor]:
    log = (dt * rate).cumsum(3)
    total = log[:, :, :, -1:]
    written = _times_heads(b.mT, (x * (_decay(total - log) * dt)[..., None]).to(x.dtype))
    states = _carry(written, total)
    weights = _pairwise_decay(log).mul_((c @ b.mT).tril()[:, :, :, None]).mul_(dt.mT[..., None, :])
    within = (weights.to(x.dtype) @ x.transpose(3, 4)).transpose(3, 4)
    y = _times_heads(c, states).mul_(_decay(log)[..., None]).add_(within).addcmul_(x, skip)
    return y, states


@fused_on_cuda
def _backward(
    grad_y: Tensor, x: Tensor, dt: Tensor, rate: Tensor, b: Tensor, c: Tensor, skip: Tensor, states: Tensor
) -> tuple[Tensor, ...]:
    dtype = x.dtype
    log = (dt * rate).cumsum(3)
    total = log[:, :, :, -1:]

    # Through the states that each chunk reads.
    grad_read = (grad_y * _decay(log)[..., None]).to(dtype)
    grad_c = grad_read.flatten(4) @ states.flatten(4).mT
    grad_log = (_times_heads(c, states) * grad_read).sum(-1, dtype=log.dtype)
    grad_written = _carry(_times_heads(c.mT, grad_read), total, reverse=True)
    grad_total = (grad_written * states).sum((3, 5), dtype=log.dtype)[:, :, :, None] * _decay(total)

    # Through the state that each chunk writes. ``inputs`` stands for dt * x.
    to_end = _decay(total - log)
    grad_b = (x * (to_end * dt)[..., None]).to(dtype).flatten(4) @ grad_written.flatten(4).mT
    grad_inputs = _times_heads(b, grad_written).mul_(to_end[..., None])
    grad_to_end = (grad_inputs * x).sum(-1, dtype=log.dtype) * dt
    grad_log = grad_log - grad_to_end
    grad_total = grad_total + grad_to_end.sum(3, keepdim=True)

    # Through the attention within each chunk.
    decay, overlap = _pairwise_decay(log), (c @ b.mT).tril()[:, :, :, None]
    grad_by_head = grad_y.transpose(3, 4).contiguous()
    grad_inputs.add_(((decay * overlap).to(dtype).mT @ grad_by_head).transpose(3, 4))
    grad_overlap = decay.mul_(grad_by_head @ x.transpose(3, 4).contiguous().mT).mul_(dt.mT[..., None, :])
    grad_shared = grad_overlap.sum(3).tril().to(dtype)
    grad_pairs = grad_overlap.mul_(overlap)
    grad_log = grad_log + (grad_pairs.sum(-1) - grad_pairs.sum(-2)).mT

    grad_steps = grad_log.flip(3).cumsum(3).flip(3) + grad_total
    grad_dt = grad_steps * rate + (grad_inputs * x).sum(-1, dtype=log.dtype)
    return (
        grad_inputs.mul_(dt[..., None]).addcmul_(grad_y, skip),
        grad_dt,
        (grad_steps * dt).sum_to_size(rate.shape),
        grad_b.add_(grad_shared.mT @ c),
        grad_c.add_(grad_shared @ b),
        (grad_y * x).sum((0, 1, 3), dtype=log.dtype).sum_to_size(len(skip), *skip.shape[2:])[:, None].to(skip.dtype),
    )


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        y, states = _forward(*inputs)
        ctx.save_for_backward(*inputs, states)
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor, ...]:
        return _backward(grad_y.contiguous(), *ctx.saved_tensors)


def chunked_scan(x: Tensor, dt: Tensor, rate: Tensor, b: Tensor, c: Tensor, skip: Tensor, chunk_size: int) -> Tensor:
    """The recurrence's outputs, shaped like ``x``.

    Args:
        x: ``[batch, length, heads, width]``.
        dt: Positive step sizes in FP32, ``[batch, length, heads]``.
        rate: Negative decay rates in FP32, ``[heads]``.
        b: What writes the state, ``[batch, length, groups, state]``. Consecutive heads share a group.
        c: What reads it, likewise.
        skip: ``[heads, 1]`` or ``[heads, width]``.
        chunk_size: Changes the speed, not the result.
    """
    batch, length, groups, _ = b.shape
    grouped = (batch, length, groups, x.shape[2] // groups)
    x, dt, b, c = (_chunked(t, chunk_size) for t in (x.view(*grouped, -1), dt.view(grouped), b, c))
    rate, skip = rate.view(groups, 1, -1), skip.view(groups, 1, -1, skip.shape[1])
    y: Tensor = _Scan.apply(x, dt, rate, b, c, skip)
    return _unchunked(y, length).flatten(2, 3)
