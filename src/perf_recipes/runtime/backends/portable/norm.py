"""RMSNorm and LayerNorm that work under sequence parallelism, and Mamba's grouped norm."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor, nn

from perf_recipes.runtime.backends.portable.fusion import fused
from perf_recipes.runtime.backends.portable.parameters import initial_device, replicated


@fused
def _normalize(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    scale = torch.rsqrt(length.square() / x.shape[-1] + eps)
    return (x * scale).mul_(weight).to(x.dtype), scale


@fused
def _normalize_backward(grad_y: Tensor, x: Tensor, weight: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    unit = x * scale
    product = grad_y * unit
    grad_weight = product.sum_to_size(weight.shape).to(weight.dtype, copy=True)
    along_unit = product.mul_(weight).mean(-1, keepdim=True)
    grad_x = unit.mul_(-along_unit).addcmul_(grad_y, weight).mul_(scale)
    return grad_x.to(x.dtype), grad_weight


class _RmsNorm(torch.autograd.Function):
    """Keeps its input and one number per row, where autograd would keep FP32 intermediates too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        y, scale = _normalize(x, weight, eps)
        ctx.save_for_backward(x, weight, scale)
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        return *_normalize_backward(grad_y, *ctx.saved_tensors), None


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalise the last dimension of ``x`` in FP32, and multiply by ``weight``, which broadcasts."""
    if x.is_cuda and weight.dim() == 1 and weight.dtype == x.dtype:
        return F.rms_norm(x, weight.shape, weight, eps)  # one kernel each way
    y: Tensor = _RmsNorm.apply(x, weight, eps)
    return y


class Norm(nn.Module):
    """The norm that ``config.normalization`` names."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.eps = eps
        self.zero_centered: bool = config.layernorm_zero_centered_gamma
        zeros = torch.zeros(hidden_size, dtype=config.params_dtype, device=initial_device(config))
        self.weight = replicated(zeros + (0 if self.zero_centered else 1), config)
        self.bias = replicated(zeros, config) if config.normalization == "LayerNorm" else None

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)  # the residual stream may be FP32 when the layers are not
        weight = self.weight + 1 if self.zero_centered else self.weight
        if self.bias is None:
            return rms_norm(x, weight, self.eps)
        return F.layer_norm(x, weight.shape, weight, self.bias, self.eps)


class GroupNorm(nn.Module):
    """The norm half of Mamba-2's gated norm: RMSNorm within each group of channels. The scan applies the gate."""

    tp_group: dist.ProcessGroup  # set by the mixer

    def __init__(
        self, size: int, *, eps: float, group_size: int, device: torch.device | int, dtype: torch.dtype, **_: object
    ) -> None:
        super().__init__()
        self.eps, self.group_size = eps, group_size
        self.weight = nn.Parameter(torch.ones(size, device=device, dtype=dtype))

    def forward(self, x: Tensor) -> Tensor:
        groups = x.reshape(*x.shape[:-1], -1, self.group_size)
        return rms_norm(groups, self.weight.view(-1, self.group_size), self.eps).flatten(-2)

    def sharded_state_dict(self, prefix: str, sharded_offsets: tuple[Any, ...], metadata: dict[str, Any]) -> Any:
        """Each tensor-parallel rank holds its own groups' weights."""
        return make_sharded_tensors_for_checkpoint(
            {"weight": self.weight},
            prefix,
            {"weight": 0},
            sharded_offsets,
            tp_group=self.tp_group,
            dp_cp_group=metadata["dp_cp_group"],
        )
