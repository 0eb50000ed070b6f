"""NCCL's expert-parallel exchange. Its own communication memory lies outside torch, and is not counted."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from perf_recipes.rehearsal.gpu import collectives, values
from perf_recipes.rehearsal.gpu.memory import empty
from perf_recipes.rehearsal.ledger import LEDGER
from perf_recipes.rehearsal.routing import even_shares
from perf_recipes.rehearsal.stand_ins.library import in_place, require


@dataclass(slots=True)
class _Context:
    group: Any = None
    max_tokens: int = 0
    topk: int = 0
    zero_copy: bool = False


_context = _Context()


def _initialize(communicator: int, group_name: str, experts: int, max_tokens: int, *options: Any) -> None:
    group = torch.distributed.distributed_c10d._resolve_process_group(group_name)  # type: ignore[attr-defined,arg-type]
    require(experts % group.size() == 0, f"num_experts ({experts}) must be divisible by ep_size ({group.size()})")
    _context.group, _context.max_tokens, _context.zero_copy = group, max_tokens, options[4]


def _prepare(handle: Any, choices: torch.Tensor, counts: torch.Tensor, topk: int, alignment: int, total: Any) -> int:
    require(len(choices) <= _context.max_tokens, f"{len(choices)} tokens exceed max_tokens_per_rank")
    _context.topk, LEDGER.routed_rows = topk, choices.numel()
    shares = even_shares(choices.numel(), len(counts), alignment)
    values.write(counts, shares)
    if total.is_cuda:
        values.write(total, sum(shares))
    else:
        total.fill_(sum(shares))
    return sum(shares)


def _exchange(op: str, local: torch.Tensor) -> None:
    """`local` has a row for each of this rank's own tokens, and each travels once for each of its experts."""
    collectives.enter(op, _context.group, local.nbytes * _context.topk)


def _prepare_and_dispatch(
    handle: Any,
    choices: torch.Tensor,
    tokens: torch.Tensor,
    weights: torch.Tensor,
    counts: torch.Tensor,
    total: torch.Tensor,
    topk: int,
    alignment: int,
    received: torch.Tensor | None = None,
    *other_outputs: Any,
    tokens_scale_inv: torch.Tensor | None = None,
) -> list[torch.Tensor]:
    rows = _prepare(handle, choices, counts, topk, alignment, total)
    _exchange("ncclep_dispatch", tokens)
    if received is not None:
        return []
    LEDGER.read_on_host()  # without a fixed capacity it waits for the count, to size what it returns
    scales = [] if tokens_scale_inv is None else [empty((rows, tokens_scale_inv.shape[1]), tokens_scale_inv.dtype)]
    return [empty((rows, tokens.shape[1]), tokens.dtype), empty([rows], weights.dtype), *scales]


KERNELS: dict[str, Callable[..., Any]] = {
    "get_nccl_comm_ptr": lambda group: 1,
    "ep_initialize": _initialize,
    "ep_finalize": in_place,
    "ep_get_zero_copy": lambda: _context.zero_copy,
    "ep_handle_mem_size": lambda topk, alignment: 8 * topk * _context.max_tokens,  # a guess: an index for each route
    "ep_prepare": _prepare,
    "ep_prepare_and_dispatch": _prepare_and_dispatch,
    "ep_dispatch": lambda handle, choices, tokens, *others: _exchange("ncclep_dispatch", tokens),
    "ep_combine": lambda handle, expert_out, result, *others: _exchange("ncclep_combine", result),
    "ep_dispatch_bwd": lambda handle, grad, grad_weights, result, *others: _exchange("ncclep_combine", result),
    "ep_combine_bwd": lambda handle, grad, *others: _exchange("ncclep_dispatch", grad),
}
