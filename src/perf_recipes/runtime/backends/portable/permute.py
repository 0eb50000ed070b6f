"""Copy tokens out to their experts and add the results back up, by reading rows and never scattering them.

A scatter is a GPU's slowest way to move rows, adds in no fixed order, and in BF16 rounds after every term.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _sum_by_token(copies: Tensor, tokens: Tensor, count: int) -> Tensor:
    in_order, rows = tokens.sort(stable=True)
    starts = torch.searchsorted(in_order, torch.arange(count, device=tokens.device))
    return F.embedding_bag(rows, copies.detach().contiguous(), starts, mode="sum")


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor) -> Tensor:
        ctx.tokens, ctx.count = tokens, len(x)
        return x.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _sum_by_token(grad, ctx.tokens, ctx.count), None


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, copies: Tensor, tokens: Tensor, count: int) -> Tensor:
        ctx.tokens = tokens
        return _sum_by_token(copies, tokens, count)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, ctx.tokens), None, None


def spread(x: Tensor, tokens: Tensor) -> Tensor:
    """``x[tokens]``."""
    copies: Tensor = _Spread.apply(x, tokens)
    return copies


def collect(copies: Tensor, tokens: Tensor, count: int) -> Tensor:
    """For each of ``count`` tokens, the sum of the rows of ``copies`` that ``tokens`` assigns to it."""
    total: Tensor = _Collect.apply(copies, tokens, count)
    return total
