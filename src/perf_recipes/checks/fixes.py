"""Trying a rule's proposals, so that no fix is offered that would itself be refused."""

from collections.abc import Callable
from dataclasses import replace

from perf_recipes.config.spellings import DTYPE_KEYS
from perf_recipes.config.values import show
from perf_recipes.errors import ConfigError
from perf_recipes.findings import Problem
from perf_recipes.resolve import Resolution
from perf_recipes.resolve.flags import KEY_FLAGS
from perf_recipes.resolve.stages import derive_again

Changes = dict[str, object]
Find = Callable[[Resolution], list[Problem]]

_FURTHER_CHANGES = 3
_PLAIN_FLAGS = {"-ng", "--nproc", "-gn", "--data", "--proxy", *(flag.names.split()[0] for flag in KEY_FLAGS)}


def with_fix(problem: Problem, resolution: Resolution, problems: list[Problem], find: Find) -> Problem:
    """Add the first proposal that passes, with any further changes that it calls for. `problems` may remain."""
    standing = [other for other in problems if not other.is_warning or other.rule == problem.rule]
    others = {(other.rule, other.keys) for other in standing} - {(problem.rule, problem.keys)}
    for depth in (0, _FURTHER_CHANGES):
        for proposal in filter(None, problem.proposals):
            changes = _completed(proposal, resolution, find, others, problem.rule, depth)
            if changes is not None and (words := _words(resolution, changes)):
                as_advised = changes == problem.proposals[0]
                message = problem.message if as_advised else f"{problem.message} Suggested fix: {' '.join(words)}"
                return replace(problem, message=message, fix=words)
    return problem


def _completed(
    changes: Changes,
    resolution: Resolution,
    find: Find,
    others: set[tuple[str, tuple[str, ...]]],
    rule: str,
    depth: int,
) -> Changes | None:
    try:
        again = derive_again(resolution, changes)
    except ConfigError:
        return None
    if again is None:
        return None
    left = [p for p in find(again) if (p.rule, p.keys) not in others and (p.rule == rule or not p.is_warning)]
    if not left:
        return changes
    for proposal in left[0].proposals[:2] if depth else ():
        if found := _completed(changes | proposal, resolution, find, others, rule, depth - 1):
            return found
    return None


def _words(resolution: Resolution, changes: Changes) -> tuple[str, ...]:
    """In the spelling that was typed, since a later flag replaces the same flag but disagrees with an override."""
    names = [resolution.spelling(key) for key in changes]
    if any(name in DTYPE_KEYS or (name.startswith("-") and name not in _PLAIN_FLAGS) for name in names):
        return ()
    return tuple(f"{name}={show(value)}" for name, value in zip(names, changes.values(), strict=True))
