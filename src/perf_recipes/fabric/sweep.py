"""An nccl-tests sweep as a job, whichever scheduler runs it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from perf_recipes.config import GPUS
from perf_recipes.config.gpus import GpuName
from perf_recipes.credentials import holds_secret
from perf_recipes.errors import ConfigError
from perf_recipes.fabric.runs import COLLECTIVES
from perf_recipes.fabric.traffic import sweep_sizes

IMAGE = "ghcr.io/coreweave/nccl-tests:12.9.1-devel-ubuntu22.04-nccl2.28.3-1-8b67957"
_VARIABLES = {
    "NCCL_DEBUG": "WARN",
    "NCCL_IB_PCI_RELAXED_ORDERING": "1",
    "NCCL_IB_SPLIT_DATA_ON_QPS": "0",
    "NCCL_IB_QPS_PER_CONNECTION": "2",
    "NCCL_IB_MERGE_VFS": "0",
    "SHARP_COLL_ENABLE_PCI_RELAXED_ORDERING": "1",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Sweep:
    """The defaults are those of Crusoe's GB200 NVL72 validation guide: all-reduce from 2 to 32 GiB on one rack."""

    gpu: GpuName = "gb200"
    nodes: int | None = None
    """By default, one NVLink domain."""
    gpus_per_node: int | None = None
    collectives: Sequence[str] = ("all_reduce",)
    min_bytes: int = 2 << 30
    max_bytes: int = 32 << 30
    factor: int = 2
    iters: int = 100
    tests_dir: str = "/opt/nccl-tests/build"

    def __post_init__(self) -> None:
        sweep_sizes(self.min_bytes, self.max_bytes, self.factor)
        if self.gpu not in GPUS:
            raise ConfigError(f"{self.gpu!r} is not a known GPU. Choose from {', '.join(GPUS)}.", ["--gpu"])
        if not self.collectives or set(self.collectives) - set(COLLECTIVES):
            raise ConfigError(f"Choose collectives from {', '.join(COLLECTIVES)}.", ["--collective"])
        if any(count is not None and count < 1 for count in (self.nodes, self.gpus_per_node, self.iters)):
            raise ConfigError("--nodes, --gpus-per-node and --iters must be at least 1.")

    @property
    def rack_nodes(self) -> int:
        """The nodes of one NVLink domain."""
        return GPUS[self.gpu].nvlink_domain // GPUS[self.gpu].gpus_per_node

    @property
    def shape(self) -> tuple[int, int]:
        """Nodes, and GPUs in each."""
        return self.nodes or self.rack_nodes, self.gpus_per_node or GPUS[self.gpu].gpus_per_node

    def command(self, collective: str) -> list[str]:
        """What each rank runs: one thread on one GPU, with results checked."""
        sizes = ["-b", _bytes(self.min_bytes), "-e", _bytes(self.max_bytes), "-f", str(self.factor)]
        program = f"{self.tests_dir.rstrip('/')}/{collective}_perf"
        return [program, *sizes, "-t", "1", "-g", "1", "-c", "1", "-n", str(self.iters)]


def environment(own: Mapping[str, str]) -> dict[str, str]:
    """NCCL's settings, under the site's own."""
    for name, value in own.items():
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise ConfigError(f"--env {name!r} is not a variable's name. Use letters, digits and _.", ["--env"])
        if holds_secret(name, value):
            raise ConfigError(f"{name} looks like a secret, which nccl-tests has no use for. Leave it out.", ["--env"])
    return _VARIABLES | dict(own)


def _bytes(size: int) -> str:
    units = {"G": 1 << 30, "M": 1 << 20, "K": 1 << 10, "": 1}
    return next(f"{size // unit}{letter}" for letter, unit in units.items() if size % unit == 0)
