"""The system that a plan is for, and how long work would take on it at its peak rates."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

from perf_recipes.config import GPUS, ConfigContainer, Gpu
from perf_recipes.errors import ConfigError
from perf_recipes.model.work import Collective, Work

CPU = "cpu"
_CORE = replace(GPUS["h100"], bf16_tflops=1, fp8_tflops=1, hbm_gbps=100, nvlink_gbps=10, network_gbps=10, host_gbps=100)
"""Ten nominal cores. Only a calibration, which sets their scale, uses them."""
_COUNTS = ("kernels", "launches", "expert_launches", "host_reads", "handovers")
_KINDS = {"etp": "ep"}

Load = defaultdict[str, float]
"""Seconds at a peak rate, or counts. Each kind of traffic has KIND.nvlink, KIND.network and KIND.calls."""


@dataclass(frozen=True, slots=True)
class Hardware:
    """A job's GPUs."""

    name: str
    gpu: Gpu
    reach: int
    """The neighbouring ranks that share an NVLink domain."""

    def load(self, work: Work, cfg: ConfigContainer) -> Load:
        """The roofline model's two sides (Williams et al. 2009), and the same for each link."""
        gpu, found = self.gpu, Load(float)
        for name, amount in work.items():
            if isinstance(name, Collective):
                if name.ranks > 1:
                    kind, (inside, outside, steps) = _KINDS.get(name.group, name.group), self._exchange(name, cfg)
                    found[f"{kind}.nvlink"] += amount * inside / (gpu.nvlink_gbps * 1e9)
                    found[f"{kind}.network"] += amount * outside / (gpu.network_gbps * 1e9)
                    if name.stride >= gpu.gpus_per_node:  # Its members are in different nodes, and share no rails.
                        tiers = math.log2(max(name.ranks * name.stride / self.reach, 1))
                        found["congested"] += amount * outside / (gpu.network_gbps * 1e9) * tiers
                    found[f"{kind}.calls"] += amount * steps
            elif name in _COUNTS:
                found[name] = amount
            elif name.startswith(("attention", "softmax")):
                found[name] = amount / (gpu.bf16_tflops * 1e12)
            elif "." in name:
                found[name] = amount / (gpu.tflops(name.partition(".")[2]) * 1e12)
            else:
                found[name] = amount / ((gpu.host_gbps if name.endswith("offload") else gpu.hbm_gbps) * 1e9)
        return found

    def _exchange(self, call: Collective, cfg: ConfigContainer) -> tuple[float, float, float]:
        """The bytes that a rank sends over NVLink and over the network, and the steps that each add a latency."""
        _, operation, ranks, stride, size, _ = call
        near, steps = max(min(self.reach // stride, ranks), 1), math.log2(ranks)
        if operation == "sendrecv":  # The slowest hop sets the pace.
            return (size, 0, 1) if near == ranks else (0, size, 1)
        if operation == "alltoall":
            return size * (near - 1) / ranks, size * (1 - near / ranks), steps
        if operation == "dispatch":
            # A token goes once to each rank, and once to each other domain, that it is routed to. The libraries run on
            # a few multiprocessors, through which a rank's own tokens pass as well.
            model, domains = cfg.model, ranks / near
            each, reached = size / model.moe_router_topk, _reached(domains, model.moe_router_topk)
            if model.moe_router_group_topk and model.moe_router_num_groups:
                reached = min(reached, model.moe_router_group_topk * max(domains / model.moe_router_num_groups, 1))
            return each * _reached(ranks, model.moe_router_topk), each * reached * (1 - 1 / domains), steps
        # A ring's bus bytes, as in nccl-tests. Between domains, it uses the network port of each of its members.
        rings = 2 if operation == "all_reduce" else 1
        inside, outside = rings * size * (1 - 1 / ranks), rings * size * (1 - near / ranks) / near
        is_network_slower = outside / self.gpu.network_gbps > inside / self.gpu.nvlink_gbps
        return (0, outside, rings * steps) if is_network_slower else (inside, 0, rings * steps)


def _reached(places: float, choices: int) -> float:
    """The expected number of different places among random choices."""
    return places * (1 - (1 - 1 / places) ** choices)


def hardware_of(cfg: ConfigContainer, name: str | None = None) -> Hardware:
    """The config's system, or the one that is named."""
    if name == CPU:
        return Hardware(CPU, _CORE, 64)
    if (name := name or cfg.target.gpu) is None:
        raise ConfigError(f"The config names no GPU to plan for. Use -g with one of {', '.join(GPUS)}.", ["-g"])
    gpu, domain = GPUS[name], GPUS[name].nvlink_domain
    if domain == gpu.gpus_per_node and cfg.target.proxy != "local":  # NVLink ends with the node, however small.
        domain = min(domain, cfg.target.gpus_per_node)
    # A job that spans racks is taken to use a power of two of each rack's GPUs, so that groups do not straddle.
    return Hardware(name, gpu, domain if cfg.target.num_gpus <= domain else 1 << domain.bit_length() - 1)
