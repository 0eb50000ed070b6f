"""Rules over a resolved config. They change nothing, and report every problem at once, each with a fix."""

from dataclasses import replace
from typing import Any

from perf_recipes.checks import (
    alignment,
    architecture,
    batch,
    conflicts,
    data,
    documents,
    duties,
    environment,
    grids,
    hardware,
    idle,
    launch,
    memory,
    passed_on,
    pipeline,
    placement,
    risks,
    schedule,
    unused,
)
from perf_recipes.checks.fixes import with_fix
from perf_recipes.config.racks import Racks
from perf_recipes.credentials import masked
from perf_recipes.errors import ConfigError
from perf_recipes.findings import RULES, Findings, Problem, findings_of
from perf_recipes.model.spec import ModelSpec, flops_per_token, parameter_count
from perf_recipes.resolve import Resolution
from perf_recipes.resolve.stages import Subject, resolved

__all__ = ["Findings", "Problem", "Racks", "check", "failure_summary", "summary"]


def check(
    resolution: Subject,
    *,
    running: bool = False,
    world_size: int | None = None,
    racks: Racks | None = None,
    ask_megatron: bool = True,
) -> Findings:
    """Find everything that would stop the run, or that its user should know.

    Args:
        resolution: A config, or anything else that `resolve` takes or returns. It is left alone.
        running: Whether training is about to start here. Otherwise a missing data file may yet exist on the cluster.
        world_size: The ranks that were started, if any were.
        racks: The cluster; by default the fewest racks that hold the job.
        ask_megatron: Whether keys that are only passed on to Megatron-Core are put to it, in another process. A run
            that is starting does not ask, since it builds the same objects next.
    """

    resolution = resolved(resolution)

    def find(tried: Resolution) -> list[Problem]:
        found = _problems(tried, running, world_size, racks or Racks())
        # Megatron-Core stops at its first objection, which would only repeat one of ours.
        refused = [one for one in found if not one.is_warning and (one.kind == "impossible" or not tried.force)]
        if ask_megatron and not running and all(one.rule in memory.NAMES for one in refused):
            found += passed_on.problems(tried.config)
        return found

    found = find(resolution)
    refused = {problem.keys[0] for problem in found if not problem.is_warning}
    found = [one for one in found if one.rule != unused.UNUSED_SETTING.name or one.keys[0] not in refused]
    problems = [with_fix(problem, resolution, found, find) for problem in found]
    if resolution.force:
        problems = [_forced(problem) for problem in problems]
    return findings_of(problems)


def _problems(resolution: Resolution, running: bool, world_size: int | None, racks: Racks) -> list[Problem]:
    cfg, spec = resolution.config, ModelSpec(resolution.config)
    layout = [*(problem for topic in (grids, batch, pipeline) for problem in topic.problems(cfg)), *spec.constraints()]
    # Sizes for each rank mean nothing while the model does not split.
    splits = all(problem.keys[0] in ("train.global_batch_size", "model.seq_length") for problem in layout)
    uneven = {problem.keys[0] for problem in layout}
    return [
        *launch.problems(resolution, world_size),
        *layout,
        *(problem for problem in alignment.problems(spec) if problem.keys[0] not in uneven),
        *(memory.problems(resolution, spec) if splits else ()),
        *batch.ramp_problems(cfg),
        *architecture.problems(cfg),
        *hardware.problems(resolution),
        *(placement.problems(cfg, racks) if splits and not running else ()),
        *schedule.problems(resolution),
        *environment.problems(resolution),
        *risks.problems(resolution, running),
        *conflicts.problems(resolution),
        *data.problems(cfg, running),
        *documents.problems(cfg),
        *duties.problems(resolution, running),
        *unused.problems(resolution, spec),
        *idle.problems(resolution),
    ]


def _forced(problem: Problem) -> Problem:
    if problem.is_warning or not RULES[problem.rule].forceable:
        return problem
    outlook = "expect the run to fail" if problem.kind == "impossible" else "the run may not do what its settings say"
    return replace(
        problem, is_warning=True, message=f"FORCED past the rule {problem.rule}; {outlook}. {problem.message}"
    )


def summary(resolution: Resolution, findings: Findings) -> dict[str, Any]:
    """The object that `--dryrun --json` prints."""
    found = {
        "ok": findings.ok,
        "errors": [problem.as_json() for problem in findings.errors],
        "warnings": [problem.as_json() for problem in findings.warnings],
        "adapted": [adaptation.as_json() for adaptation in resolution.adapted],
        "unchecked": findings.unchecked,
        "notes": list(resolution.notes),
        "config": resolution.config.flat(),
        "parameters": parameter_count(resolution.config),
        "flops_per_token": flops_per_token(resolution.config),
    }
    return dict(masked(found))


def failure_summary(error: ConfigError) -> dict[str, Any]:
    """The same object, for input that did not resolve to a config."""
    return {
        "ok": False,
        "errors": [Problem(error.keys, str(error)).as_json()],
        "warnings": [],
        "adapted": [],
        "unchecked": [],
        "notes": [],
        "config": {},
        "parameters": None,
        "flops_per_token": None,
    }
