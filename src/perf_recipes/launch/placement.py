"""How a job lies on nodes and NVLink domains, and how long it may take."""

import math
from dataclasses import dataclass

from perf_recipes.config import GPUS, ConfigContainer, flops_per_token
from perf_recipes.config.batches import BatchSchedule
from perf_recipes.config.racks import Racks, nodes_of, nvlink_group
from perf_recipes.errors import ConfigError

START_UP = 30 * 60  # pulling the image, compiling kernels and capturing graphs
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
    def leaves_nvlink(self) -> bool:
        """Whether some of its traffic needs the network."""
        return self.nodes > self.rack_nodes

    @property
    def may_be_cut(self) -> bool:
        """Whether the job spans racks, with groups that need NVLink between nodes."""
        return self.links_nodes and self.leaves_nvlink and self.group > self.gpus_per_node

    @property
    def segment(self) -> int | None:
        """The most nodes that fit a rack, divide the job and cut no group; `None` if there is no such number."""
        sizes = range(1, self.rack_nodes + 1) if self.links_nodes else ()
        return max((size for size in sizes if self.nodes % size == 0 and self.keeps_groups(size)), default=None)

    def keeps_groups(self, segment: int) -> bool:
        """Whether runs of this many nodes hold whole groups."""
        return segment * self.gpus_per_node % self.group == 0


def shape_of(cfg: ConfigContainer, racks: Racks | None = None) -> Shape:
    """Raises `ConfigError` unless the job is a whole number of nodes."""
    nodes, each = nodes_of(cfg)
    if cfg.target.num_gpus % each:
        raise ConfigError(
            f"{cfg.target.num_gpus} GPUs do not fill a whole number of nodes at {each} GPUs per node. Change -ng or "
            "-gn.",
            ["target.num_gpus", "target.gpus_per_node"],
        )
    return Shape(nodes, each, (racks or Racks()).size(cfg), nvlink_group(cfg))


def seconds_at_peak(cfg: ConfigContainer) -> float:
    """The whole run's model FLOPs at the GPUs' published BF16 peak; 0 where the GPU is not known."""
    if cfg.target.gpu is None or cfg.target.proxy == "local":
        return 0
    tokens = BatchSchedule.of(cfg).samples_after(cfg.train.train_iters) * cfg.model.seq_length
    return tokens * flops_per_token(cfg) / (cfg.target.num_gpus * GPUS[cfg.target.gpu].bf16_tflops * 1e12)


def sufficient_seconds(cfg: ConfigContainer) -> int:
    """A limit, in whole hours, that only a broken cluster reaches."""
    return math.ceil((START_UP + seconds_at_peak(cfg) / _SLOWEST) / 3600) * 3600
