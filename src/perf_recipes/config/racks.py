"""How a job's tensor and expert groups lie on a cluster's NVLink domains."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from perf_recipes.config.container import ConfigContainer
from perf_recipes.config.gpus import rack_nodes


def nodes_of(cfg: ConfigContainer) -> tuple[int, int]:
    """The job's nodes, and the GPUs that it uses in each."""
    each = min(cfg.target.gpus_per_node, cfg.target.num_gpus)
    return math.ceil(cfg.target.num_gpus / each), each


def full_rack(cfg: ConfigContainer) -> int:
    """The nodes of one NVLink domain, as the GPU's system ships; 1 where NVLink ends at the node."""
    if cfg.target.gpu is None or cfg.target.proxy == "local":
        return 1
    return rack_nodes(cfg.target.gpu)


def nvlink_group(cfg: ConfigContainer, sizes: tuple[int, int] | None = None) -> int:
    """The neighbouring ranks that must share an NVLink domain. `sizes` stand in for its tensor and expert sizes."""
    model = cfg.model
    tensor, expert = sizes or (model.tensor_model_parallel_size, model.expert_model_parallel_size)
    split = model.expert_tensor_parallel_size or tensor
    whole, reach = math.lcm(expert * split if model.num_moe_experts else 1, tensor), full_rack(cfg) * nodes_of(cfg)[1]
    # A group that is wider than a domain is cut into equal parts, as HybridEP cuts it.
    return max(size for size in range(1, reach + 1) if whole % size == 0)


def block_nodes(cfg: ConfigContainer, sizes: tuple[int, int] | None = None) -> int:
    """Ranks fill nodes in order, so whole groups need runs of this many nodes in one domain."""
    nodes, each = nodes_of(cfg)
    return min(math.lcm(each, nvlink_group(cfg, sizes)) // each, nodes) if full_rack(cfg) > 1 else 1


def room_for(block: int, domains: Iterable[int]) -> int:
    """How many nodes of domains of these sizes can be used in whole blocks."""
    return sum(size // block * block for size in domains)


@dataclass(frozen=True, slots=True)
class Racks:
    """The cluster that a job must fit.

    Attributes:
        nodes: All of its GPU nodes; by default those of the fewest racks that hold the job.
        rack_nodes: The nodes of one NVLink domain; by default a full rack's. Systems without racks pass over it.
    """

    nodes: int | None = None
    rack_nodes: int | None = None

    def size(self, cfg: ConfigContainer) -> int:
        """The nodes of one NVLink domain."""
        return (self.rack_nodes or full_rack(cfg)) if full_rack(cfg) > 1 else 1

    def total(self, cfg: ConfigContainer) -> int:
        """The nodes that the job may be placed on."""
        return self.nodes or math.ceil(nodes_of(cfg)[0] / self.size(cfg)) * self.size(cfg)

    def room(self, cfg: ConfigContainer, block: int) -> int:
        """How many of those can be used in whole blocks."""
        full, rest = divmod(self.total(cfg), self.size(cfg))
        return full * room_for(block, [self.size(cfg)]) + room_for(block, [rest])
