"""The L2 norm of the whole model's weights. Megatron-LM's function for it needs that program's global arguments."""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import param_is_not_gtp_duplicate, param_is_not_tensor_parallel_duplicate
from megatron.core.transformer.module import param_is_not_shared

from perf_recipes.runtime.optimizer import optimizer_parts


@torch.no_grad()
def weight_norm(optimizer: Any, device: torch.device) -> float:
    """Over the optimizer's copies, each counted once as for the gradient norm. Every rank must call it."""
    total = torch.zeros((), device=device)
    for part in optimizer_parts(optimizer):
        squares = torch.zeros((), device=device)
        for weight in part.get_parameters():
            if _counts_here(weight, part):
                shard = getattr(weight, "_local_tensor", weight)  # Megatron-FSDP's are DTensors
                squares += torch.linalg.vector_norm(shard, dtype=torch.float32).square()
        dist.all_reduce(squares, group=part.get_grad_stats_parallel_group())
        total += squares
    return float(total.sqrt())


def _counts_here(weight: torch.Tensor, optimizer: Any) -> bool:
    def groups(*names: str) -> dict[str, Any]:
        return {name: getattr(optimizer, name, None) for name in names}

    return bool(
        param_is_not_shared(weight)
        and param_is_not_tensor_parallel_duplicate(weight, **groups("tp_group", "expert_tp_group"))
        and param_is_not_gtp_duplicate(weight, **groups("gtp_group", "expert_gtp_group"))
    )
