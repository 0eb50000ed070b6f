"""`mamba_ssm` and `causal_conv1d`.

Both are published as source that needs a CUDA compiler, so unlike Transformer Engine's, their Python is stood in for
too. The stand-ins keep for the backward pass what the real functions keep.
"""

from typing import Any

import torch

from perf_recipes.rehearsal.gpu.matmuls import PRECISIONS
from perf_recipes.rehearsal.gpu.memory import empty, like
from perf_recipes.rehearsal.ledger import LEDGER, Matmul, Role
from perf_recipes.rehearsal.stand_ins.library import VERSIONS, absent, in_place, provide, require


def count_scan(role: Role, outputs: torch.Tensor, state: int) -> None:
    """Enter a scan at the cost that `flops_per_token` gives it: the kernels' own count depends on their tiling."""
    flops = 7 * outputs.numel() * state * (1 if role == "forward" else 2)
    LEDGER.multiplied(Matmul("scan", None, role, PRECISIONS[outputs.dtype]), flops)


class _Kernel(torch.autograd.Function):
    """Returns a tensor of `shape`, and keeps its inputs. A scan, which has a `state` size, keeps its output too."""

    @staticmethod
    def forward(ctx: Any, shape: tuple[int, ...], state: int, *inputs: Any) -> torch.Tensor:
        output = empty(shape, inputs[0].dtype)
        ctx.state = state
        ctx.save_for_backward(like(output) if state else None, *inputs)
        if state:
            count_scan("forward", output, state)
        return output

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        if ctx.state:
            count_scan("input gradient", grad, ctx.state)
        return None, None, *(None if kept is None else like(kept) for kept in ctx.saved_tensors[1:])


_run: Any = _Kernel.apply


def _conv_and_scan(
    projected: torch.Tensor, weight: torch.Tensor, bias: Any, dt_bias: Any, A: Any, D: Any, *more: Any, **options: Any
) -> Any:
    inner = len(A) * (options.get("headdim") or D.shape[1])
    require(projected.shape[-1] == inner + len(weight) + len(A), "zxbcdt does not hold z, xBC and dt")
    require(len(A) % options["ngroups"] == 0, "nheads must be divisible by ngroups")
    state = (len(weight) - inner) // (2 * options["ngroups"])
    return _run((*projected.shape[:2], inner), state, projected, weight, bias, dt_bias, A, D)


def _scan(x: torch.Tensor, dt: Any, A: Any, B: Any, C: Any, chunk_size: int, **options: Any) -> Any:
    return _run(x.shape, B.shape[-1], x, dt, A, B, C, *(options.get(name) for name in ("D", "z", "dt_bias")))


def _convolve(x: torch.Tensor, weight: torch.Tensor, bias: Any = None, **options: Any) -> Any:
    require(2 <= weight.shape[-1] <= 4, "causal_conv1d only supports width between 2 and 4")
    return _run(x.shape, 0, x, weight, bias)


def _convolve_forward(x: torch.Tensor, *others: Any) -> torch.Tensor:
    return empty((x.shape[0], x.shape[2], x.shape[1]), x.dtype).transpose(1, 2)


def _convolve_backward(x: torch.Tensor, weight: Any, bias: Any, grad: Any, *others: Any) -> tuple[Any, ...]:
    grad_x = others[3] if others[3] is not None else _convolve_forward(x)
    return grad_x, like(weight), None if bias is None else like(bias), None


class RMSNorm(torch.nn.Module):
    """The gated norm after the scan."""

    def __init__(
        self, hidden_size: int, eps: float = 1e-5, group_size: int | None = None, device: Any = None, **options: Any
    ) -> None:
        super().__init__()
        self.eps, self.group_size, self.norm_before_gate = eps, group_size, options.get("norm_before_gate", True)
        self.weight = torch.nn.Parameter(torch.empty(hidden_size, device=device, dtype=options.get("dtype")))
        self.register_parameter("bias", None)

    def reset_parameters(self) -> None:
        torch.nn.init.ones_(self.weight)

    def forward(self, x: torch.Tensor, z: torch.Tensor | None = None) -> Any:
        LEDGER.used("mamba_ssm.rmsnorm_fn")
        return _run(x.shape, 0, x, self.weight, z)


def install() -> None:
    """Provide both packages."""
    provide("mamba_ssm", __version__=VERSIONS["mamba-ssm"])
    provide("mamba_ssm.ops")
    provide("mamba_ssm.ops.triton")
    provide("mamba_ssm.ops.triton.layernorm_gated", RMSNorm=RMSNorm)
    provide(
        "mamba_ssm.ops.triton.ssd_combined",
        {"mamba_split_conv1d_scan_combined": _conv_and_scan, "mamba_chunk_scan_combined": _scan},
    )
    provide(
        "causal_conv1d",
        {"causal_conv1d_fn": _convolve},
        causal_conv1d_update=absent("causal_conv1d.causal_conv1d_update"),
        __version__=VERSIONS["causal-conv1d"],
    )
    provide(
        "causal_conv1d.cpp_functions",
        {
            "causal_conv1d_fwd_function": _convolve_forward,
            "causal_conv1d_bwd_function": _convolve_backward,
            "_causal_conv1d_fwd_cpp": in_place,
        },
    )
