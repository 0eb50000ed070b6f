"""The plans that are on offer."""

import contextlib
import dataclasses
import shlex
from collections.abc import Iterator

from perf_recipes.accept import exemplar
from perf_recipes.accept.cluster import Cluster
from perf_recipes.accept.groups import all_nodes
from perf_recipes.accept.layouts import Layout, layout_of
from perf_recipes.accept.plan_file import CLUSTER, RECIPE, SCALES, AcceptancePlan, Limits, Workload
from perf_recipes.catalog import list_recipes
from perf_recipes.config import GPUS
from perf_recipes.config.racks import Racks
from perf_recipes.errors import ConfigError
from perf_recipes.launch import Site
from perf_recipes.launch.clouds import network_of
from perf_recipes.plan import tune
from perf_recipes.resolve import resolve

SUITES = ("quick", "standard", *exemplar.SUITES)
_SMALL = ("llama3_8b", "qwen3_30b_a3b")
_LARGE = (("llama31_405b", "llama3_70b"), ("deepseek_v3", "qwen3_235b_a22b", "gpt_oss_120b"))
"""A dense model and an MoE: the first of each that the cluster can hold."""
_ON_CPU = "--proxy local -gn 1 -ms 12 -sl 32 mixed_precision.bf16=false"
_RETARGETED = {"h200": ["target.gpu=h200"], "a100": ["target.gpu=a100"]}
"""GPUs that have no recipes of their own take the H100's."""


def make_plan(cluster: Cluster, suite: str = "quick", site: Site | None = None) -> AcceptancePlan:
    """The plan of a suite for this cluster. The site's cloud says whether the nodes have ports that ibstat sees."""
    if suite not in SUITES:
        raise ConfigError(f"There is no suite {suite}. Choose from {', '.join(SUITES)}.", ["--suite"])
    notes = list[str]()
    more = [] if suite == "quick" else _large(cluster) if suite == "standard" else _exemplar(cluster, suite, notes)
    plan = AcceptancePlan(suite, cluster, [*_small(cluster, suite, notes), *more], notes=notes)
    if suite == "standard":
        plan = dataclasses.replace(plan, load="15m", pair_rounds=3, repeats=2)
    if not cluster.has_gpus:  # Processes that share a machine vary far more than GPUs do.
        return dataclasses.replace(plan, load="2s", limits=Limits(compute_peers=0.6, bandwidth_peers=0.3))
    has_ports = cluster.nodes > 1 and network_of(site or Site(), cluster.gpu, 2, kubernetes=False).verbs
    ports, rate = cluster.gpus_per_node * has_ports, GPUS[cluster.gpu].network_gbps * 8
    return dataclasses.replace(plan, network_ports=ports, port_gbps=rate)


def _small(cluster: Cluster, suite: str, notes: list[str]) -> Iterator[Workload]:
    for model in _SMALL:
        if not cluster.has_gpus:
            args = f"{model}_pretrain_8gpu_gb300_bf16 {_ON_CPU} --nproc {min(cluster.nodes, 2)}"
            yield Workload(args, [RECIPE, CLUSTER])
        elif layout := next(_own_size(model, cluster), None) or _shrunk(model, cluster):
            yield Workload(shlex.join([*layout.args, *["-ms", "25"] * (suite != "standard")]), [*SCALES])
        else:
            notes.append(f"{model} is skipped: no layout of it fits this cluster.")


def _large(cluster: Cluster) -> list[Workload]:
    kinds = _LARGE if cluster.has_gpus else ()
    found = [next((one for model in models for one in _own_size(model, cluster)), None) for models in kinds]
    return [Workload(shlex.join(one.args), [RECIPE, CLUSTER]) for one in found if one]


def _candidates(model: str, cluster: Cluster, precision: str = "") -> list[list[str]]:
    retarget, precision = _RETARGETED.get(cluster.gpu, []), "bf16" if cluster.gpu == "a100" else precision
    recipes = list_recipes(gpu="h100" if retarget else cluster.gpu)
    plain = [one for one in recipes if one.model == model and not one.variant and one.precision.startswith(precision)]
    return [[recipe.name, *retarget] for recipe in plain]


def _is_placed(layout: Layout, cluster: Cluster) -> bool:
    return layout.nodes <= len(all_nodes(cluster.domains(), layout.block))


def _own_size(model: str, cluster: Cluster, precision: str = "") -> Iterator[Layout]:
    """Recipes that the cluster can run as they are: first those with the newest published result, then the smallest."""
    found = []
    for words in _candidates(model, cluster, precision):
        with contextlib.suppress(ConfigError):
            found += [layout] if _is_placed(layout := layout_of(words, cluster), cluster) else []

    def merit(layout: Layout) -> tuple[tuple[int, ...], int, bool, bool]:
        published = layout.published
        return published.release if published else (), -layout.nodes, not layout.warnings, "fp8" in layout.args[0]

    return iter(sorted(found, key=merit, reverse=True))


def _resized(words: list[str], cluster: Cluster, nodes: int) -> Layout | None:
    """With its own layout if that can be placed, or else the fastest that can."""
    words = [*words, "-ng", str(nodes * cluster.gpus_per_node)]
    with contextlib.suppress(ConfigError):
        if _is_placed(layout := layout_of(words, cluster), cluster):
            return layout
    with contextlib.suppress(ConfigError):
        for best in tune(resolve(words, environ={}), 3, racks=Racks(cluster.nodes, cluster.rack_nodes)):
            if _is_placed(layout := layout_of([*words, *best.overrides], cluster), cluster):
                return layout
    return None


def _shrunk(model: str, cluster: Cluster) -> Layout | None:
    """For a cluster that is smaller than the recipe. The last resort is a proxy, with fewer layers or experts."""
    for words in _candidates(model, cluster)[:1]:
        if layout := _resized(words, cluster, min(cluster.nodes, 2)):
            return layout
        with contextlib.suppress(ConfigError):
            return layout_of([*words, "--proxy", str(min(cluster.nodes, 2) * cluster.gpus_per_node)], cluster)
    return None


def _exemplar(cluster: Cluster, suite: str, notes: list[str]) -> list[Workload]:
    wanted = exemplar.workloads(suite, cluster.gpu)
    nodes = exemplar.NUM_GPUS // cluster.gpus_per_node
    if not wanted:
        raise ConfigError(
            f"NVIDIA's Exemplar suite has no workloads for {cluster.gpu}. Use --suite standard.", ["--suite"]
        )
    if cluster.nodes < nodes:
        raise ConfigError(
            f"The Exemplar suite's workloads run on {exemplar.NUM_GPUS} GPUs, which is {nodes} nodes of {cluster.gpu}, "
            f"but the cluster has {cluster.nodes}. Use --suite standard.",
            ["--suite"],
        )
    notes.append(exemplar.no_pass(suite))
    workloads = []
    for model, precision in wanted:
        own = next(_own_size(model, cluster, precision), None)
        words = list(own.args) if own else next(reversed(_candidates(model, cluster, precision)), None)
        if words is None or (layout := _resized(words, cluster, nodes)) is None:
            why = "no layout of it fits and can be placed on these nodes" if words else "there is no recipe for it"
            notes.append(f"{model} in {precision} is skipped: {why}.")
        elif (
            own and list(layout.args[:-2]) == words
        ):  # At its own size it is held to what is published, or is the base.
            workloads.append(Workload(shlex.join(words), [*sorted({own.cfg.target.num_gpus, exemplar.NUM_GPUS})]))
        else:
            workloads.append(Workload(shlex.join(layout.args), [exemplar.NUM_GPUS]))
    return workloads
