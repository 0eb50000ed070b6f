"""Mixture-of-Kittens, the megakernel that dispatches tokens, runs all experts and combines their outputs."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from perf_recipes.rehearsal.gpu.collectives import enter
from perf_recipes.rehearsal.gpu.memory import empty, like
from perf_recipes.rehearsal.ledger import LEDGER, Matmul, Role
from perf_recipes.rehearsal.stand_ins.library import provide, require


@dataclass(frozen=True, slots=True)
class _Config:
    fwd_num_comm_sms: int = 40
    bwd_num_comm_sms: int = 28
    minibatch_size: int = 4096
    macrobatch_size: int = 131072
    schedule_capacity_multiplier: float = 0.5
    all_gather_top_experts_chunk_bytes: int = 2048


def _workspace(
    config: _Config, group: Any, *, num_local_tokens: int, hidden_size: int, topk: int, **options: Any
) -> Any:
    """Its buffers are symmetric memory, which PyTorch's allocator does not count."""
    require(num_local_tokens >= 512 and num_local_tokens % 256 == 0, "a rank's tokens must be 512, 768, 1024, ...")
    require(hidden_size % 256 == 0, "the hidden size must be a multiple of 256")
    return SimpleNamespace(group=group, routed=num_local_tokens * topk)


def _schedule(workspace: Any, config: _Config, top_experts: torch.Tensor, **options: Any) -> torch.Tensor:
    capacity = workspace.routed * max(2, workspace.group.size() * config.schedule_capacity_multiplier)
    return empty((2, int(capacity)), torch.int32)


def _rows(config: _Config, width: int, weight: Any) -> torch.Tensor:
    """A macrobatch of routed rows, in the weights' precision."""
    if hasattr(weight, "scale"):
        return empty((config.macrobatch_size, width + width // 32), torch.uint8)
    return empty((config.macrobatch_size, width), torch.bfloat16)


def _count(workspace: Any, x: torch.Tensor, inner: int, weight: Any, *roles: Role) -> None:
    for _ in ("dispatch", "combine"):
        enter("all_to_all", workspace.group, workspace.routed * x.shape[1] * x.element_size())
    precision = "mxfp8" if hasattr(weight, "scale") else "bf16"
    for role in roles:
        for shape in ((2 * inner, x.shape[1]), (x.shape[1], inner)):
            LEDGER.multiplied(Matmul("experts", shape, role, precision), 2 * workspace.routed * shape[0] * shape[1])
            LEDGER.multiplied(Matmul("linear", shape, role, "bf16"), 2 * len(x) * shape[0] * shape[1])


def _forward(config: _Config, workspace: Any, schedule: Any, x: Any, probs: Any, *weights: Any, **options: Any) -> Any:
    (inner, hidden), routed = weights[0].shape, weights[-1]
    kept = [_rows(config, width, routed) for width in (hidden, inner, inner, inner)], empty((3, len(x), inner), x.dtype)
    _outputs = like(x), empty((config.macrobatch_size, hidden), x.dtype)
    _count(workspace, x, inner, routed, "forward")
    return like(x), kept


def _backward(
    config: _Config,
    workspace: Any,
    schedule: Any,
    kept: Any,
    grad: Any,
    x: Any,
    probs: Any,
    *weights: Any,
    **options: Any,
) -> tuple[torch.Tensor, ...]:
    (inner, hidden), routed = weights[0].shape, weights[-1]
    _gradients = (
        empty((config.macrobatch_size + len(x), hidden + inner), x.dtype),
        empty((2, len(x), inner), x.dtype),
        [_rows(config, width, routed) for width in (inner, inner, hidden * hasattr(routed, "scale"))],
    )
    _count(workspace, x, inner, routed, "input gradient", "weight gradient")
    return like(x), like(probs)


def _table(tensors: list[torch.Tensor]) -> torch.Tensor:
    return empty((len(tensors), 128), torch.uint8)  # a TMA descriptor for each expert


def install() -> None:
    """Provide what Megatron-Core's adapter imports."""
    provide("mok")
    kernels: dict[str, Any] = {"build_schedule": _schedule, "forward": _forward, "backward": _backward}
    provide("mok.functional", kernels, MoKConfig=_Config, SplitRoutedWeight=SimpleNamespace, get_workspace=_workspace)
    tables = (
        "d_weight_storage_table",
        "weight_storage_table_bf16",
        "weight_storage_table_mxfp8",
        "scale_storage_table",
    )
    provide("mok.ops", {f"make_routed_{name}": _table for name in tables})
