"""Causal attention for CPUs, one cache-sized tile of scores at a time.

PyTorch's fused CPU kernel skips masked keys only in blocks of 512, and wants values as wide as keys. This has
neither limit. Its memory is linear in the length too: the backward pass computes each tile again, unless the
sequence is so short that the tiles are smaller than the inputs.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from perf_recipes.runtime.backends.portable.matmul import widened

_TILE_ROWS = 128  # queries: enough for an efficient matmul, few enough that little of a tile is masked
_NARROW_ROWS = 512  # in 16 bits, where a call to oneDNN costs as much as a product of 128 rows
_TILE_SCORES = 2**18  # a megabyte per thread


class _Tile(NamedTuple):
    """Some heads' queries, and the keys that they can see."""

    queries: tuple[slice, slice]
    keys: tuple[slice, slice]
    mask: Tensor  # of the last keys; all others are visible

    def probabilities(self, q: Tensor, k: Tensor, scale: float) -> Tensor:
        scores = torch.baddbmm(self.mask[0, 0], q[self.queries], k[self.keys].mT, beta=0, alpha=scale)
        scores[..., -self.mask.shape[1] :].add_(self.mask)
        return torch.softmax(scores, -1, out=scores)


def _tiles(q: Tensor, k: Tensor) -> Iterator[_Tile]:
    groups, length, _ = k.shape
    sharing = q.shape[1] // length
    is_wide = q.element_size() > 2
    step = min(length, max(_TILE_ROWS // sharing, 16) if is_wide else min(max(_NARROW_ROWS // sharing, 32), 256))
    mask = q.new_full((step, step), -torch.inf).triu_(1).repeat_interleave(sharing, 0)
    together = max(1, _TILE_SCORES // (len(mask) * length)) * torch.get_num_threads()
    if not is_wide and step < length:  # oneDNN would copy a slice of several heads
        together = 1
    for first in range(0, groups, together):
        heads = slice(first, first + together)
        for start in range(0, length, step):
            size = min(step, length - start)
            rows = slice(start * sharing, (start + size) * sharing)
            yield _Tile((heads, rows), (heads, slice(start + size)), mask[: size * sharing, :size])


def _by_group(tensor: Tensor, groups: int) -> Tensor:
    """``[length, batch, heads, width]`` as ``[batch * groups, length * heads per group, width]``.

    The query heads that share a key head become rows of one matmul, so keys are never repeated.
    """
    length, batch, _, width = tensor.shape
    return tensor.reshape(length, batch * groups, -1).transpose(0, 1).reshape(batch * groups, -1, width)


def _by_position(tensor: Tensor, length: int, batch: int) -> Tensor:
    """The inverse of :func:`_by_group`."""
    return tensor.reshape(len(tensor), length, -1).transpose(0, 1).reshape(length, batch, -1, tensor.shape[-1])


class _TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        length, batch, groups, _ = key.shape
        q, k, v = (_by_group(widened(t), groups) for t in (query, key, value))
        y = q.new_empty(*q.shape[:2], v.shape[2])
        keep = len(q) * q.shape[1] * length // 2 <= q.numel() + k.numel() + v.numel()
        tiles, kept = list(_tiles(q, k)), []
        for tile in tiles:
            probs = tile.probabilities(q, k, scale)
            y[tile.queries] = torch.bmm(probs, v[tile.keys])
            if keep:
                kept.append(probs)
        ctx.save_for_backward(query, key, value, *kept)
        ctx.scale, ctx.tiles = scale, tiles
        return _by_position(y, length, batch).to(query.dtype)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *kept = ctx.saved_tensors
        length, batch, groups, _ = key.shape
        q, k, v, grad_y = (_by_group(widened(t), groups) for t in (query, key, value, grad_output))
        grad_q, grad_k, grad_v = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
        for index, tile in enumerate(ctx.tiles):
            queries, keys = tile.queries, tile.keys
            probs = kept[index] if kept else tile.probabilities(q, k, ctx.scale)
            grad_v[keys].baddbmm_(probs.mT, grad_y[queries])
            grad_scores = torch._softmax_backward_data(torch.bmm(grad_y[queries], v[keys].mT), probs, -1, probs.dtype)
            grad_q[queries].baddbmm_(grad_scores, k[keys], beta=0, alpha=ctx.scale)
            grad_k[keys].baddbmm_(grad_scores.mT, q[queries], alpha=ctx.scale)
        return *(_by_position(g, length, batch).to(grad_output.dtype) for g in (grad_q, grad_k, grad_v)), None


def tiled_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Causal attention over ``[length, batch, heads, width]`` tensors. Keys and values may have fewer heads."""
    y: Tensor = _TiledAttention.apply(query, key, value, scale)
    return y
