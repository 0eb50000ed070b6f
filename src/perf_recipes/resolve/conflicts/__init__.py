"""Settings that cannot go together, and the ways out.

One list serves two ends. `settle_conflicts` takes a way out that changes only an inherited value. A conflict that
remains is between things that the user typed, and `perf_recipes.checks` reports it.
"""

from collections.abc import Iterator

from perf_recipes.config import ConfigContainer
from perf_recipes.resolve.conflicts import backend, experts, graphs, layers, memory, optimizer, parallel, precision
from perf_recipes.resolve.conflicts.conflict import Conflict
from perf_recipes.resolve.resolution import Resolution

__all__ = ["Conflict", "find_conflicts", "settle_conflicts"]


def settle_conflicts(resolution: Resolution) -> None:
    """Change inherited values until none is in a conflict. A key changes at most once, so this ends."""
    settled: set[str] = set()
    while remedy := _next_remedy(resolution, settled):
        resolution.adapt(*remedy)
        settled.add(remedy[0])


def _next_remedy(resolution: Resolution, settled: set[str]) -> tuple[str, object, str] | None:
    for conflict in find_conflicts(resolution.config):
        for key, value in conflict.remedies.items():
            if key not in settled and not resolution.is_typed(key):
                return key, value, conflict.why
    return None


def find_conflicts(cfg: ConfigContainer) -> Iterator[Conflict]:
    """Every conflict in the config. The backend's come first, so that theirs is the reason given."""
    for topic in (backend, precision, optimizer, parallel, layers, experts, memory, graphs):
        yield from topic.conflicts(cfg)
