"""What a job's log says of its nodes, by the readers of `fabric`, `report` and `logs`."""

import functools
import json
import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from perf_recipes.accept.health import CHECKS, checks_for, read_health
from perf_recipes.accept.jobs import Job, Outcome
from perf_recipes.accept.plan_file import AcceptancePlan
from perf_recipes.accept.probe import MARK
from perf_recipes.accept.stages import TOKENS
from perf_recipes.errors import ConfigError
from perf_recipes.fabric.judging import judge
from perf_recipes.fabric.reading import read_runs
from perf_recipes.fabric.runs import Row, Run, bus_factor
from perf_recipes.launch.submitted import Ending
from perf_recipes.logs import Verdict, read_lines, split_prefix
from perf_recipes.logs.failures import Failure, FailureReader, nearer
from perf_recipes.report import Job as KnownJob
from perf_recipes.report import report
from perf_recipes.resolve import resolve
from perf_recipes.results.timing import mean_s


def outcome_of(job: Job, logs: list[Path], ending: Ending, plan: AcceptancePlan, *, kubernetes: bool) -> Outcome:
    """A job passes only if its log holds the evidence, and its scheduler did not see it fail."""
    if kubernetes and not any(log.stat().st_size for log in logs):  # Its time limit runs while its pods are pending.
        return Outcome(f"{ending.words}, and its pods left no log", is_unknown=True)
    if not logs:
        why = f"{ending.words}, and left no log. The nodes must share the output directory"
        return Outcome(why, is_unknown=ending.succeeded is not False)
    first_failure = functools.cache(lambda: _first_failure(logs))
    try:
        match job.benchmark.stage:
            case "health":
                found = _health(job, _evidence(logs, job), plan, kubernetes)
            case "gpu":
                found = _load(job, _evidence(logs, job))
            case "fabric":
                found = _fabric(job, logs, plan)
            case "training":
                found = _training(job, logs, plan)
    except ConfigError as error:
        failure = first_failure()
        found = Outcome(failure.message if failure else f"{ending.words}, and {error}")
    if not found.error and ending.succeeded is False:
        found = replace(found, error=failure.message if (failure := first_failure()) else ending.words)
    elif not found.error and not all(0 < found.figures.get(key, 0) < math.inf for key in job.benchmark.criteria):
        found = Outcome("the job's log has no throughput figure")
    if found.error and (failure := first_failure()) and failure.kind == "hardware":
        host = job.nodes[0] if len(job.nodes) == 1 else failure.host
        found = replace(found, blamed=found.blamed or ({host: failure.message} if host and host in job.nodes else {}))
    return replace(found, error=found.error and found.error.rstrip("."))


def _first_failure(logs: list[Path]) -> Failure | None:
    first = None
    for log in logs:
        reader = FailureReader()
        try:
            for number, line in enumerate(read_lines(log), 1):
                if MARK not in line and (found := reader.read(line, split_prefix(line).text, number)):
                    first = nearer(first, found)
        except ConfigError:
            continue
    return first


def _evidence(logs: list[Path], job: Job) -> dict[str, Any]:
    for line in (line for log in logs for line in read_lines(log, longest=1 << 26) if MARK in line):
        try:
            found: dict[str, Any] = json.loads(line.partition(MARK)[2])
        except ValueError:
            continue
        if found["node"] != job.nodes[0]:
            raise ConfigError(f"it ran on {found['node']} instead of {job.nodes[0]}")
        return found
    raise ConfigError("its log has no result")


def _health(job: Job, evidence: dict[str, Any], plan: AcceptancePlan, kubernetes: bool) -> Outcome:
    details = {"machine": evidence["machine"], "software": evidence["software"]}
    if not plan.cluster.has_gpus:
        return Outcome(details=details)
    tools = {name: (status, text) for name, (status, text) in evidence["tools"].items()}
    health = read_health(tools, evidence["uptime_s"], plan.expected)
    asked = checks_for(plan.cluster.gpu, plan.network_ports, plan.waive, kubernetes=kubernetes)
    health.notes += [f"{CHECKS[name]}, waived: {text}" for name, text in health.faults.items() if name in plan.waive]
    health.faults = {name: text for name, text in health.faults.items() if name in asked}
    details["software"] |= {"Driver": health.driver, "GPU": health.product}
    error = "; ".join(health.faults.values()) or None
    return Outcome(error, blamed={job.nodes[0]: error} if error else {}, details=details | asdict(health))


def _load(job: Job, evidence: dict[str, Any]) -> Outcome:
    """A node is as fast as its slowest GPU."""
    devices, has_gpus = evidence["devices"], job.work.args[1] == "cuda"
    details = {"software": evidence["software"], "devices": devices}
    for index, device in enumerate(devices):
        if device["wrong"] or device["wrong_copies"]:
            what = "matmuls" if device["wrong"] else "copies"
            error = f"{f'GPU {index}' if has_gpus else 'the CPU'} gave wrong results in its {what}"
            return Outcome(error, blamed={job.nodes[0]: error}, is_wrong=True, details=details)
    slowest = {key: min(range(len(devices)), key=lambda at: devices[at][key]) for key in job.benchmark.criteria}
    figures = {key: devices[index][key] for key, index in slowest.items()}
    return Outcome(figures=figures, details=details | {"slowest": slowest if has_gpus else None})


def _busbw(run: Run, row: Row) -> float:
    """From the time, since the printed figure has two decimals, which is too few for CPUs."""
    seconds = max(half.time_us for half in row.halves) / 1e6
    return row.size / seconds / 1e9 * bus_factor(run.collective or "", run.ranks or 1) if seconds > 0 else math.inf


def _fabric(job: Job, logs: list[Path], plan: AcceptancePlan) -> Outcome:
    cluster, runs = plan.cluster, [run for log in logs for run in read_runs(log, None)]
    judged = [judge(run, cluster.gpu if cluster.has_gpus else None, {None: 0.0}) for run in runs]
    if any(run.out_of_bounds for run in runs):
        error = "a collective gave wrong values"
        return Outcome(error, blamed={job.nodes[0]: error} if len(job.nodes) == 1 else {}, is_wrong=True)
    if fault := next((text for one in judged for _, text in one.faults), None):
        raise ConfigError(fault)
    if {run.collective for run in runs} != job.benchmark.criteria.keys():
        raise ConfigError("its log is missing the results of a collective")
    if strangers := {host for run in runs for host in run.hosts} ^ set(job.nodes):
        raise ConfigError(f"its ranks did not run on the assigned nodes (first mismatch: {min(strangers)})")
    curves = {str(run.collective): [(row.size, _busbw(run, row)) for row in run.rows] for run in runs}
    return Outcome(figures={name: max(curve)[1] for name, curve in curves.items()}, details={"curves": curves})


def _training(job: Job, logs: list[Path], plan: AcceptancePlan) -> Outcome:
    """Its speed is the mean after warm-up, so stalls count."""
    cfg = resolve(job.work.args, environ={}).config
    known = KnownJob(cfg, plan.cluster.gpu if plan.cluster.has_gpus else None)
    run = report(logs, job=known, one_job=True).runs[0]
    if run.result is not Verdict.PASSED:
        return Outcome(run.reasons[0].text)
    if not (run.timing and run.rates.tokens_per_s and (average := mean_s(run.timing.after_warm_up))):
        raise ConfigError("it ran too few steps to be timed")
    details = {"step_s": average, "steps": run.steps, "caveats": run.comparison.caveats}
    return Outcome(figures={TOKENS: run.rates.tokens_per_s * run.timing.step_s / average}, details=details)
