"""Time collectives with torch.distributed, and print them as nccl-tests does. This has run on gloo, never on NCCL."""

import datetime
import os
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from perf_recipes.errors import ConfigError, TrainingError
from perf_recipes.fabric.collectives import Collective
from perf_recipes.fabric.runs import bus_factor
from perf_recipes.fabric.traffic import Traffic
from perf_recipes.runtime.machine import node_name
from perf_recipes.runtime.ranks import Ranks

_HEADER = """#
# Times are the slowest rank's. The out-of-place and in-place columns time the same call: torch does not offer both.
#       size         count      type   redop    root     time   algbw   busbw  #wrong     time   algbw   busbw  #wrong
#        (B)    (elements)                               (us)  (GB/s)  (GB/s)             (us)  (GB/s)  (GB/s)"""


def bench(
    plan: Sequence[Traffic], ranks: Ranks, *, cuda: bool, iters: int = 20, warmup: int = 5, timeout_s: int = 600
) -> int:
    """Run the plan on every rank of a job. Rank 0 prints; each rank gets the job's count of wrong values."""
    device = _device(ranks) if cuda else torch.device("cpu")
    timeout = datetime.timedelta(seconds=timeout_s)

    def say(text: str) -> None:
        if ranks.is_first:
            print(text, flush=True)

    if ranks.rendezvous:
        os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"] = map(str, ranks.rendezvous)
    try:
        dist.init_process_group(
            "nccl" if cuda else "gloo", rank=ranks.rank, world_size=ranks.world_size, timeout=timeout
        )
        places: list[Any] = [None] * ranks.world_size
        dist.all_gather_object(places, _place(device))
        wrong, joined = 0, dict[str, Any]()
        for traffic in plan:
            say(_heading(traffic, places, iters, warmup))
            if (key := repr(traffic.groups)) not in joined:
                joined[key], _ = dist.new_subgroups_by_enumeration(traffic.groups, timeout)
            wrong += _sweep(traffic, joined[key], device, iters, warmup, say)
        dist.destroy_process_group()
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        print(f"\n{node_name()}: Test failure rank:{ranks.rank} '{cause}'", flush=True)
        advice = "Lower --max-bytes." if "memory" in cause else "Look for the first rank that failed."
        raise TrainingError(f"The benchmark failed on rank {ranks.rank}: {cause} {advice}") from None
    return wrong


def _device(ranks: Ranks) -> torch.device:
    visible = torch.cuda.device_count()
    index = 0 if visible == 1 and ranks.has_own_gpu else ranks.local_rank
    if index >= visible:
        message = f"This node has {ranks.local_world_size} ranks and {visible} GPUs."
        raise ConfigError(f"{message} Start one rank for each GPU, or use --device cpu.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _place(device: torch.device) -> str:
    bus, name = 0, "CPU (gloo)"
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        bus, name = getattr(properties, "pci_bus_id", 0), properties.name
    return f"Pid {os.getpid():6} on {node_name():>10} device {device.index or 0:2} [0x{bus:02x}] {name}"


def _heading(traffic: Traffic, places: list[str], iters: int, warmup: int) -> str:
    group = {rank: index for index, members in enumerate(traffic.groups) for rank in members}
    lines = [
        f"# Collective test starting: {traffic.collective}_perf",
        f"# nThread 1 nGpus 1 minBytes {traffic.sizes[0]} maxBytes {traffic.sizes[-1]} "
        f"warmup iters: {warmup} iters: {iters} validation: 1",
        f"# Measured by perf-recipes fabric bench, with torch {torch.__version__}",
        *([f"# Recipe group: {traffic.label}"] if traffic.label else []),
        "#\n# Using devices",
        *(f"#  Rank {rank:2} Group {group[rank]:2} {place}" for rank, place in enumerate(places)),
    ]
    return "\n".join([*lines, _HEADER])


def _sweep(
    traffic: Traffic, group: Any, device: torch.device, iters: int, warmup: int, say: Callable[[str], None]
) -> int:
    name, members = traffic.collective, next(ranks for ranks in traffic.groups if dist.get_rank() in ranks)
    redop, root = "sum" if "reduce" in name else "none", 0 if name == "broadcast" else -1
    dist.all_reduce(torch.zeros(1, device=device), group=group)  # NCCL wants a group's first call made by all of it.
    wrong, rates = 0, []
    for size in traffic.sizes:
        collective = Collective(name, size, members, group, device)
        row = f"{collective.size:12}  {collective.count:12}  {'float':>8}  {redop:>6}  {root:6}"
        for _ in range(2):
            errors = int(_combined(collective.wrong_values(), dist.ReduceOp.SUM, device))
            seconds = _time(collective, device, iters, warmup)
            algbw = collective.size / seconds / 1e9
            rates.append(algbw * bus_factor(name, len(members)))
            row += f"  {seconds * 1e6:7.1f}  {algbw:6.2f}  {rates[-1]:6.2f}  {errors:6}"
            wrong += errors
        say(row)
        del collective  # before the next buffers are made
    say(f"# Out of bounds values : {wrong} {'FAILED' if wrong else 'OK'}")
    say(f"# Avg bus bandwidth    : {statistics.fmean(rates):g}\n#\n# Collective test concluded: {name}_perf\n")
    return wrong


def _time(collective: Collective, device: torch.device, iters: int, warmup: int) -> float:
    for _ in range(warmup):
        collective()
    _combined(0, dist.ReduceOp.MAX, device)  # a barrier that also waits for the device
    start = time.perf_counter()
    for _ in range(iters):
        collective()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return _combined((time.perf_counter() - start) / iters, dist.ReduceOp.MAX, device)


def _combined(value: float, op: Any, device: torch.device) -> float:
    cell = torch.tensor([value], dtype=torch.float64, device=device)
    dist.all_reduce(cell, op)
    return float(cell)
