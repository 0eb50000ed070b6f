"""The gated delta rule as matmuls over chunks (Yang, Kautz and Hatamizadeh 2025, section 3.3).

Each head carries a state. A token decays it by ``exp(g)``, adds ``outer(k, u)`` with ``u = beta * (v - k @ state)``,
and emits ``q @ state``. Within a chunk the updates ``u`` solve one triangular system, so only the state passes from
chunk to chunk. Value heads that share a key head share its products.

Chunked tensors are ``[chunk, batch * key head, value head of that key, position, width]``. The backward pass is written
out, so that it keeps only the inputs, the updates, the inverted triangles and the chunks' first states.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_CHUNK = 32
_GPU_CHUNK = 64  # its chunks run one after another, and each is a few kernel launches
_LOG_FLOOR = -25.0  # far under FP32's resolution, and three such decays in a product are not yet a slow denormal


class _Decays(NamedTuple):
    """What is left of a write: at each later position, and at the chunk's end; and of the chunk's first state."""

    pairwise: Tensor
    to_end: Tensor
    from_start: Tensor


def _decay(log: Tensor) -> Tensor:
    return log.clamp(_LOG_FLOOR, 0).exp_()


def _decays(g: Tensor) -> _Decays:
    log = g.cumsum(-2)
    return _Decays(_decay(log - log.mT).tril_(), _decay(log[..., -1:, :] - log), _decay(log))


def _chunked(tensor: Tensor, key_heads: int, size: int) -> Tensor:
    """From ``[batch, length, head, width]``, in FP32. Padding with zeros changes no earlier output."""
    if padding := -tensor.shape[1] % size:
        tensor = F.pad(tensor, (0, 0, 0, 0, 0, padding))
    split = torch.unflatten(torch.unflatten(tensor, 2, (key_heads, -1)), 1, (-1, size)).permute(1, 0, 3, 4, 2, 5)
    return split.to(torch.float32, memory_format=torch.contiguous_format, copy=True).flatten(1, 2)


def _unchunked(tensor: Tensor, batch: int, length: int, dtype: torch.dtype) -> Tensor:
    joined = torch.unflatten(tensor, 1, (batch, -1)).permute(1, 0, 4, 2, 3, 5)
    return joined.to(dtype, memory_format=torch.contiguous_format, copy=True).flatten(3, 4).flatten(1, 2)[:, :length]


def _heads(tensor: Tensor) -> Tensor:
    """One axis for all heads, after the chunks', as `bmm` wants."""
    return tensor.flatten(1, 2)


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        (batch, length, key_heads, width), dtype = inputs[0].shape, inputs[2].dtype
        size = _GPU_CHUNK if inputs[0].is_cuda else _CHUNK
        q, k, v, g, beta = (_chunked(tensor, key_heads, size) for tensor in inputs)
        q *= width**-0.5
        decays = _decays(g)
        # Decay scales the system's rows and columns alike, so it can be applied after inverting.
        identity = torch.eye(size, device=q.device).expand_as(decays.pairwise)
        inverse = torch.linalg.solve_triangular(beta * (k @ k.mT), identity, upper=False, unitriangular=True)
        inverse = decays.pairwise * inverse
        solve, reading, writing = _heads(inverse * beta.mT), _heads(k * decays.from_start), _heads(k * decays.to_end)
        kept, updates = _heads(decays.from_start)[..., -1:, :], torch.empty_like(v)
        states = v.new_empty(*v.shape[:3], width, v.shape[-1])
        states[0] = 0
        for index, (state, update, error) in enumerate(zip(_heads(states), _heads(updates), _heads(v), strict=True)):
            torch.bmm(solve[index], error.baddbmm_(reading[index], state, alpha=-1), out=update)
            if index + 1 < len(states):
                torch.mul(state, kept[index], out=_heads(states)[index + 1]).baddbmm_(writing[index].mT, update)
        output = ((q @ k.mT) * decays.pairwise) @ updates
        output.flatten(0, 2).baddbmm_((q * decays.from_start).flatten(0, 2), states.flatten(0, 2))
        ctx.save_for_backward(q, k, v, g, beta, inverse, updates, states)  # `v` now holds the errors
        ctx.dtypes = [tensor.dtype for tensor in inputs]
        return _unchunked(output, batch, length, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        q, k, errors, g, beta, inverse, updates, states = ctx.saved_tensors
        batch, length = grad.shape[:2]
        grad, decays = _chunked(grad, q.shape[1] // batch, q.shape[-2]), _decays(g)
        scores, overlaps = q @ k.mT, k @ k.mT
        asking, reading, writing = q * decays.from_start, k * decays.from_start, k * decays.to_end
        kept = decays.from_start[..., -1:, :]

        # Back through the chunks: `later` is the gradient of the state that a chunk leaves.
        grad_updates, grad_solved = (scores * decays.pairwise).mT @ grad, torch.empty_like(grad)
        later, strong_reading = torch.empty_like(states), _heads(reading * beta)
        later[-1] = 0
        for index in reversed(range(len(states))):
            leaving, whole, solved = _heads(later)[index], _heads(grad_updates)[index], _heads(grad_solved)[index]
            torch.bmm(_heads(inverse)[index].mT, whole.baddbmm_(_heads(writing)[index], leaving), out=solved)
            if index:
                entering = torch.mul(leaving, _heads(kept)[index], out=_heads(later)[index - 1])
                entering.baddbmm_(_heads(asking)[index].mT, _heads(grad)[index])
                entering.baddbmm_(strong_reading[index].mT, solved, alpha=-1)

        grad_v = grad_solved * beta
        grad_scores = (grad @ updates.mT).mul_(decays.pairwise)
        grad_system = (grad_solved @ updates.mT).mul_(decays.pairwise).tril_(-1).neg_()
        grad_beta = (grad_solved * errors).sum(-1, keepdim=True) + (grad_system * overlaps).sum(-1, keepdim=True)
        grad_overlaps = grad_system.mul_(beta)
        grad_q = (grad @ states.mT).mul_(decays.from_start)
        grad_k = (grad_v @ states.mT).mul_(-decays.from_start)
        grad_written = (updates @ later.mT).mul_(decays.to_end)

        # Each decay is the exponential of a difference of two running sums.
        pairs, written = torch.addcmul(grad_scores * scores, grad_overlaps, overlaps), _row_dots(grad_written, k)
        grad_log = (pairs.sum(-1) - pairs.sum(-2))[..., None] + _row_dots(grad_q, q) + _row_dots(grad_k, k) - written
        grad_log[..., -1:, :] += written.sum(-2, keepdim=True) + kept * (later * states).sum((-2, -1), keepdim=True)
        grad_g = grad_log.flip(-2).cumsum(-2).flip(-2)

        grad_scores, grad_overlaps = grad_scores.sum(2, keepdim=True), grad_overlaps.sum(2, keepdim=True)
        grad_q = (grad_q.sum(2, keepdim=True) + grad_scores @ k).mul_(q.shape[-1] ** -0.5)
        grad_k = grad_k.add_(grad_written).sum(2, keepdim=True) + grad_scores.mT @ q
        grad_k += (grad_overlaps + grad_overlaps.mT) @ k
        grads = (grad_q, grad_k, grad_v, grad_g, grad_beta)
        return tuple(_unchunked(one, batch, length, dtype) for one, dtype in zip(grads, ctx.dtypes, strict=True))


def _row_dots(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(-1, keepdim=True)


def chunked_delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """``q`` and ``k`` are ``[batch, length, key head, width]``, and ``v`` has a multiple of those heads.

    ``g`` and ``beta`` have a number for each position and value head. Queries are scaled by the root of their width.
    """
    output: Tensor = _DeltaRule.apply(q, k, v, g[..., None], beta[..., None])
    return output
