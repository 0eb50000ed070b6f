"""A cluster's NVLink domains and faulty nodes, from what `kubectl get nodes,deviceclasses -o json` prints."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from perf_recipes.config import GPUS, ConfigContainer
from perf_recipes.config.gpus import is_rack
from perf_recipes.config.racks import block_nodes, room_for
from perf_recipes.errors import ConfigError
from perf_recipes.fabric.references import gpu_named
from perf_recipes.launch.kubernetes.parts import CLIQUE
from perf_recipes.launch.placement import shape_of
from perf_recipes.logs import Verdict, read_lines, source_name
from perf_recipes.logs.lines import Source

COMMAND = "kubectl get nodes,deviceclasses -o json"
DEVICE_CLASSES = ("compute-domain-daemon.nvidia.com", "compute-domain-default-channel.nvidia.com")
_GPU = "nvidia.com/gpu"
_RACKS = set(filter(is_rack, GPUS))
_GPU_SIGNS = ("nvidia.com/gpu.present", "feature.node.kubernetes.io/pci-10de.present")
_INSTANCE = "node.kubernetes.io/instance-type"
_RACK_NODES = 18


@dataclass(slots=True)
class Node:
    """A GPU node. `gpus` counts the allocatable ones, whether or not a pod holds them now."""

    name: str
    gpu: str | None
    gpus: int
    clique: str | None
    faults: list[str]


@dataclass(slots=True)
class NodeReport:
    """`cliques` maps each NVLink domain to its nodes. `device_classes` is `None` if the input lists none."""

    nodes: list[Node]
    cliques: dict[str, list[str]]
    device_classes: dict[str, bool] | None
    result: Verdict = Verdict.PASSED
    reasons: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    placeable: bool | None = None
    """Whether the recipe fits on the sound nodes."""

    def to_json(self) -> dict[str, Any]:
        """What `fabric nodes --json` prints."""
        return {"version": 1} | asdict(self)


def check_nodes(sources: Iterable[Source], cfg: ConfigContainer | None = None) -> NodeReport:
    """Find the cliques and what is missing from them, and whether a resolved recipe can be placed."""
    items = [item for source in sources for item in _items(source)]
    try:
        nodes = gpu_nodes({item["metadata"]["name"]: item for item in items if item["kind"] == "Node"})
        classes = {item["metadata"]["name"] for item in items if item["kind"] == "DeviceClass"}
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
        raise ConfigError(f"The input is not a list of Kubernetes nodes. Give the output of `{COMMAND}`.") from None
    cliques = {name: [node.name for node in nodes if node.clique == name] for name in {n.clique or "" for n in nodes}}
    cliques = {name: cliques[name] for name in sorted(cliques) if name}
    report = NodeReport(nodes, cliques, {name: name in classes for name in DEVICE_CLASSES} if classes else None)
    report.reasons = [f"{node.name} {fault}" for node in nodes for fault in node.faults]
    report.reasons += _split_racks(cliques)
    for name in cliques:
        if len(systems := sorted({node.gpu for node in nodes if node.clique == name and node.gpu})) > 1:
            report.reasons.append(f"Clique {name} mixes {' and '.join(systems)}. Check the nodes' labels and GPUs.")
    if not nodes:
        report.reasons.append("No node has a GPU or a GPU label. Install the GPU Operator.")
    racks = any(node.gpu in _RACKS for node in nodes) or any(len(names) > 1 for names in cliques.values())
    if racks and classes and (absent := [name for name in DEVICE_CLASSES if name not in classes]):
        report.reasons.append(f"There is no DeviceClass {' or '.join(absent)}. Install NVIDIA's DRA driver.")
    elif racks and not classes:
        report.notes.append(f"The input has no DeviceClasses. If it is from `{COMMAND}`, the DRA driver is missing.")
    for name, names in cliques.items():
        if racks and len(names) < _RACK_NODES:
            report.notes.append(f"Clique {name} has {len(names)} of an NVL72 rack's {_RACK_NODES} nodes.")
    if cfg:
        report.placeable, sentence = _placement(cfg, nodes)
        (report.notes if report.placeable else report.reasons).append(sentence)
    report.result = Verdict.FAILED if report.reasons else Verdict.PASSED
    return report


def _items(source: Source) -> list[dict[str, Any]]:
    text, items = "\n".join(read_lines(source, longest=1 << 30)).strip(), list[dict[str, Any]]()
    try:
        while text or not items:
            value, end = json.JSONDecoder().raw_decode(text)
            kind = value.get("kind", "").removesuffix("List") or "Node"  # The API's own lists leave it off their items.
            items += [{"kind": kind} | item for item in value.get("items", [value])] or [{"kind": None}]
            text = text[end:].lstrip()
    except (ValueError, AttributeError, TypeError, RecursionError):
        raise ConfigError(f"{source_name(source)} is not kubectl's JSON. Give the output of `{COMMAND}`.") from None
    return items


def gpu_nodes(items: dict[str, dict[str, Any]]) -> list[Node]:
    """A node whose driver is down has no GPU labels. It is known by sharing an instance type with one that has."""
    labels = {name: item["metadata"].get("labels") or {} for name, item in items.items()}
    counts = {name: int(item.get("status", {}).get("allocatable", {}).get(_GPU, 0)) for name, item in items.items()}
    marked = {
        name
        for name, item in items.items()
        if _GPU in item.get("status", {}).get("capacity", {})
        or counts[name]
        or any(labels[name].get(sign) == "true" for sign in _GPU_SIGNS)
        or any(key in labels[name] for key in (CLIQUE, f"{_GPU}.product"))
    }
    kinds = {labels[name].get(_INSTANCE) for name in marked} - {None, "rke2", "k3s"}  # Those give all nodes one type.
    names = sorted(name for name in items if name in marked or labels[name].get(_INSTANCE) in kinds)
    peers: dict[tuple[str | None, str | None], list[str]] = {}
    for name in names:
        peers.setdefault((labels[name].get(f"{_GPU}.product"), labels[name].get(_INSTANCE)), []).append(name)
    nodes, any_clique = [], any(labels[name].get(CLIQUE) for name in names)
    for (product, _), alike in peers.items():
        gpu, usual = gpu_named(product or ""), max(counts[name] for name in alike)
        on_rack = gpu in _RACKS or (
            gpu is None and any_clique and (not product or any(CLIQUE in labels[n] for n in alike))
        )
        for name in alike:
            expected = max(usual, int(labels[name].get(f"{_GPU}.count", 0)), _whole(gpu, usual))
            faults = list(_faults(items[name], labels[name], counts[name], expected, on_rack))
            nodes.append(Node(name, gpu, counts[name], labels[name].get(CLIQUE) or None, faults))
    return sorted(nodes, key=lambda node: node.name)


def _whole(gpu: str | None, count: int) -> int:
    """Clouds rent out halves and quarters of a board, and none has 3, 5, 6 or 7."""
    if gpu in _RACKS:
        return GPUS[gpu].gpus_per_node
    return min(1 << max(count - 1, 0).bit_length(), GPUS[gpu].gpus_per_node) if gpu else 1


def _split_racks(cliques: dict[str, list[str]]) -> Iterator[str]:
    """A clique's label is its rack's UUID and its own number."""
    racks: dict[str, list[str]] = {}
    for name in sorted(cliques, key=lambda name: -len(cliques[name])):
        racks.setdefault(name.rpartition(".")[0] or name, []).append(name)
    for rack, names in racks.items():
        # Racks that are managed as one share a UUID, so only cliques that would fit in one rack count.
        if names[1:] and rack.strip("0-") and len(cliques[names[-2]]) + len(cliques[names[-1]]) <= _RACK_NODES:
            apart = ", ".join(cliques[names[-1]])
            yield f"Rack {rack} is split: NVLink does not connect {apart} to {names[-2]}. Check its fabric manager."


def _faults(item: dict[str, Any], labels: dict[str, str], gpus: int, expected: int, on_rack: bool) -> Iterator[str]:
    if gpus < expected:
        has = f"{gpus} of {expected} GPUs" if gpus else "no GPU"
        yield f"has {has} allocatable. Check nvidia-smi and the device plugin there."
    if on_rack and not labels.get(CLIQUE):
        yield f"has no {CLIQUE} label. Check its fabric state (nvidia-smi -q) and GPU feature discovery."
    conditions = item.get("status", {}).get("conditions", [])
    if any(condition["type"] == "Ready" and condition["status"] != "True" for condition in conditions):
        yield "is not Ready. See `kubectl describe node`."
    if item.get("spec", {}).get("unschedulable"):
        yield "is cordoned. Uncordon the node once it is repaired."


def _placement(cfg: ConfigContainer, nodes: list[Node]) -> tuple[bool, str]:
    """Consecutive ranks fill a node, so each tensor or expert group needs a run of nodes from one clique."""
    target, shape = cfg.target, shape_of(cfg)
    each, needed = shape.gpus_per_node, shape.nodes
    sound = [node for node in nodes if not node.faults and node.gpus >= each]
    usable = [node for node in sound if target.gpu is None or node.gpu in (target.gpu, None)]
    wants = f"{target.recipe or 'The config'} needs {needed} nodes of {each} x {target.gpu or 'GPU'}"
    if (block := block_nodes(cfg)) > 1:
        room = room_for(block, Counter(node.clique for node in usable if node.clique).values())
        wants += f", in blocks of {block} that share a clique"
    else:
        room = len(usable)
    if room >= needed:
        return True, f"{wants}, and there is room for {room}. Running pods and taints are not counted."
    other = sorted({node.gpu or "" for node in sound} - {target.gpu, ""})
    fix = "Repair the unhealthy nodes, or request fewer GPUs (-ng)" + (
        " or less expert parallelism (-ep)" if block > 1 and cfg.model.num_moe_experts else ""
    )
    fix = f"Choose a recipe for {' or '.join(other)}" if other and not usable else fix
    return False, f"{wants}, but there is only room for {room}. {fix}."
