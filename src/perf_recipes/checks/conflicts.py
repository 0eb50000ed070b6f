"""Settings that the user chose and that cannot go together, or that the backend does not have."""

from collections.abc import Iterator

from perf_recipes.config.values import show
from perf_recipes.findings import Problem, setting
from perf_recipes.resolve import Resolution
from perf_recipes.resolve.conflicts import Conflict, find_conflicts


def problems(resolution: Resolution) -> Iterator[Problem]:
    """The conflicts that resolving could not settle without replacing something that the user set."""
    cfg, blamed = resolution.config, set[str]()
    for conflict in find_conflicts(cfg):
        first, *others = keys = (*conflict.remedies, *conflict.causes)
        if blamed.intersection(keys):  # It stems from a setting that has been refused already.
            continue
        blamed.add(first)
        reasons, roots = _traced(resolution, conflict, others, {first})
        context = f" with {' and '.join(setting(cfg, key) for key in roots)}" if roots else ""
        fix = f"{first}={show(conflict.remedies[first])}"
        message = f"{setting(cfg, first)} cannot be used{context}: {', and '.join(reasons)}. Try {fix}."
        proposals = ({key: value} for key, value in conflict.remedies.items())
        yield conflict.rule.error(tuple(dict.fromkeys((*keys, *roots))), message, *proposals)


def _traced(resolution: Resolution, conflict: Conflict, keys: list[str], seen: set[str]) -> tuple[list[str], list[str]]:
    """The reasons and the first causes. A key that resolving changed to settle another conflict is not one."""
    reasons, roots = ["it " * conflict.why.startswith("requires") + conflict.why], []
    for key in keys:
        if key in seen:
            continue
        seen.add(key)
        if earlier := resolution._settled.get(key):
            more, found = _traced(resolution, earlier, [*earlier.remedies, *earlier.causes], seen)
            reasons += [reason.replace("it requires", f"{key} requires", 1) for reason in more]
            roots += found or [key]
        else:
            roots.append(key)
    return list(dict.fromkeys(reasons)), roots
