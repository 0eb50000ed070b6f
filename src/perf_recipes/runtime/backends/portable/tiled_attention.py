"""Causal attention for CPUs, one cache-sized tile of scores at a time.

PyTorch's fused CPU kernel skips masked keys only in blocks of 512, and wants values as wide as keys. This does
neither, and like that kernel it keeps no scores: the backward pass computes each tile again.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from perf_recipes.runtime.backends.portable.matmul import widened

_TILE_ROWS = 128  # queries: enough for an efficient matmul, few enough that little of a tile is masked
_TILE_SCORES = 2**18  # a megabyte per thread


def _by_group(tensor: Tensor, groups: int) -> Tensor:
    """``[length, batch, heads, width]`` as ``[batch * groups, length * heads per group, width]``.

    The query heads that share a key head become rows of one matmul, so keys are never repeated.
    """
    length, batch, _, width = tensor.shape
    return tensor.reshape(length, batch * groups, -1).transpose(0, 1).reshape(batch * groups, -1, width)


def _by_position(tensor: Tensor, length: int, batch: int) -> Tensor:
    """The inverse of :func:`_by_group`."""
    return tensor.reshape(len(tensor), length, -1).transpose(0, 1).reshape(length, batch, -1, tensor.shape[-1])


def _tiles(q: Tensor, k: Tensor, scale: float) -> Iterator[tuple[tuple[slice, slice], tuple[slice, slice], Tensor]]:
    """For each tile: its queries, the keys that they can see, and the attention probabilities."""
    groups, length, _ = k.shape
    sharing = q.shape[1] // length
    step = min(length, max(_TILE_ROWS // max(sharing, 2), 16))
    mask = q.new_full((step, step), -torch.inf).triu_(1).repeat_interleave(sharing, 0)
    for start in range(0, length, step):
        end = min(start + step, length)
        rows = (end - start) * sharing
        together = max(1, _TILE_SCORES // (rows * end)) * torch.get_num_threads()
        for first in range(0, groups, together):
            heads = slice(first, first + together)
            queries, keys = (heads, slice(start * sharing, end * sharing)), (heads, slice(end))
            scores = torch.baddbmm(mask[0, 0], q[queries], k[keys].mT, beta=0, alpha=scale)
            scores[..., start:].add_(mask[:rows, : end - start])
            yield queries, keys, torch.softmax(scores, -1, out=scores)


class _TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.scale = scale
        length, batch, groups, _ = key.shape
        q, k, v = (_by_group(widened(t), groups) for t in (query, key, value))
        y = q.new_empty(*q.shape[:2], v.shape[2])
        for queries, keys, probs in _tiles(q, k, scale):
            y[queries] = torch.bmm(probs, v[keys])
        return _by_position(y, length, batch).to(query.dtype)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        length, batch, groups, _ = ctx.saved_tensors[1].shape
        q, k, v, grad_y = (_by_group(widened(t), groups) for t in (*ctx.saved_tensors, grad_output))
        grad_q, grad_k, grad_v = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
        for queries, keys, probs in _tiles(q, k, ctx.scale):
            grad_v[keys].baddbmm_(probs.mT, grad_y[queries])
            grad_scores = torch._softmax_backward_data(torch.bmm(grad_y[queries], v[keys].mT), probs, -1, probs.dtype)
            grad_q[queries].baddbmm_(grad_scores, k[keys], beta=0, alpha=ctx.scale)
            grad_k[keys].baddbmm_(grad_scores.mT, q[queries], alpha=ctx.scale)
        return *(_by_position(g, length, batch).to(grad_output.dtype) for g in (grad_q, grad_k, grad_v)), None


def tiled_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Causal attention over ``[length, batch, heads, width]`` tensors. Keys and values may have fewer heads."""
    y: Tensor = _TiledAttention.apply(query, key, value, scale)
    return y
