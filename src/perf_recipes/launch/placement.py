"""How a job lies on nodes and NVLink domains, and how long it may take."""

import math
from dataclasses import dataclass

from perf_recipes.config import GPUS, ConfigContainer, expert_tensor_parallel_size, flops_per_token
from perf_recipes.errors import ConfigError

_START_UP = 30 * 60  # pulling the image, compiling kernels and capturing graphs
_SLOWEST = 0.05  # of the GPU's BF16 peak; a healthy cluster is several times as fast


@dataclass(frozen=True, slots=True)
class Shape:
    """Ranks fill nodes in order, and Megatron-Core gives neighbouring ranks to a tensor or expert group.

    Attributes:
        rack_nodes: The nodes of one NVLink domain; 1 where NVLink ends at the node.
        group: The neighbouring ranks that must share an NVLink domain.
    """

    nodes: int
    gpus_per_node: int
    rack_nodes: int
    group: int

    @property
    def links_nodes(self) -> bool:
        """Whether the job uses NVLink between nodes."""
        return self.rack_nodes > 1 and self.nodes > 1

    @property
    def segment(self) -> int | None:
        """The most nodes that fit a rack, divide the job and cut no group; `None` if there is no such number."""
        sizes = range(1, self.rack_nodes + 1) if self.links_nodes else ()
        return max((size for size in sizes if self.nodes % size == 0 and self.keeps_groups(size)), default=None)

    def keeps_groups(self, segment: int) -> bool:
        """Whether runs of this many nodes hold whole groups."""
        return segment * self.gpus_per_node % self.group == 0


def shape_of(cfg: ConfigContainer) -> Shape:
    """Raises `ConfigError` unless the job is a whole number of nodes."""
    target, model = cfg.target, cfg.model
    per_node = min(target.gpus_per_node, target.num_gpus)
    if target.num_gpus % per_node:
        raise ConfigError(
            f"{target.num_gpus} GPUs are not a whole number of nodes of {per_node}. Change -ng or -gn.",
            ["target.num_gpus", "target.gpus_per_node"],
        )
    if target.gpu is None or target.proxy == "local":
        return Shape(target.num_gpus // per_node, per_node, 1, 1)
    gpu = GPUS[target.gpu]
    rack_nodes = gpu.nvlink_domain // gpu.gpus_per_node
    experts = model.expert_model_parallel_size * expert_tensor_parallel_size(cfg) if model.num_moe_experts else 1
    whole, reach = math.lcm(experts, model.tensor_model_parallel_size), rack_nodes * per_node
    # A group that is wider than a domain is cut into equal parts, as HybridEP cuts it.
    group = max(size for size in range(1, reach + 1) if whole % size == 0)
    return Shape(target.num_gpus // per_node, per_node, rack_nodes, group)


def seconds_at_peak(cfg: ConfigContainer) -> float:
    """The whole run's model FLOPs at the GPUs' published BF16 peak; 0 where the GPU is not known."""
    if cfg.target.gpu is None or cfg.target.proxy == "local":
        return 0
    tokens = cfg.train.train_iters * cfg.train.global_batch_size * cfg.model.seq_length
    return tokens * flops_per_token(cfg) / (cfg.target.num_gpus * GPUS[cfg.target.gpu].bf16_tflops * 1e12)


def sufficient_seconds(cfg: ConfigContainer) -> int:
    """A limit, in whole hours, that only a broken cluster reaches."""
    return math.ceil((_START_UP + seconds_at_peak(cfg) / _SLOWEST) / 3600) * 3600
