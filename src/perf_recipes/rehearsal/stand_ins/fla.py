"""flash-linear-attention, whose kernels are Triton's. The stand-ins keep and allocate what its functions do."""

from typing import Any

import torch

from perf_recipes.rehearsal.gpu.matmuls import PRECISIONS
from perf_recipes.rehearsal.gpu.memory import empty, like
from perf_recipes.rehearsal.ledger import LEDGER, Matmul, Role
from perf_recipes.rehearsal.stand_ins.library import VERSIONS, provide, require

_CHUNK = 64


def _count(role: Role, multiply_adds: int, dtype: torch.dtype) -> None:
    """At the cost that `flops_per_token` gives it: the kernels' own count depends on their tiling."""
    LEDGER.multiplied(Matmul("scan", None, role, PRECISIONS[dtype]), multiply_adds * (2 if role == "forward" else 4))


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        _count("forward", x.numel() * weight.shape[1], x.dtype)
        return empty(x.shape, x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, ...]:
        x, weight = ctx.saved_tensors
        _count("input gradient", x.numel() * weight.shape[1], x.dtype)
        return empty(x.shape, x.dtype), like(weight)


class _Unit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(y := like(x), empty(x.shape[:-1], torch.float32))
        return y

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        return like(ctx.saved_tensors[0])


def _states(k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return empty((len(v), -(-v.shape[1] // _CHUNK), v.shape[2], k.shape[3], v.shape[3]), k.dtype)


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Any, k: Any, v: Any, g: Any, beta: Any) -> torch.Tensor:
        ctx.save_for_backward(q, k, v, like(g), beta, empty((*v.shape[:3], _CHUNK), k.dtype))
        _workspace = like(k), like(v), like(v), _states(k, v)
        _count("forward", 4 * v.numel() * v.shape[3], v.dtype)
        return like(v)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, ...]:
        _q, k, v, *_ = operands = ctx.saved_tensors[:5]
        _workspace = *(like(one) for one in (k, k, k, v, v, v)), _states(k, v), _states(k, v)
        _count("input gradient", 4 * v.numel() * v.shape[3], v.dtype)
        return tuple(like(one) for one in operands)


def _convolve(x: torch.Tensor, weight: torch.Tensor, **options: Any) -> tuple[Any, None]:
    return _Convolution.apply(x, weight), None


def _unit(x: torch.Tensor) -> Any:
    return _Unit.apply(x)


def _delta_rule(q: Any, k: Any, v: Any, g: Any, beta: Any, cu_seqlens: Any = None, **options: Any) -> tuple[Any, None]:
    require(q.shape == k.shape and v.shape[2] % q.shape[2] == 0, "value heads must be a multiple of key heads")
    require(k.shape[3] <= 256, "the kernel does not support keys wider than 256")
    require(cu_seqlens is None or len(q) == 1, "packed sequences must have a batch size of 1")
    return _DeltaRule.apply(q, k, v, g, beta), None


def install() -> None:
    """Provide what Megatron-Core's gated delta net imports."""
    provide("fla", __version__=VERSIONS["fla-core"])
    provide("fla.modules")
    provide("fla.modules.convolution", {"causal_conv1d": _convolve})
    provide("fla.modules.l2norm", {"l2norm": _unit})
    provide("fla.ops")
    provide("fla.ops.gated_delta_rule", {"chunk_gated_delta_rule": _delta_rule})
