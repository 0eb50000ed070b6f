"""The Mamba-2 recurrence as matmuls over chunks (the state space duality of Dao and Gu, 2024).

Each head carries ``state = exp(dt * rate) * state + dt * outer(b, x)`` and emits ``c @ state``. Within a chunk
that is attention with decaying weights, and only the state at each chunk's end passes to later ones.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from perf_recipes.runtime.backends.portable.fusion import fused_on_cuda

# A decay below exp(-40) is far under FP32's resolution, and stopping there keeps slow denormals out of the matmuls.
_LOG_FLOOR = -40.0


def _decay(log: Tensor) -> Tensor:
    return log.clamp(_LOG_FLOOR, 0).exp()


def _chunks(tensor: Tensor, size: int) -> Tensor:
    """``[batch, length, group, ...]`` as ``[batch, group, chunk, position, ...]``. Zero padding changes no state."""
    if padding := -tensor.shape[1] % size:
        tensor = F.pad(tensor, (0, 0) * (tensor.dim() - 2) + (0, padding))
    return tensor.reshape(len(tensor), -1, size, *tensor.shape[2:]).movedim(3, 1)


@fused_on_cuda
def chunked_scan(x: Tensor, dt: Tensor, rate: Tensor, b: Tensor, c: Tensor, chunk_size: int) -> Tensor:
    """The recurrence's outputs, shaped like ``x``.

    Args:
        x: ``[batch, length, heads, width]``.
        dt: Positive step sizes in FP32, ``[batch, length, heads]``.
        rate: Negative decay rates in FP32, ``[heads]``.
        b: What writes the state, ``[batch, length, groups, state]``. Consecutive heads share a group.
        c: What reads it, likewise.
        chunk_size: Changes the speed, not the result.
    """
    batch, length, heads, width = x.shape
    groups, dtype = b.shape[2], x.dtype
    b, c = _chunks(b, chunk_size).contiguous(), _chunks(c, chunk_size).contiguous()
    # From here on: [batch, group, chunk, position, head, width].
    log = _chunks((dt * rate).view(batch, length, groups, -1), chunk_size).cumsum(3)
    inputs = _chunks((x * dt[..., None]).to(dtype).view(batch, length, groups, -1, width), chunk_size)

    by_head = log.mT.contiguous()
    weights = _decay(by_head[..., :, None] - by_head[..., None, :]) * (c @ b.mT).tril()[:, :, :, None]
    within = (weights.to(dtype) @ inputs.transpose(3, 4)).transpose(3, 4)

    total = log[:, :, :, -1:]
    written = b.mT @ (inputs * _decay(total - log)[..., None]).to(dtype).flatten(4)
    written = written.view(*written.shape[:4], -1, width)
    states = [torch.zeros_like(written[:, :, 0], dtype=torch.float32)]
    for added, kept in zip(written.unbind(2)[:-1], _decay(total)[..., None].unbind(2), strict=False):
        states.append(torch.addcmul(added, states[-1], kept))
    carried = (c @ torch.stack(states, 2).to(dtype).flatten(4)).view(within.shape)

    y = torch.addcmul(within, carried, _decay(log)[..., None]).to(dtype)
    return y.movedim(1, 3).reshape(batch, -1, heads, width)[:, :length]
