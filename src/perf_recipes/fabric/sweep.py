"""An nccl-tests sweep as a job, whichever scheduler runs it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from perf_recipes.config import GPUS
from perf_recipes.config.gpus import GpuName, rack_nodes
from perf_recipes.credentials import holds_secret
from perf_recipes.errors import ConfigError
from perf_recipes.fabric.runs import COLLECTIVES
from perf_recipes.fabric.traffic import sweep_sizes
from perf_recipes.launch import clouds
from perf_recipes.launch.node_script import site_lines
from perf_recipes.launch.site import Site, racks_of

IMAGE = "ghcr.io/coreweave/nccl-tests:12.9.1-devel-ubuntu22.04-nccl2.28.3-1-8b67957"
_VARIABLES = {
    "NCCL_DEBUG": "WARN",
    "NCCL_IB_PCI_RELAXED_ORDERING": "1",
    "NCCL_IB_SPLIT_DATA_ON_QPS": "0",
    "NCCL_IB_QPS_PER_CONNECTION": "2",
    "NCCL_IB_MERGE_VFS": "0",
    "SHARP_COLL_ENABLE_PCI_RELAXED_ORDERING": "1",
    "UCX_TLS": "tcp",  # MPI only brings the ranks together, and NCCL moves the data.
}
_WITHIN_A_NODE = {"self", "sm", "shm", "mm", "posix", "sysv", "cma", "knem", "xpmem", "cuda", "cuda_copy", "cuda_ipc"}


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
        return rack_nodes(self.gpu)

    @property
    def shape(self) -> tuple[int, int]:
        """Nodes, and GPUs in each."""
        return self.nodes or self.rack_nodes, self.gpus_per_node or GPUS[self.gpu].gpus_per_node

    def command(self, collective: str) -> list[str]:
        """What each rank runs: one thread on one GPU, with results checked."""
        sizes = ["-b", _bytes(self.min_bytes), "-e", _bytes(self.max_bytes), "-f", str(self.factor)]
        program = f"{self.tests_dir.rstrip('/')}/{collective}_perf"
        return [program, *sizes, "-t", "1", "-g", "1", "-c", "1", "-n", str(self.iters)]


def nodes_in_rack(sweep: Sweep, site: Site) -> int:
    """The nodes of one NVLink domain at a site, whose racks may be smaller than the system's."""
    return (racks_of(site).rack_nodes or sweep.rack_nodes) if sweep.rack_nodes > 1 else 1


def at_site(sweep: Sweep, site: Site) -> Sweep:
    """With the site's rack for the default size."""
    return replace(sweep, nodes=sweep.nodes or nodes_in_rack(sweep, site))


def network_for(sweep: Sweep, site: Site, *, kubernetes: bool) -> clouds.Network:
    """What the site's cloud gives the job."""
    return clouds.network_of(site, sweep.gpu, sweep.shape[0], kubernetes=kubernetes)


def job_warnings(sweep: Sweep, site: Site, *, kubernetes: bool) -> list[str]:
    """Why the job may measure TCP, and not the fabric."""
    if (sweep := at_site(sweep, site)).shape[0] <= nodes_in_rack(sweep, site):
        return []
    network = network_for(sweep, site, kubernetes=kubernetes)
    found = list(clouds.network_warnings(clouds.with_network(site, network), network, sweep.gpu, kubernetes=kubernetes))
    if "FI_PROVIDER" in network.variables and not (site.image or site.no_container):
        found.append("The default image has no EFA plugin for NCCL. Use --image with AWS's build of nccl-tests.")
    return found


def rank_command(sweep: Sweep, collective: str, site: Site, network: clouds.Network) -> list[str]:
    """`Sweep.command`, after the shell code of the site and its cloud if they have any."""
    if not (lines := site_lines(site, network)):
        return sweep.command(collective)
    return ["bash", "-c", "; ".join([*lines, 'exec "$@"']), "rank", *sweep.command(collective)]


def environment(sweep: Sweep, site: Site, network: clouds.Network) -> dict[str, str]:
    """NCCL's and MPI's settings, under the cloud's and the site's own."""
    own = site.env
    transports = own.get("UCX_TLS", "tcp")
    if sweep.shape[0] > 1 and set(transports.split(",")) <= _WITHIN_A_NODE:
        message = f"UCX_TLS={transports} has no transport between nodes, so MPI could not start. Add tcp to it."
        raise ConfigError(message, ["--env"])
    for name, value in own.items():
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise ConfigError(
                f"--env {name!r} is not a valid environment variable name. Use letters, digits and _.", ["--env"]
            )
        if holds_secret(name, value):
            raise ConfigError(
                f"{name} looks like a secret, which nccl-tests does not need. Remove it from --env.", ["--env"]
            )
    return _VARIABLES | network.variables | own


def _bytes(size: int) -> str:
    units = {"G": 1 << 30, "M": 1 << 20, "K": 1 << 10, "": 1}
    return next(f"{size // unit}{letter}" for letter, unit in units.items() if size % unit == 0)
