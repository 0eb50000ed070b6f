"""What the links allow: the bus bandwidth that no run can pass, and the one that a sound run comes near.

The formulas follow from nccl-tests' definition of bus bandwidth (its doc/PERFORMANCE.md) and the links' rates.
"""

from typing import Literal, NamedTuple

from perf_recipes.config.gpus import GPUS, GpuName, is_rack
from perf_recipes.fabric.runs import Run

Link = Literal["NVLink", "network"]
_RINGS = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce")
_SLACK = 1.1
"""Links signal a little above their nominal rates."""


class Ceiling(NamedTuple):
    """GB/s. The two shares are our own choice, set under every sound run that is published."""

    link: Link
    rate: float
    sound: float
    broken: float


def shape(run: Run, gpu: GpuName) -> tuple[int, int] | None:
    """The nodes that a run had, and its ranks on each. Where its log lists no ranks, the nodes are taken as whole."""
    nodes = len({device.host for device in run.devices if device.group == 0}) if run.hosts else None
    if run.is_table_row and not run.ranks:
        return 2, GPUS[gpu].gpus_per_node
    if not run.ranks or run.ranks < 2:
        return None
    nodes = nodes or -(-run.ranks // GPUS[gpu].gpus_per_node)
    return nodes, max(run.ranks // nodes, 1)


def ceilings(run: Run, gpu: GpuName, link: Link | None = None) -> list[Ceiling]:
    """One for each way in which its nodes may be joined, best first. A rack's may or may not share NVLink."""
    collective = run.collective if run.named != "guessed" else None
    if not (found := shape(run, gpu)) or run.label or collective not in (*_RINGS, "alltoall", "sendrecv", None):
        return []
    (nodes, each), nvlink = found, GPUS[gpu].nvlink_gbps
    inside, ranks, domain = (
        Ceiling("NVLink", nvlink, 0.55 * nvlink, 0.4 * nvlink),
        nodes * each,
        GPUS[gpu].nvlink_domain,
    )
    if nodes == 1 or link == "NVLink":
        return [inside]
    across = _across(collective, gpu, ranks, each)
    if not is_rack(gpu) or link:
        return [across]
    racks = -(-nodes // (domain // GPUS[gpu].gpus_per_node))
    return [inside if racks == 1 else _across(collective, gpu, ranks, ranks // racks), across]


def _across(collective: str | None, gpu: GpuName, ranks: int, near: int) -> Ceiling:
    """`near` ranks share NVLink. An unknown collective is sound only as a ring, and broken only as the slowest."""
    nvlink, port = GPUS[gpu].nvlink_gbps, GPUS[gpu].network_gbps
    if collective == "sendrecv":  # one rank of each domain sends out of it, and not along its own rail
        return Ceiling("network", port, 0.25 * port, 0.1 * port)
    rate = min(nvlink, port * (ranks - 1) / (ranks - near) if collective == "alltoall" else port * near)
    return Ceiling("network", rate, 0.6 * rate, 0.2 * rate if collective else 0.1 * port)


def most_possible(run: Run, gpu: GpuName | None, *, usual_network: bool) -> float:
    """Switches that reduce can nearly double an all-reduce. Unless `usual_network`, only NVLink bounds it."""
    factor = _SLACK * (2 if run.collective in ("all_reduce", None) or run.named == "guessed" else 1)
    if gpu is None:
        return factor * max(one.nvlink_gbps for one in GPUS.values())
    nvlink, port, (nodes, each) = GPUS[gpu].nvlink_gbps, GPUS[gpu].network_gbps, shape(run, gpu) or (1, 1)
    if nodes == 1 or is_rack(gpu) or not usual_network:
        return factor * nvlink * (1 if nodes == 1 or is_rack(gpu) else nodes / (nodes - 1))
    out = port * GPUS[gpu].gpus_per_node  # a rank may use its neighbours' ports
    if run.collective == "alltoall":
        return factor * out / each * (nodes * each - 1) / (nodes * each - each)
    return factor * (out if factor > _SLACK or run.collective == "sendrecv" else out * nodes / (nodes - 1))
