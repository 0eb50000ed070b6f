"""The memory that a run really uses."""

import resource

import torch
import torch.distributed as dist

from perf_recipes.runtime.record import PeakMemory

_GIB = 2**30


def is_due(steps_taken: int) -> bool:
    """After the first step, in case it is the only one; once graphs have been captured; and now and then."""
    return steps_taken in (1, 10) or steps_taken % 100 == 0


def measure(device: torch.device) -> PeakMemory:
    """Every rank must call it. It costs a collective and a host read, so it is no part of an ordinary step."""
    if device.type == "cuda":
        own = [torch.cuda.max_memory_allocated(device), torch.cuda.max_memory_reserved(device)]
    else:
        own = [resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, 0]
    table = torch.zeros(dist.get_world_size(), 2, device=device)
    table[dist.get_rank()] = torch.tensor(own) / _GIB
    dist.all_reduce(table)
    allocated, reserved = zip(*table.tolist(), strict=True)
    return PeakMemory(max(allocated), max(reserved) or None, allocated.index(max(allocated)))
