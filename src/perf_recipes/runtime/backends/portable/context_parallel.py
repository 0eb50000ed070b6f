"""Attention over a sequence that ranks share: each trades its positions of all heads for all positions of some heads.

Tensors are `[sequence, batch, heads, width]`. A rank holds one early and one late piece of the sequence.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.tensor_parallel.mappings import all_to_all
from torch import Tensor

type Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
"""Takes query, key, value and sinks, and gives `[sequence, batch, heads * value width]`."""


def _pieces(size: int, device: torch.device) -> Tensor:
    """The pieces' places in the sequence, in the order of their ranks."""
    return torch.tensor([place for rank in range(size) for place in (rank, 2 * size - 1 - rank)], device=device)


def _to_whole_sequence(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    by_receiver = torch.unflatten(x, 2, (group.size(), -1)).movedim(2, 0).contiguous()
    by_sender: Tensor = all_to_all(group, by_receiver).flatten(0, 1)
    pieces = torch.unflatten(by_sender, 0, (2 * group.size(), -1))
    return pieces[_pieces(group.size(), x.device).argsort()].flatten(0, 1)


def _to_all_heads(y: Tensor, group: dist.ProcessGroup) -> Tensor:
    by_receiver = torch.unflatten(y, 0, (2 * group.size(), -1))[_pieces(group.size(), y.device)]
    by_sender: Tensor = all_to_all(group, by_receiver.reshape(group.size(), -1, *y.shape[1:]))
    return by_sender.movedim(0, 2).flatten(2)


def attend_together(
    attend: Attend, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, group: dist.ProcessGroup
) -> Tensor:
    """What `attend` would give for this rank's positions, were the whole sequence here."""
    heads, size = query.shape[2], group.size()
    if key.shape[2] % size:  # key heads cannot be shared out, so each query head takes a copy of its own
        key, value = (t.repeat_interleave(heads // t.shape[2], 2) for t in (key, value))
    if spare := -heads % size:
        query, key, value = (F.pad(t, (0, 0, 0, spare)) for t in (query, key, value))
    mine = None if sinks is None else F.pad(sinks, (0, spare)).chunk(size)[group.rank()]
    query, key, value = (_to_whole_sequence(t, group) for t in (query, key, value))
    return _to_all_heads(attend(query, key, value, mine), group)[..., : heads * value.shape[-1]]
