"""Causal attention on the CPU, as matmuls over tiles that fit in the cache.

PyTorch's fused CPU kernel skips masked keys only in blocks of 512, wants values as wide as keys, and has no window or
sink. This has none of those limits. Its memory is linear in the length too: the backward pass computes each tile
again, unless the tiles are at most twice the inputs.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from perf_recipes.runtime.backends.portable.matmul import widened

_TILE_ROWS, _TILE_SCORES = 512, 2**18  # enough rows for an efficient matmul, and a megabyte for each thread
_NARROW_ROWS, _NARROW_SCORES = 1024, 2**20  # in 16 bits, where a call to oneDNN costs as much as a small product
_TILE_POSITIONS = 128  # so that little of a tile is masked


def _product(left: Tensor, right: Tensor, scale: float) -> Tensor:
    return left.new_empty(*left.shape[:2], right.shape[2]).baddbmm_(left, right, beta=0, alpha=scale)


def _store(out: Tensor, left: Tensor, right: Tensor, scale: float = 1, *, add: bool = False) -> None:
    """PyTorch would write a slice of several heads one head at a time, which is slower than a copy."""
    if out.is_contiguous():
        out.baddbmm_(left, right, beta=int(add), alpha=scale)
    elif add:
        out.add_(_product(left, right, scale))
    else:
        out.copy_(_product(left, right, scale))


class _Tile(NamedTuple):
    """Some queries of some key heads, and every key that they can see."""

    queries: tuple[slice, slice]
    keys: tuple[slice, slice]
    mask: Tensor  # of the last keys; all others are visible

    def scores(self, q: Tensor, k: Tensor, scale: float) -> Tensor:
        scores = _product(q[self.queries], k[self.keys].mT, scale)
        scores[..., -self.mask.shape[1] :].add_(self.mask)
        return scores


def _tiles(q: Tensor, k: Tensor, window: int | None) -> Iterator[_Tile]:
    """A head's first tile has its last queries, which see every key unless there is a window."""
    groups, length, _ = k.shape
    sharing, before = q.shape[1] // length, window or 0
    most_rows, most_scores = (_TILE_ROWS, _TILE_SCORES) if q.element_size() > 2 else (_NARROW_ROWS, _NARROW_SCORES)
    step = min(length, _TILE_POSITIONS, max(most_rows // sharing, 16))
    hidden = q.new_full((step, before + step), -torch.inf)
    mask = (hidden.triu(before + 1) + hidden.tril() if window else hidden.triu(1)).repeat_interleave(sharing, 0)
    together = max(1, most_scores // (len(mask) * (before + step if window else length))) * torch.get_num_threads()
    for first in range(0, groups, together):
        heads = slice(first, first + together)
        for start in reversed(range(0, length, step)):
            size, earlier = min(step, length - start), min(start, before)
            yield _Tile(
                (heads, slice(start * sharing, (start + size) * sharing)),
                (heads, slice(start - earlier if window else 0, start + size)),
                mask[: size * sharing, before - earlier : before + size],
            )


def _softmax(scores: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The keys' probabilities, in place, and each row's score over its sink's: the logit of what the keys share."""
    if sinks is None:
        return torch.softmax(scores, -1, out=scores), None
    largest = scores.amax(-1, keepdim=True)
    probs = torch.softmax(scores, -1, out=scores)
    lead = largest.float() - probs.amax(-1, keepdim=True).float().log() - sinks
    return probs.mul_(lead.sigmoid().to(probs.dtype)), lead


def _by_group(tensor: Tensor, groups: int) -> Tensor:
    """``[length, batch, heads, width]`` as ``[batch * groups, length * heads per group, width]``.

    The query heads that share a key head become rows of one matmul, so keys are never repeated.
    """
    length, batch, _, width = tensor.shape
    grouped = tensor.view(length, batch, groups, -1, width).permute(1, 2, 0, 3, 4).contiguous()
    return grouped.view(batch * groups, -1, width)


def _by_position(tensor: Tensor, length: int, batch: int) -> Tensor:
    """The inverse of :func:`_by_group`."""
    return tensor.reshape(len(tensor), length, -1).transpose(0, 1).reshape(length, batch, -1, tensor.shape[-1])


class _TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, scale: float, window: int | None
    ) -> Tensor:
        length, batch, groups, _ = key.shape
        grouped = [_by_group(tensor, groups) for tensor in (query, key, value)]
        q, k, v = map(widened, grouped)
        y = q.new_empty(*q.shape[:2], v.shape[2])
        offsets = None if sinks is None else _by_group(sinks.float()[:, None].expand(length, batch, -1, 1), groups)
        leads = None if offsets is None else torch.empty_like(offsets)
        keep = len(q) * q.shape[1] * min(length // 2, window or length) <= 2 * (q.numel() + k.numel() + v.numel())
        tiles, kept = list(_tiles(q, k, window)), []
        for tile in tiles:
            probs, lead = _softmax(tile.scores(q, k, scale), None if offsets is None else offsets[tile.queries])
            _store(y[tile.queries], probs, v[tile.keys])
            if leads is not None and lead is not None:
                leads[tile.queries] = lead
            if keep:
                kept.append(probs)
        output = _by_position(y, length, batch).to(query.dtype)
        # The inputs may be views, which would hold a whole projection.
        ctx.save_for_backward(leads, None if leads is None else output, *grouped, *kept)
        ctx.scale, ctx.window, ctx.tiles = scale, window, tiles
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        leads, output, *saved = ctx.saved_tensors
        q, k, v, *kept = map(widened, saved)
        length, batch = grad_output.shape[:2]
        grad_y = widened(_by_group(grad_output, len(k) // batch))
        grad_q = torch.empty_like(q)
        grad_k, grad_v = map(torch.zeros_like if ctx.window else torch.empty_like, (k, v))
        for index, tile in enumerate(ctx.tiles):
            queries, keys, add = tile.queries, tile.keys, bool(ctx.window) or tile.keys[1].stop < length
            probs = kept[index] if kept else _softmax(tile.scores(q, k, ctx.scale), None)[0]
            if leads is not None and not kept:
                probs.mul_(leads[queries].sigmoid().to(probs.dtype))
            _store(grad_v[keys], probs.mT, grad_y[queries], add=add)
            grad_scores = torch._softmax_backward_data(torch.bmm(grad_y[queries], v[keys].mT), probs, -1, probs.dtype)
            _store(grad_q[queries], grad_scores, k[keys], ctx.scale)
            _store(grad_k[keys], grad_scores.mT, q[queries], ctx.scale, add=add)
        grad_sinks = None
        if leads is not None:
            taken = _by_position(-leads, length, batch).sigmoid()[..., 0]
            grad_sinks = -(taken * (grad_output * output).sum(-1, dtype=taken.dtype)).sum((0, 1))
        grads = (_by_position(grad, length, batch).to(grad_output.dtype) for grad in (grad_q, grad_k, grad_v))
        return *grads, grad_sinks, None, None


def tiled_attention(
    query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, sinks: Tensor | None
) -> Tensor:
    """Causal attention over ``[length, batch, heads, width]`` tensors. Keys and values may have fewer heads."""
    y: Tensor = _TiledAttention.apply(query, key, value, sinks, scale, window)
    return y
