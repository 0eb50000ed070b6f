"""What a plan will run on a sound cluster, what that costs, and what passes."""

import math
from collections import Counter
from typing import Any

from perf_recipes.accept import launching
from perf_recipes.accept.cluster import Launcher
from perf_recipes.accept.folder import FORMAT_VERSION
from perf_recipes.accept.health import CHECKS, checks_for, rule_of
from perf_recipes.accept.jobs import STAGES, Benchmark, Criterion, Job
from perf_recipes.accept.plan_file import AcceptancePlan
from perf_recipes.accept.stages import benchmarks_of
from perf_recipes.accept.summary import CLEAN, NO_LIMIT, needs_a_limit, notes_of
from perf_recipes.launch import Site


def preview(plan: AcceptancePlan, launcher: Launcher, site: Site | None = None) -> dict[str, Any]:
    """What `accept plan --json` prints. Times are predictions. Raises `ConfigError` if a job could not be launched."""
    cluster, benchmarks, site = plan.cluster, benchmarks_of(plan), site or Site()
    jobs, criteria, warnings, seconds = list[Job](), list[dict[str, Any]](), list[str](), 0.0
    if cluster.has_gpus:
        asked = checks_for(cluster.gpu, plan.network_ports, plan.waive, kubernetes=launcher == "kubernetes")
        criteria += [_row(CHECKS[name], 0, "nodes at fault", rule_of(name, plan.expected)) for name in asked]
    for benchmark in benchmarks:
        own = planned_jobs(plan, benchmark)
        turns = max(Counter(node for job in own for node in job.nodes).values())
        turns = len(own) if launcher == "local" else max(turns, math.ceil(len(own) / plan.side_by_side))
        seconds += turns * max(job.work.seconds for job in own)
        for job in {len(job.nodes): job for job in own}.values():
            warnings += _warnings(job, plan, launcher, site)
        has_peers = len({job.nodes for job in own}) > 1
        for criterion in benchmark.criteria.values():
            if sources := _sources(criterion, benchmark, has_peers=has_peers):
                share = criterion.scaling or criterion.peers, "of the reference"
                limit, unit = (criterion.floor, criterion.unit) if criterion.floor else share
                criteria.append(_row(criterion.name, limit, unit, sources))
            elif needs_a_limit(benchmark, benchmarks, plan):
                criteria.append(_row(criterion.name, None, criterion.unit, NO_LIMIT))
        jobs += own
    criteria += [
        _row(CLEAN[stage], 0, "failed jobs", "") for stage in STAGES if any(j.benchmark.stage == stage for j in jobs)
    ]
    node_hours = sum(len(job.nodes) * job.work.seconds for job in jobs) / 3600
    return {
        "version": FORMAT_VERSION,
        "source": "predicted",
        "suite": plan.suite,
        "gpu": cluster.gpu,
        "nodes": cluster.nodes,
        "domains": [len(nodes) for nodes in cluster.domains().values()] if cluster.has_racks else [],
        "hours": seconds / 3600,
        "gpu_hours": node_hours * cluster.gpus_per_node * cluster.has_gpus,
        "jobs": [_job(job, plan) for job in jobs],
        "criteria": criteria,
        "notes": notes_of(plan),
        "warnings": list(dict.fromkeys(warnings)),
    }


def planned_jobs(plan: AcceptancePlan, benchmark: Benchmark) -> list[Job]:
    """Those of its first round, if every node is sound."""
    domains = plan.cluster.domains()
    domain_of = {node: name for name, nodes in domains.items() for node in nodes}
    return [
        Job(benchmark, nodes, number, max(Counter(domain_of[node] for node in nodes).values()))
        for number in range(plan.repeats if benchmark.is_repeated else 1)
        for nodes in benchmark.groups(domains)
    ]


def _warnings(job: Job, plan: AcceptancePlan, launcher: Launcher, site: Site) -> list[str]:
    """The nodes are named in whole blocks, so Slurm's segments are not needed."""
    if launcher == "local":
        return list(job.work.warnings)
    written = launching.written(job, plan.cluster, site, launcher)
    own = [f"{job.work.args[0]}: {warning}" for warning in job.work.warnings]
    return own + [text for text in written.warnings if text not in job.work.warnings and "--segment" not in text]


def _sources(criterion: Criterion, benchmark: Benchmark, *, has_peers: bool) -> str:
    parts = [criterion.source] if criterion.floor else []
    parts += [f"{100 * criterion.scaling:g}% of {benchmark.base}"] if criterion.scaling else []
    parts += [f"{100 * criterion.peers:g}% of its peers' median"] if criterion.peers and has_peers else []
    return "; ".join(parts) + "; nothing comparable is published" * bool(parts and not criterion.floor)


def _row(name: str, limit: float | None, unit: str, source: str) -> dict[str, Any]:
    return {"name": name, "limit": limit, "unit": unit, "source": source}


def _job(job: Job, plan: AcceptancePlan) -> dict[str, Any]:
    gpus = len(job.nodes) * plan.cluster.gpus_per_node * plan.cluster.has_gpus
    return {
        "name": job.name,
        "stage": job.benchmark.stage,
        "benchmark": job.benchmark.name,
        "nodes": len(job.nodes),
        "args": list(job.work.args),
        "env": launching.variables(job, plan.cluster),
        "seconds": round(job.work.seconds),
        "gpu_hours": gpus * job.work.seconds / 3600,
    }
