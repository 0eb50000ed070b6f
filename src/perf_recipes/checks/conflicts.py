"""Typed settings that cannot go together, or that the backend does not have."""

from collections.abc import Iterator

from perf_recipes.config import ConfigContainer
from perf_recipes.config.values import show
from perf_recipes.findings import Problem, error, setting
from perf_recipes.resolve.conflicts import find_conflicts


def problems(cfg: ConfigContainer) -> Iterator[Problem]:
    """The conflicts that resolving could not settle without replacing something typed."""
    blamed: set[str] = set()
    for conflict in find_conflicts(cfg):
        first, *others = keys = (*conflict.remedies, *conflict.causes)
        if blamed.intersection(keys):  # It stems from a setting that has been refused already.
            continue
        blamed.add(first)
        context = f" with {' and '.join(setting(cfg, key) for key in others)}" if others else ""
        fix = f"{first}={show(conflict.remedies[first])}"
        message = f"{setting(cfg, first)} cannot be used{context}: {conflict.why}. Try {fix}."
        yield error(conflict.rule, keys, message, *({key: value} for key, value in conflict.remedies.items()))
