"""Sliding windows and attention sinks, put so that PyTorch's fused attention kernels can do them.

Tensors are `[sequence, batch, heads, width]`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from perf_recipes.runtime.backends.portable.matmul import widened

_SPARE = 8  # the fused CUDA kernels take widths in multiples of this


def with_sink(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """Widen the heads and put a position in front, whose key scores `sinks[head]` and whose value is zero.

    A sink is a score that takes part in the softmax and adds nothing, which is just what that position gives. The
    caller drops the first row of the result, and its spare columns.
    """
    query, key, value = (F.pad(tensor, (0, _SPARE, 0, 0, 0, 0, 1, 0)) for tensor in (query, key, value))
    query[..., -1] = sinks / scale
    key[0, ..., -1] = 1
    return query, key, value


def windowed_attention(
    query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float, *, window: int, sink: bool
) -> Tensor:
    """Each query sees the last `window` keys, its own included. With `sink`, all see the first position as well.

    Queries go in blocks of one window, each against its own keys and the block before, so the work is linear in the
    length.
    """
    first, dtype = int(sink), query.dtype
    length, batch, heads = len(query) - first, query.shape[1], query.shape[2]
    groups, blocks = key.shape[2], -(-length // window)

    def in_blocks(tensor: Tensor, before: int) -> Tensor:
        padded = F.pad(widened(tensor[first:]), (0, 0, 0, 0, 0, 0, before, blocks * window - length))
        return padded.unfold(0, before + window, window).mT  # [blocks, batch, heads, positions, width]

    def seen(tensor: Tensor) -> Tensor:
        always = widened(tensor[:first]).permute(1, 2, 0, 3).expand(blocks, -1, -1, -1, -1)
        return torch.cat([in_blocks(tensor, window), always], -2).flatten(0, 1)

    starts = torch.arange(blocks, device=query.device)[:, None, None] * window
    rows = starts + torch.arange(window, device=query.device)[:, None]
    columns = starts + torch.arange(-window, window, device=query.device)
    visible = F.pad((columns >= 0) & (columns <= rows) & (columns > rows - window), (0, first), value=True)
    # The heads that share a key become rows of one product, so keys are never repeated.
    mask = visible.repeat(1, heads // groups, 1).repeat_interleave(batch, 0)[:, None]
    rows_by_group = in_blocks(query, 0).reshape(blocks * batch, groups, -1, query.shape[-1])
    y = F.scaled_dot_product_attention(rows_by_group, seen(key), seen(value), mask, dropout, scale=scale)
    y = y.reshape(blocks, batch, heads, window, -1).permute(0, 3, 1, 2, 4).flatten(0, 1)
    return y[:length].to(dtype)
