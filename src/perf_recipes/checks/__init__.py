"""Pure rules over a resolved config. They change nothing, and report every problem at once, each with a fix."""

from typing import Any

from perf_recipes.checks import (
    batch,
    conflicts,
    data,
    environment,
    experts,
    grids,
    heads,
    launch,
    pipeline,
    schedule,
    unused,
)
from perf_recipes.checks.findings import Findings, Problem
from perf_recipes.config import flops_per_token, parameter_count
from perf_recipes.errors import ConfigError
from perf_recipes.resolve import Resolution

__all__ = ["Findings", "Problem", "check", "failure_summary", "summary"]

_TOPICS = (grids, batch, pipeline, heads, experts, schedule, environment)


def check(resolution: Resolution, *, running: bool = False, world_size: int | None = None) -> Findings:
    """Find everything that would stop the run, or that its user should know.

    Args:
        resolution: What `perf_recipes.resolve` returned.
        running: Whether training is about to start here. Otherwise a missing data file may yet exist on the cluster.
        world_size: The ranks that were started, if any were.
    """
    cfg = resolution.config
    problems = [
        *launch.problems(resolution, world_size),
        *(problem for topic in _TOPICS for problem in topic.problems(cfg)),
        *conflicts.problems(cfg),
        *data.problems(cfg, running),
        *unused.problems(resolution),
    ]
    return Findings(
        errors=[problem for problem in problems if not problem.is_warning],
        warnings=[problem for problem in problems if problem.is_warning],
    )


def summary(resolution: Resolution, findings: Findings) -> dict[str, Any]:
    """The object that `--dryrun --json` prints."""
    return {
        "ok": findings.ok,
        "errors": [problem.as_json() for problem in findings.errors],
        "warnings": [problem.as_json() for problem in findings.warnings],
        "adapted": [adaptation.as_json() for adaptation in resolution.adapted],
        "notes": list(resolution.notes),
        "config": resolution.config.flat(),
        "parameters": parameter_count(resolution.config),
        "flops_per_token": flops_per_token(resolution.config),
    }


def failure_summary(error: ConfigError) -> dict[str, Any]:
    """The same object, for input that did not resolve to a config."""
    return {
        "ok": False,
        "errors": [Problem(error.keys, str(error)).as_json()],
        "warnings": [],
        "adapted": [],
        "notes": [],
        "config": {},
        "parameters": None,
        "flops_per_token": None,
    }
