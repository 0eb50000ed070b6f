"""The verdict, as the JSON report. The page and the text are made from that alone, so an old report stays readable."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from perf_recipes.accept.campaign import Campaign
from perf_recipes.accept.folder import Setting
from perf_recipes.accept.health import CHECKS, checks_for, rule_of
from perf_recipes.accept.hostlists import compress
from perf_recipes.accept.isolation import Findings, Trial, number
from perf_recipes.accept.jobs import STAGES, Benchmark
from perf_recipes.accept.plan_file import AcceptancePlan
from perf_recipes.accept.stages import HEALTH
from perf_recipes.logs import Verdict
from perf_recipes.runtime.machine import version_of

CLEAN = {
    "health": "Nodes answer and agree",
    "gpu": "Load jobs end with right results",
    "fabric": "Fabric jobs end with right results",
    "training": "Training ends with sane numbers",
}
NO_LIMIT = (
    "not judged: nothing comparable is published, and there are no peer jobs to compare with. Agree on a limit and "
    "set it in limits.floors"
)
NO_GPUS = "This test ran on CPUs, so it says nothing about GPUs."


@dataclass(frozen=True, slots=True)
class Row:
    """A criterion with its worst figure. Of a count, the limit is the most; of a speed, the least."""

    name: str
    stage: str
    value: float | None
    limit: float | None
    unit: str
    source: str
    result: Verdict


def needs_a_limit(benchmark: Benchmark, benchmarks: list[Benchmark], plan: AcceptancePlan) -> bool:
    """A speed that nothing judges is a gap in the evidence about GPUs, unless it is there to judge another by."""
    return plan.cluster.has_gpus and all(other.base != benchmark.name or other.is_soak for other in benchmarks)


def notes_of(plan: AcceptancePlan) -> list[str]:
    waived = f"The plan waives these checks: {', '.join(CHECKS[name] for name in plan.waive)}."
    untrained = ["The plan has no training stage."] * (not plan.workloads)
    return [*[NO_GPUS] * (not plan.cluster.has_gpus), *plan.notes, *untrained, *[waived] * bool(plan.waive)]


def report_of(
    campaign: Campaign, setting: Setting, ended: str | None = None, sums: str | None = None
) -> dict[str, Any]:
    """`sums` is the SHA-256 of the evidence's list of checksums."""
    plan, findings = campaign.plan, campaign.findings
    finished = all(found.is_finished for found in findings)
    untested = _untested(campaign) if finished else {}
    rows, reasons = list[Row](), [f"{node} failed. {reason}." for node, reason in campaign.failed.items()]
    for stage in STAGES:
        if own := [found for found in findings if found.benchmark.stage == stage]:
            rows += _health_rows(own, plan, setting, reasons) if stage == "health" and plan.cluster.has_gpus else []
            rows += [row for found in own for row in _speed_rows(found, campaign, reasons)]
            rows.append(_clean_row(own, reasons))
    for why in dict.fromkeys(untested.values()):
        reasons.append(f"Not tested: {compress(node for node in untested if untested[node] == why)}: {why}.")
    results = [row.result for row in rows] + [Verdict.FAILED] * bool(campaign.failed)
    results += [Verdict.INCOMPLETE] * (bool(untested) or not finished)
    return {
        "result": Verdict.worst(results),
        "reasons": ["The acceptance test has not finished."] * (not finished) + reasons,
        "criteria": [asdict(row) for row in rows],
        "failed_nodes": list(campaign.failed),
        "untested_nodes": list(untested),
        "node_reasons": campaign.failed | untested,
        "finished": finished,
        "started": setting.started,
        "ended": ended,
        "suite": plan.suite,
        "launcher": setting.launcher,
        "place": setting.site.partition if setting.launcher == "slurm" else setting.site.namespace,
        "gpu": plan.cluster.gpu,
        "gpus_per_node": plan.cluster.gpus_per_node,
        "domains": campaign.domains,
        "software": _software(campaign),
        "notes": notes_of(plan),
        "remarks": list(_remarks(campaign)),
        "reruns": setting.reruns,
        "evidence_sha256": sums,
        "benchmarks": [_benchmark(found) for found in findings],
        "jobs": [_job(trial, found) for found in findings for trial in found.trials],
    }


def _untested(campaign: Campaign) -> dict[str, str]:
    """Nodes that have not failed, and that no job of some stage gave evidence of."""
    untested = dict(campaign.absent)
    for stage in STAGES:
        own = [found for found in campaign.findings if found.benchmark.stage == stage]
        seen = {node for found in own for one in found.trials if not one.outcome.is_unknown for node in one.job.nodes}
        for node in (node for nodes in campaign.domains.values() for node in nodes if own and node not in seen):
            untested.setdefault(node, f"did not run in the {stage} stage")
    return {node: why for node, why in untested.items() if node not in campaign.failed}


def _health_rows(own: list[Findings], plan: AcceptancePlan, setting: Setting, reasons: list[str]) -> Iterator[Row]:
    seen = [(one.job.nodes[0], one.outcome.details) for found in own for one in found.trials]
    seen = [(node, details) for node, details in seen if "faults" in details]
    drivers = Counter(details["driver"] for _, details in seen if details["driver"]).most_common()
    for name in checks_for(
        plan.cluster.gpu, plan.network_ports, plan.waive, kubernetes=setting.launcher == "kubernetes"
    ):
        bad = {node for node, details in seen if name in details["faults"]}
        if name == "driver":
            bad = {node for node, details in seen if details["driver"] and details["driver"] != drivers[0][0]}
        unchecked = {node: details["unchecked"][name] for node, details in seen if name in details["unchecked"]}
        source = f"not checked: {next(iter(unchecked.values()))}" if unchecked else rule_of(name, plan.expected)
        if unchecked:
            reasons.append(
                f"{CHECKS[name]} on {compress(unchecked)}: {source.rstrip('.')}. Fix that so the check can run. To "
                f"accept the nodes without this check, add {name} to the plan's waive list."
            )
        result = Verdict.FAILED if bad else Verdict.INCOMPLETE if unchecked or not seen else Verdict.PASSED
        value = None if result is Verdict.INCOMPLETE else len(bad)
        yield Row(CHECKS[name], "health", value, 0, "nodes at fault", source, result)


def _speed_rows(found: Findings, campaign: Campaign, reasons: list[str]) -> Iterator[Row]:
    benchmark, timed = found.benchmark, [one for one in found.trials if one.stands and not one.outcome.error]
    for key, criterion in benchmark.criteria.items():
        name, stage, unit = criterion.name, benchmark.stage, criterion.unit
        if limit := found.shared.get(key):
            median = f"the median job reached {number(found.medians[key])} {unit}"
            reasons.append(
                f"{name}: {median}, under {number(limit.value)}, {limit.source}. No single node is the cause."
            )
            yield Row(name, stage, found.medians[key], limit.value, unit, limit.source, Verdict.FAILED)
        elif judged := [one for one in timed if key in one.limits]:
            worst = min(judged, key=lambda one: one.outcome.figures[key] / (one.limits[key].value or 1))
            result = Verdict.INCOMPLETE if found.gaps or not found.is_finished else Verdict.PASSED
            source = worst.limits[key].source + "; no published figure to compare with" * (criterion.floor is None)
            result = Verdict.FAILED if key in worst.shortfalls else result
            yield Row(name, stage, worst.outcome.figures[key], worst.limits[key].value, unit, source, result)
        elif needs_a_limit(benchmark, [one.benchmark for one in campaign.findings], campaign.plan):
            reasons += [f"{name} is {NO_LIMIT}."] * bool(timed)
            value = min((one.outcome.figures[key] for one in timed), default=None)
            yield Row(
                name, stage, value, criterion.floor, unit, NO_LIMIT if timed else "not measured", Verdict.INCOMPLETE
            )


def _clean_row(own: list[Findings], reasons: list[str]) -> Row:
    """A node's health faults have rows of their own."""
    stage = own[0].benchmark.stage
    standing = [one for found in own for one in found.trials if one.stands or one.outcome.blamed]
    failed = sum(
        bool(one.outcome.error) and not (one.outcome.is_unknown or "faults" in one.outcome.details) for one in standing
    )
    failed += sum(len(found.problems) + len(found.odd) for found in own if stage == "health" and not found.is_broken)
    for found in own:
        reasons += [f"{found.benchmark.name}: {problem}." for problem in found.problems]
        reasons += [f"{found.benchmark.name}: {gap}." for gap in found.gaps[:3] if found.benchmark.name != HEALTH]
    has_gaps = any(found.gaps or not found.is_finished for found in own)
    result = Verdict.FAILED if failed else Verdict.INCOMPLETE if has_gaps else Verdict.PASSED
    value = failed if any(found.trials for found in own) else None
    return Row(CLEAN[stage], stage, value, 0, "failed jobs", "each job's log and its scheduler", result)


def _software(campaign: Campaign) -> dict[str, str]:
    """As the nodes reported it. Where they differ, each version has its count."""
    seen: dict[str, dict[str, str]] = {}
    for trial in (trial for found in campaign.findings for trial in found.trials):
        for name, version in trial.outcome.details.get("software", {}).items():
            seen.setdefault(name, {}).update({trial.job.nodes[0]: version} if version else {})
    counts = {name: Counter(versions.values()).most_common(4) for name, versions in seen.items() if versions}
    found = {name: ", ".join(f"{v} ({n})" if many[1:] else v for v, n in many) for name, many in counts.items()}
    trials = (trial for one in campaign.findings for trial in one.trials)
    if images := sorted({image for trial in trials if (image := trial.outcome.details.get("image"))}):
        found["Image"] = ", ".join(images)
    return found | {"perf-recipes": version_of("perf-recipes") or "unknown"}


def _remarks(campaign: Campaign) -> Iterator[str]:
    """What a reader may want to know, and that decides nothing."""
    for found in campaign.findings:
        name, caveats = found.benchmark.name, dict[str, None]()
        for trial in found.trials:
            nodes, details = trial.job.nodes, trial.outcome.details
            yield from (f"{nodes[0]}: {note}." for note in details.get("notes", ()))
            caveats |= dict.fromkeys(details.get("caveats", ()))
            is_fluke = trial.purpose == "first" and not (trial.passed or trial.stands or trial.outcome.is_unknown)
            if is_fluke and any(one.stands and one.passed and one.job.nodes == nodes for one in found.trials):
                yield f"{name} on {compress(nodes)} passed only when repeated. First attempt: {trial.reason}."
        yield from (f"{name}, against the published result: {caveat}." for caveat in caveats)


def _benchmark(found: Findings) -> dict[str, Any]:
    benchmark = found.benchmark
    about = {"name": benchmark.name, "stage": benchmark.stage, "base": benchmark.base, "finished": found.is_finished}
    return about | {"units": {key: one.unit for key, one in benchmark.criteria.items()}, "medians": found.medians}


def _job(trial: Trial, found: Findings) -> dict[str, Any]:
    """A rerun repeats a job that did not pass, and a health job that was not whole or that others disagree with."""
    outcome, is_health = trial.outcome, found.benchmark.stage == "health"
    result = Verdict.INCOMPLETE if outcome.is_unknown else Verdict.PASSED if trial.passed else Verdict.FAILED
    doubtful = (
        bool(found.problems or found.odd or outcome.details.get("unchecked")) if is_health else bool(found.shared)
    )
    return {
        "name": trial.job.name,
        "stage": found.benchmark.stage,
        "benchmark": found.benchmark.name,
        "nodes": list(trial.job.nodes),
        "purpose": trial.purpose,
        "result": result,
        "reason": None if trial.passed else trial.reason,
        "stands": trial.stands,
        "figures": outcome.figures,
        "curves": outcome.details.get("curves"),
        "needs_rerun": result is not Verdict.PASSED or doubtful,
    }
