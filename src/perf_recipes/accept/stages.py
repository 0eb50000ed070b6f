"""The benchmarks of a plan, cheapest first."""

import dataclasses
import difflib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from perf_recipes.accept import groups, limits
from perf_recipes.accept.jobs import Benchmark, Criterion, Domains, Nodes, Work
from perf_recipes.accept.layouts import Layout, layout_of, unit_of
from perf_recipes.accept.plan_file import CLUSTER, DOMAIN, RECIPE, AcceptancePlan, Workload
from perf_recipes.errors import ConfigError
from perf_recipes.launch import durations

HEALTH, LOAD, PAIRS, SOAK = "Health", "GPU load", "Network, pairs", "Soak"
TOKENS = "tokens_per_s"
_FIGURES = {"matmul": ("matmul rate", "TFLOP/s"), "memory": ("memory copy", "GB/s"), "host": ("host copy", "GB/s")}
_COLLECTIVES = ("all_reduce", "alltoall")
# Allowances for starting a container, for a sweep of message sizes, and for building a model and its kernels.
_SECONDS = {True: (90, 60, 240), False: (4, 6, 15)}


def benchmarks_of(plan: AcceptancePlan) -> list[Benchmark]:
    """Raises `ConfigError` for a workload that the cluster cannot run, or a floor that names no criterion."""
    found = [_health(plan, HEALTH), _load(plan), *_fabric(plan)]
    if not plan.workloads and plan.soak:
        raise ConfigError(
            "The soak test trains the plan's first workload, but the plan has no workloads. Add a workload.", ["--soak"]
        )
    for number, workload in enumerate(plan.workloads):
        name = _name(plan, workload)
        twins = sum(_name(plan, other) == name for other in plan.workloads[:number])
        found += _training(plan, workload, f"{name} ({twins + 1})" if twins else name)
    if plan.soak:
        found += [_soak(plan, found), _health(plan, f"{HEALTH} after the soak")]
    names = [criterion.name for one in found for criterion in one.criteria.values()]
    for unknown in plan.limits.floors.keys() - set(names):
        nearest = difflib.get_close_matches(unknown, names, n=1, cutoff=0)[0]
        raise ConfigError(f"limits.floors: no criterion is called {unknown!r}. Did you mean {nearest!r}?")
    return [dataclasses.replace(one, criteria=_with_floors(one, plan)) for one in found]


def _with_floors(benchmark: Benchmark, plan: AcceptancePlan) -> dict[str, Criterion]:
    floors = plan.limits.floors
    return {
        key: dataclasses.replace(one, floor=floors[one.name], source="the plan's own limit", scaling=None)
        if one.name in floors
        else one
        for key, one in benchmark.criteria.items()
    }


def _probe(plan: AcceptancePlan, stage: str, seconds: float, *words: object) -> Callable[[int], Work]:
    has_gpus = plan.cluster.has_gpus
    work = Work((stage, "cuda" if has_gpus else "cpu", *map(str, words)), _SECONDS[has_gpus][0] + seconds)
    return lambda _: work


def _health(plan: AcceptancePlan, name: str) -> Benchmark:
    return Benchmark(name, "health", groups.each_node, _probe(plan, "health", 0))


def _load(plan: AcceptancePlan) -> Benchmark:
    cluster, seconds, criteria = plan.cluster, durations.seconds(plan.load, "load"), {}
    for key, (floor, source) in limits.gpu_floors(cluster.gpu).items():
        peers = plan.limits.compute_peers if key == "matmul" else plan.limits.bandwidth_peers
        if cluster.has_gpus or key != "host":
            name, unit = _FIGURES[key]
            criteria[key] = Criterion(f"{'GPU' if cluster.has_gpus else 'CPU'} {name}", unit, floor, source, peers)
    work = _probe(plan, "gpu", seconds, cluster.gpus_per_node, seconds)
    return Benchmark(LOAD if cluster.has_gpus else "CPU load", "gpu", groups.each_node, work, criteria)


def _fabric(plan: AcceptancePlan) -> Iterator[Benchmark]:
    """Pairs go first: they are many and alike, so a slow one stands out. An all-to-all is not timed over everything."""
    cluster, rounds, everything = plan.cluster, plan.pair_rounds, groups.all_nodes

    def in_domains(choose: Callable[[Nodes], list[Nodes]]) -> Callable[[Domains], list[Nodes]]:
        return lambda domains: [group for nodes in domains.values() for group in choose(tuple(nodes))]

    if cluster.has_gpus:
        yield from _sweep(plan, "NVLink, each node", groups.each_node, "NVLink", least=1)
    if cluster.has_racks:
        yield from _sweep(plan, "NVLink, pairs", in_domains(lambda nodes: groups.pairs(nodes, rounds)), "NVLink")
        yield from _sweep(plan, "NVLink, each domain", in_domains(lambda nodes: groups.trimmed(nodes, 3)), "NVLink")
    yield from _sweep(plan, PAIRS, lambda domains: groups.pairs(everything(domains), rounds), "network")
    yield from _sweep(
        plan, "Network, cluster", lambda domains: groups.trimmed(everything(domains), 3), "network", _COLLECTIVES[:1]
    )


def _sweep(
    plan: AcceptancePlan,
    name: str,
    choose: Callable[[Domains], list[Nodes]],
    link: Literal["NVLink", "network"],
    collectives: Sequence[str] = _COLLECTIVES,
    least: int = 2,
) -> Iterator[Benchmark]:
    cluster, criteria = plan.cluster, {}
    if not (sizes := {len(group) for group in choose(cluster.domains())}):
        return
    largest = 16 << (30 if cluster.has_gpus else 20)
    for collective in collectives:
        floors = [
            limits.fabric_floor(cluster.gpu, size, collective, largest, link) for size in sizes if cluster.has_gpus
        ]
        floor, source = min(floors, default=(None, ""))
        criteria[collective] = Criterion(f"{name}: {collective}", "GB/s", floor, source, plan.limits.bandwidth_peers)
    work = _probe(plan, "fabric", _SECONDS[cluster.has_gpus][1], largest, *collectives)
    yield Benchmark(name, "fabric", choose, work, criteria, least, link=link)


def _name(plan: AcceptancePlan, workload: Workload) -> str:
    target = layout_of(workload.args, plan.cluster).cfg.target
    model, found, rest = (target.recipe or "recipe").partition("_pretrain_")
    return f"{model} {rest.split('_', 2)[-1]}" if found and plan.cluster.has_gpus else model


def _training(plan: AcceptancePlan, workload: Workload, name: str) -> Iterator[Benchmark]:
    """A scale whose jobs would be as large as an earlier one's is passed over."""
    cluster, own = plan.cluster, layout_of(workload.args, plan.cluster)
    made, base = set[int](), None
    for scale in workload.scales:
        benchmark = _at_scale(plan, own, name, scale)
        if not (planned := benchmark.groups(cluster.domains())) and scale != DOMAIN:
            raise ConfigError(
                f"{workload.args}: at scale {scale} the workload needs {benchmark.least} nodes or more, in blocks of "
                f"{benchmark.block} from one NVLink domain, which the cluster does not have. Lower the workload's -ng."
            )
        if planned and (size := max(map(len, planned))) not in made:
            made.add(size)
            layout = layout_of(own.args, cluster, size)
            criterion = _speed(plan, benchmark.name, layout, scaled=base is not None)
            yield dataclasses.replace(benchmark, criteria={TOKENS: criterion}, base=base)
            base = base or benchmark.name


def _at_scale(plan: AcceptancePlan, own: Layout, name: str, scale: str | int) -> Benchmark:
    cluster, least, block, unit = plan.cluster, own.nodes, own.block, unit_of(own, plan.cluster)
    size = own.nodes
    if isinstance(scale, int):
        if scale % cluster.gpus_per_node:
            raise ConfigError(
                f"{name}: {scale} GPUs do not fill whole nodes of {cluster.gpus_per_node} GPUs. Change the scale."
            )
        size = scale // cluster.gpus_per_node
        least, unit = (least, unit) if size > least and size % unit == 0 else (size, size)

    def choose(domains: Domains) -> list[Nodes]:
        if scale == DOMAIN:
            racks = [tuple(nodes) for nodes in domains.values()] if cluster.has_racks else []
            return [group for nodes in racks for group in groups.trimmed(nodes, least + 1, benchmark.runs_on)]
        if scale == CLUSTER:
            return groups.trimmed(groups.all_nodes(domains, block), least, benchmark.runs_on)
        return groups.covering(domains, size, block)[: None if scale == RECIPE else 1]

    def work(nodes: int) -> Work:
        layout = layout_of(own.args, cluster, nodes)
        seconds = _SECONDS[cluster.has_gpus][2] + layout.cfg.train.train_iters * layout.step_s
        return Work(layout.args, seconds, layout.warnings)

    sized = f"{size * cluster.gpus_per_node} GPUs" if cluster.has_gpus else f"{size} node{'s' * (size > 1)}"
    where = "each domain" if scale == DOMAIN else "cluster" if scale == CLUSTER else sized
    link: Literal["NVLink"] | None = "NVLink" if scale == DOMAIN else None
    benchmark = Benchmark(f"{name}, {where}", "training", choose, work, {}, least, unit, block, link)
    return benchmark


def _speed(plan: AcceptancePlan, name: str, layout: Layout, *, scaled: bool) -> Criterion:
    """CPU nodes may share their cores, so their scaling says nothing."""
    shares, unit = plan.limits, f"tokens/s/{'GPU' if plan.cluster.has_gpus else 'node'}"
    if published := layout.published:
        rate = published.tokens_per_s_per_gpu
        source = f"{100 * shares.published:g}% of Megatron-Bridge's published {rate:,} (NeMo {published.container})"
        return Criterion(name, unit, round(shares.published * rate, 1), source, shares.compute_peers)
    scaling = shares.scaling if scaled and plan.cluster.has_gpus else None
    return Criterion(name, unit, peers=shares.compute_peers, scaling=scaling)


def _soak(plan: AcceptancePlan, earlier: list[Benchmark], step_s: float | None = None) -> Benchmark:
    """The first workload on all nodes, for as many steps as take the soak's time."""
    own, seconds = layout_of(plan.workloads[0].args, plan.cluster), durations.seconds(plan.soak or "", "soak")
    whole = _at_scale(plan, own, _name(plan, plan.workloads[0]), CLUSTER)

    def work(nodes: int) -> Work:
        layout = layout_of(own.args, plan.cluster, nodes)
        steps = max(math.ceil(seconds / (step_s or layout.step_s)), layout.cfg.train.train_iters)
        return Work((*layout.args, "-ms", str(steps)), _SECONDS[plan.cluster.has_gpus][2] + seconds)

    bases = [one.name for one in earlier if one.name == whole.name]
    base = (bases or [next(one.name for one in earlier if one.stage == "training")])[0]
    share = (plan.limits.compute_peers if bases else plan.limits.scaling) if plan.cluster.has_gpus else None
    criterion = Criterion(SOAK, f"tokens/s/{'GPU' if plan.cluster.has_gpus else 'node'}", scaling=share)
    return dataclasses.replace(whole, name=SOAK, work=work, criteria={TOKENS: criterion}, base=base, is_soak=True)


def timed_soak(plan: AcceptancePlan, soak: Benchmark, earlier: list[Benchmark], step_s: float) -> Benchmark:
    """With its steps counted from a measured step time, in place of the predicted one."""
    return dataclasses.replace(soak, work=_soak(plan, earlier, step_s).work)
