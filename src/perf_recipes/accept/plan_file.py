"""The plan that buyer and supplier agree on, and its YAML file."""

import dataclasses
import difflib
import math
import os
import shlex
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from perf_recipes.accept import hostlists
from perf_recipes.accept.cluster import CPU, Cluster
from perf_recipes.accept.health import CHECKS, Expected
from perf_recipes.config import GPUS
from perf_recipes.errors import ConfigError
from perf_recipes.files import yaml_files
from perf_recipes.launch import durations

FORMAT_VERSION = 1
RECIPE, DOMAIN, CLUSTER = SCALES = ("recipe", "domain", "cluster")
_HEADING = "# An acceptance plan of perf-recipes. docs/accepting.md explains each key.\n"
_MOST = {"repeats": 20, "pair_rounds": 64, "side_by_side": 10_000}


@dataclass(frozen=True, slots=True)
class Workload:
    """A recipe with its flags and overrides, and where it is trained.

    Attributes:
        scales: "recipe" is its own size, side by side until every node has run it; "domain" is each NVLink domain;
            "cluster" is all nodes; a number is one job of so many GPUs.
    """

    args: str
    scales: list[str | int]


@dataclass(frozen=True, slots=True)
class Limits:
    """Shares of a reference that a job must reach. `floors` replace a criterion's own limit, by its name."""

    published: float = 0.95
    scaling: float = 0.85
    compute_peers: float = 0.93
    bandwidth_peers: float = 0.85
    floors: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class AcceptancePlan:
    """What is run, and what passes. docs/accepting.md explains each field."""

    suite: str
    cluster: Cluster
    workloads: list[Workload]
    limits: Limits = field(default_factory=Limits)
    network_ports: int = 0
    port_gbps: int = 0
    waive: list[str] = field(default_factory=list)
    load: str = "1m"
    pair_rounds: int = 1
    repeats: int = 1
    soak: str | None = None
    side_by_side: int = 256
    longest_wait: str = "12h"
    notes: list[str] = field(default_factory=list)

    @property
    def expected(self) -> Expected:
        """What the health stage looks for."""
        return Expected(self.cluster.gpu, self.network_ports, self.port_gbps)


def save_plan(plan: AcceptancePlan, path: str | os.PathLike[str]) -> None:
    """Write what `load_plan` reads back equal."""
    document: dict[str, Any] = {"version": FORMAT_VERSION} | asdict(plan)
    racks = {rack: hostlists.compress(names) for rack, names in plan.cluster.racks.items()}
    document["cluster"] |= {"names": hostlists.compress(plan.cluster.names), "racks": racks}
    Path(path).write_text(_HEADING + yaml_files.to_text(document), encoding="utf-8")


def load_plan(path: str | os.PathLike[str]) -> AcceptancePlan:
    """Read a plan. A key that is left out has its default, and one that is unknown or out of range is refused."""
    document = yaml_files.read(Path(path))
    try:
        if not isinstance(document, dict) or "version" not in document:
            raise ConfigError("this is not an acceptance plan. Write one with `perf-recipes accept plan --save FILE`.")
        if str(version := document.pop("version")) != str(FORMAT_VERSION):
            raise ConfigError(
                f"the plan has format version {version}, but this perf-recipes reads version {FORMAT_VERSION}. "
                "Upgrade perf-recipes."
            )
        return _plan(_fields(AcceptancePlan, document, "the plan"))
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _fields(kind: type, given: object, where: str) -> dict[str, Any]:
    known = {one.name: one for one in dataclasses.fields(kind)}
    if not isinstance(given, dict):
        raise ConfigError(f"{where} must be a mapping with the keys {', '.join(known)}.")
    for key in given.keys() - known.keys():
        nearest = difflib.get_close_matches(str(key), known, n=1)
        raise ConfigError(
            f"{where} has an unknown key {key}. "
            + (f"Did you mean {nearest[0]}?" if nearest else f"The valid keys are {', '.join(known)}.")
        )
    for name, one in known.items():
        if given.get(name) is None and one.default is one.default_factory is dataclasses.MISSING:
            raise ConfigError(f"{where} is missing the required key {name}.")
    return {key: value for key, value in given.items() if value is not None}


def _plan(given: dict[str, Any]) -> AcceptancePlan:
    given |= {"suite": str(given["suite"]), "cluster": _cluster(_fields(Cluster, given["cluster"], "cluster"))}
    given["limits"] = _limits(_fields(Limits, given.get("limits", {}), "limits"))
    given["workloads"] = [_workload(_fields(Workload, one, "a workload")) for one in _listed(given, "workloads")]
    for key in given.keys() & _MOST.keys():
        _count(given[key], key, 1, _MOST[key])
    for key in given.keys() & {"network_ports", "port_gbps"}:
        _count(given[key], key, 0, 100_000)
    for key in given.keys() & {"load", "soak", "longest_wait"}:
        if isinstance(given[key], int | float):  # YAML reads 1:30:00 as a number, and 90 has no unit.
            raise ConfigError(f"{key} needs a unit. Write it like 90s, 10m or 4h.")
        durations.seconds(str(given[key]), key)
    given |= {key: [str(item) for item in _listed(given, key)] for key in ("waive", "notes")}
    if unknown := set(given["waive"]) - CHECKS.keys():
        raise ConfigError(f"waive: there is no check {min(unknown)}. Choose from {', '.join(CHECKS)}.")
    return AcceptancePlan(**given)


def _listed(given: dict[str, Any], key: str) -> list[Any]:
    value = given.get(key, [])
    return value if isinstance(value, list) else [value]


def _count(value: object, key: str, least: int, most: int) -> None:
    if type(value) is not int or not least <= value <= most:
        raise ConfigError(f"{key} must be a whole number from {least} to {most:,}, not {value!r}.")


def _names(value: object) -> list[str]:
    return [name for item in (value if isinstance(value, list) else [value]) for name in hostlists.expand(str(item))]


def _cluster(given: dict[str, Any]) -> Cluster:
    if given["gpu"] not in (CPU, *GPUS):
        raise ConfigError(f"cluster.gpu is {given['gpu']!r}. Choose from {', '.join(GPUS)} and {CPU}.")
    gpu = GPUS.get(given["gpu"])
    largest = gpu.nvlink_domain // gpu.gpus_per_node if gpu else 1
    _count(given["nodes"], "cluster.nodes", 1, hostlists.MOST_NODES)
    _count(given.setdefault("rack_nodes", largest), "cluster.rack_nodes", 1, 4 * largest if largest > 1 else 1)
    if not isinstance(racks := given.get("racks", {}), dict):
        raise ConfigError("cluster.racks must map each rack's name to its nodes.")
    names, racks = _names(given.get("names", [])), {str(rack): _names(nodes) for rack, nodes in racks.items()}
    in_racks = [name for nodes in racks.values() for name in nodes]
    names = names or in_racks
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise ConfigError(f"cluster names the node {twice[0]} twice. Keep one.")
    if names and len(names) != given["nodes"]:
        raise ConfigError(f"cluster.nodes is {given['nodes']}, but {len(names)} nodes are listed. Make them agree.")
    if racks and sorted(in_racks) != sorted(names):
        raise ConfigError("cluster.racks must list each node in cluster.names exactly once. Make the two agree.")
    return Cluster(given["gpu"], given["nodes"], given["rack_nodes"], names, racks)


def _limits(given: dict[str, Any]) -> Limits:
    if not isinstance(floors := given.pop("floors", {}), dict):
        raise ConfigError("limits.floors must map a criterion's name to a number.")
    for key, value in given.items():
        if type(value) not in (int, float) or not 0 < value <= (2 if key == "published" else 1):
            raise ConfigError(f"limits.{key} must be a fraction, such as 0.95, not {value!r}.")
    for key, value in floors.items():
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise ConfigError(f"limits.floors: {key} must be a number above 0, not {value!r}.")
    return Limits(**given, floors={str(key): value for key, value in floors.items()})


def _workload(given: dict[str, Any]) -> Workload:
    args, scales = given["args"], _listed(given, "scales")
    args = shlex.join(map(str, args)) if isinstance(args, list) else str(args)
    if not scales or any(scale not in SCALES and not (type(scale) is int and scale > 0) for scale in scales):
        raise ConfigError(f"each scale of {args} must be {', '.join(SCALES)} or a number of GPUs.")
    try:
        shlex.split(args)
    except ValueError as error:
        raise ConfigError(f"the args {args!r} are not a command line: {error}.") from None
    return Workload(args, scales)
