"""The nodes to accept and their NVLink domains, from the site, Slurm or kubectl."""

import json
import re
import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from perf_recipes import catalog
from perf_recipes.accept import hostlists
from perf_recipes.config import GPUS
from perf_recipes.config.gpus import is_rack, rack_nodes
from perf_recipes.errors import ConfigError, TrainingError
from perf_recipes.fabric.nodes import Node, gpu_nodes
from perf_recipes.fabric.references import gpu_named
from perf_recipes.launch import Site
from perf_recipes.launch.sbatch import long_option
from perf_recipes.launch.site import racks_of
from perf_recipes.launch.submit import answer_of

Launcher = Literal["slurm", "kubernetes", "local"]
LAUNCHERS: tuple[Launcher, ...] = ("slurm", "kubernetes", "local")
CPU = "cpu"
_LOCAL_NODES, _MOST_LOCAL_NODES = 4, 16
_OUT_OF_SERVICE = re.compile(r"down|drained|fail|inval|unknown|future|.*\*$")
"""Of sinfo's states. A node that is draining lets its job finish, and is drained after it."""


@dataclass(frozen=True, slots=True)
class Cluster:
    """Whole nodes of one kind.

    Attributes:
        gpu: A GPU's name, or "cpu" for nodes that each run one process.
        rack_nodes: The nodes of one NVLink domain, which is 1 where NVLink ends at the node.
        names: Empty until a scheduler has been asked.
        racks: Each NVLink domain's nodes, where the scheduler knows them. Otherwise the health stage finds them.
    """

    gpu: str
    nodes: int
    rack_nodes: int = 1
    names: list[str] = field(default_factory=list)
    racks: dict[str, list[str]] = field(default_factory=dict)

    @property
    def has_gpus(self) -> bool:
        """False for CPU nodes."""
        return self.gpu != CPU

    @property
    def gpus_per_node(self) -> int:
        """The ranks that a node runs."""
        return GPUS[self.gpu].gpus_per_node if self.has_gpus else 1

    @property
    def has_racks(self) -> bool:
        """Whether NVLink joins nodes."""
        return self.rack_nodes > 1

    def domains(self) -> dict[str, list[str]]:
        """The racks, which are taken to be filled in order where nobody knows. Without racks, all nodes are in ""."""
        names = self.names or [f"node{number:0{len(str(self.nodes))}}" for number in range(1, self.nodes + 1)]
        if not self.has_racks:
            return {"": names}
        size = self.rack_nodes
        return self.racks or {f"rack {at // size + 1}": names[at : at + size] for at in range(0, self.nodes, size)}


def find_cluster(
    launcher: Launcher, site: Site | None = None, *, gpu: str | None = None, nodes: int | None = None, ask: bool = False
) -> Cluster:
    """Ask the scheduler, unless the GPU and the number of nodes are given here or by the site.

    Args:
        launcher: "slurm", "kubernetes" or "local".
        site: Its partition, node list and node selector choose the nodes.
        gpu: A GPU's name, or "cpu".
        nodes: Take the first so many.
        ask: Ask it in any case, for the nodes' names.
    """
    site, said = site or Site(), racks_of(site or Site())
    gpu, nodes = gpu or site.gpu, said.nodes if nodes is None else nodes
    gpu = gpu and gpu_or_cpu(gpu)
    if nodes is not None and not 1 <= nodes <= hostlists.MOST_NODES:
        raise ConfigError(f"--nodes must be from 1 to {hostlists.MOST_NODES:,}, not {nodes}.", ["--nodes"])
    if launcher == "kubernetes" and gpu == CPU:
        raise ConfigError(
            "-g cpu is not supported on Kubernetes, where the jobs request GPUs. Test CPU nodes with slurm or local.",
            ["-g"],
        )
    if launcher == "local":
        return _this_machine(gpu or CPU, nodes, said.rack_nodes, ask=ask)
    if gpu and nodes and not ask:
        return Cluster(gpu, nodes, _rack_size(gpu, said.rack_nodes))
    if shutil.which(tool := "sinfo" if launcher == "slurm" else "kubectl") is None:
        fix = "Run this where you submit jobs" + ("" if ask else ", or describe the cluster with -g GPU --nodes N")
        raise ConfigError(f"{tool} is not on the PATH, so the nodes cannot be listed. {fix}.")
    try:
        found = slurm_nodes(site) if launcher == "slurm" else kubernetes_nodes(site)
    except TrainingError as error:
        raise ConfigError(f"{tool} could not list the nodes: {error}") from None
    return _chosen(found, gpu, nodes, said.rack_nodes)


def gpu_or_cpu(text: str) -> str:
    """What `-g` names."""
    return CPU if text.lower() == CPU else catalog.gpu_name(text)


def _rack_size(gpu: str, said: int | None) -> int:
    return (said or rack_nodes(gpu)) if gpu != CPU and is_rack(gpu) else 1


def _this_machine(gpu: str, nodes: int | None, rack: int | None, *, ask: bool) -> Cluster:
    nodes = nodes or (_LOCAL_NODES if gpu == CPU else 1)
    if ask and nodes > (_MOST_LOCAL_NODES if gpu == CPU else 1):
        raise ConfigError(
            f"A local run can simulate one GPU node, or up to {_MOST_LOCAL_NODES} CPU nodes. Lower --nodes.",
            ["--nodes"],
        )
    return Cluster(gpu, nodes, _rack_size(gpu, rack), [f"local{number + 1}" for number in range(nodes)])


def _chosen(found: Sequence[Node], gpu: str | None, count: int | None, rack: int | None) -> Cluster:
    """A node that is down or has lost its GPUs still belongs to the cluster, and the report must name it."""
    kinds = Counter(node.gpu for node in found if node.gpu)
    if not found:
        raise ConfigError("The scheduler lists no matching nodes. Check the partition, node list and node selector.")
    if gpu is None and len(kinds) != 1:
        what = (
            f"The nodes have {' and '.join(kinds)}" if kinds else "The scheduler does not say which GPU the nodes have"
        )
        raise ConfigError(f"{what}. Use -g with one GPU, or -g cpu for nodes that have none.", ["-g"])
    gpu = gpu or next(iter(kinds))
    ours = [node for node in found if gpu == CPU or node.gpu in (gpu, None)]
    if not ours or len(ours) < (count or 0):
        raise ConfigError(
            f"The scheduler lists {len(ours)} nodes of {gpu}, but the acceptance test requires "
            f"{count or 'at least 1'}. Check -g, --nodes and the partition.",
            ["--nodes"],
        )
    names, size = [node.name for node in ours[:count]], _rack_size(gpu, rack)
    racks: dict[str, list[str]] = {}
    if size > 1 and any(node.clique for node in ours[:count]):
        for node in ours[:count]:
            racks.setdefault(node.clique or f"no rack: {node.name}", []).append(node.name)
    return Cluster(gpu, len(names), size, names, racks)


def slurm_nodes(site: Site) -> list[Node]:
    """Those of the site's partition or the default one, within `nodelist` or `nodes` and outside `exclude`."""
    options = dict(long_option(text, "--sbatch") for text in site.sbatch)
    listing = answer_of(["sinfo", "--noheader", "--Node", "--format=%N|%P|%T|%G|%f"])
    try:
        topology = answer_of(["scontrol", "show", "topology"])
    except TrainingError:  # Some versions fail where there is none.
        topology = ""
    nodes = read_sinfo(listing, site.partition, read_topology(topology))
    within, outside = (set(hostlists.expand(options.get(key) or "")) for key in ("nodelist", "exclude"))
    within = within or set(site.nodes)
    if unknown := within - {node.name for node in nodes}:
        raise ConfigError(f"The partition has no node {min(unknown)}. Check the nodelist and -p.", ["--sbatch"])
    return [node for node in nodes if node.name not in outside and (not within or node.name in within)]


def read_sinfo(listing: str, partition: str | None, blocks: Mapping[str, list[str]]) -> list[Node]:
    """From lines of `%N|%P|%T|%G|%f`. A node has a line for each partition, and the default one ends in a star."""
    rows = [line.split("|", 4) for line in listing.splitlines() if line.count("|") >= 4]
    if not partition and len({row[1] for row in rows}) > 1 and not any(row[1].endswith("*") for row in rows):
        raise ConfigError("This Slurm has no default partition. Name one with -p.", ["--partition"])
    wanted = partition.split(",") if partition else [row[1].rstrip("*") for row in rows if row[1].endswith("*")]
    block_of = {name: block for block, names in blocks.items() for name in names}
    found = {}
    for name, its_partition, state, gres, features in rows:
        if not wanted or its_partition.rstrip("*") in wanted:
            count = sum(map(int, re.findall(r"\bgpu(?::[^:,(]+)?:(\d+)", gres)))
            faults = [f"is {state} in Slurm"] if _OUT_OF_SERVICE.match(state) else []
            found[name] = Node(name, gpu_named(gres) or gpu_named(features), count, block_of.get(name), faults)
    return list(found.values())


def read_topology(text: str) -> dict[str, list[str]]:
    """The blocks of `scontrol show topology`, which may hold placeholders. A switch is no NVLink domain."""
    lines = [dict(re.findall(r"(\w+)=(\S*)", line)) for line in text.splitlines()]
    return {line["BlockName"]: hostlists.expand(line.get("Nodes", "")) for line in lines if "BlockName" in line}


def kubernetes_nodes(site: Site) -> list[Node]:
    """The GPU nodes that the site's selector and list allow."""
    selector = ",".join(f"{label}={value}" for label, value in site.node_selector.items())
    items = json.loads(answer_of(["kubectl", "get", "nodes", f"--selector={selector}", "-o", "json"]))["items"]
    nodes = gpu_nodes({item["metadata"]["name"]: item for item in items})
    if unknown := set(site.nodes) - {node.name for node in nodes}:
        raise ConfigError(f"There is no GPU node {min(unknown)}. Check --node and --node-selector.", ["--node"])
    return [node for node in nodes if not site.nodes or node.name in site.nodes]
