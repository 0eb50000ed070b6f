"""Vocabulary-parallel cross-entropy that makes no copy of the logits."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from perf_recipes.runtime.backends.portable.fusion import fused

# FP32 temporaries cover this many logits at a time: within a CPU's cache, and enough to fill a GPU.
_CPU_BLOCK, _GPU_BLOCK = 2**18, 2**27


def _block_rows(logits: Tensor) -> int:
    return max(1, (_CPU_BLOCK if logits.is_cpu else _GPU_BLOCK) // logits.shape[-1])


@fused
def _log_normalizer(logits: Tensor) -> Tensor:
    return logits.float().logsumexp(-1, keepdim=True)


@fused
def _overwrite_with_gradient(logits: Tensor, normalizer: Tensor, scale: Tensor) -> None:
    logits.copy_(logits.float().sub_(normalizer).exp_().mul_(scale))  # in FP32, every step is in place


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        rows = logits.detach().reshape(-1, logits.shape[-1])
        local_labels = labels.reshape(-1, 1) - (0 if group is None else group.rank() * rows.shape[1])
        columns = local_labels.clamp(0, rows.shape[1] - 1)
        is_here = columns == local_labels
        normalizer = torch.cat([_log_normalizer(block) for block in rows.split(_block_rows(rows))])  # type: ignore[no-untyped-call]
        target = rows.gather(1, columns).float() * is_here
        if group is not None and group.size() > 1:
            gathered = normalizer.new_empty(group.size() * len(rows), 2)
            dist.all_gather_into_tensor(gathered, torch.cat([normalizer, target], 1), group=group)
            normalizers, targets = gathered.view(group.size(), -1, 2).chunk(2, -1)
            normalizer, target = normalizers.logsumexp(0), targets.sum(0)
        ctx.save_for_backward(rows, columns, is_here, normalizer, target)
        return normalizer.view(labels.shape) - target.view(labels.shape)

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        rows, columns, is_here, normalizer, target = ctx.saved_tensors
        scale, size = grad_loss.reshape(-1, 1), _block_rows(rows)
        for block in zip(rows.split(size), normalizer.split(size), scale.split(size), strict=True):  # type: ignore[no-untyped-call]
            _overwrite_with_gradient(*block)
        # Taken apart from the rest, since a probability near one would lose its distance from one in BF16.
        at_label = (torch.expm1(target - normalizer) * scale).to(rows.dtype)
        rows.scatter_(1, columns, torch.where(is_here, at_label, rows.gather(1, columns)))
        return rows.view(*grad_loss.shape, -1), None, None


def cross_entropy(logits: Tensor, labels: Tensor, tp_group: dist.ProcessGroup | None = None) -> Tensor:
    """Each token's FP32 loss, from this rank's slice of the vocabulary.

    The backward pass turns ``logits`` into their own gradient, so they cannot be read after it.
    """
    loss: Tensor = _CrossEntropy.apply(logits, labels, tp_group)
    return loss
