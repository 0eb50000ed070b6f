"""Settings that cannot go together, and the ways out.

One list serves two ends. `settle_conflicts` takes a way out that changes only an inherited value. A conflict that
remains is between things that the user typed, and `perf_recipes.checks` reports it.
"""

from collections.abc import Iterator

from perf_recipes.config import ConfigContainer
from perf_recipes.resolve.conflicts import (
    backend,
    compressed_attention,
    delta_net,
    experts,
    graphs,
    hyper_connections,
    layers,
    megakernel,
    memory,
    optimizer,
    parallel,
    precision,
)
from perf_recipes.resolve.conflicts.conflict import Conflict
from perf_recipes.resolve.resolution import Resolution

__all__ = ["Conflict", "find_conflicts", "settle_conflicts"]


def settle_conflicts(resolution: Resolution) -> None:
    """Change inherited values until none is in a conflict. A key changes once, or its list shrinks, so this ends."""
    resolution._settled = {}
    while remedy := _next_remedy(resolution):
        key, conflict = remedy
        resolution.adapt(key, conflict.remedies[key], conflict.why)
        resolution._settled[key] = conflict
    for conflict in list(
        find_conflicts(resolution.config)
    ):  # A later change may have taken away an earlier one's cause.
        for key in conflict.remedies.keys() & resolution._settled.keys():
            if (
                conflict.remedies == {key: resolution.original.get(key)}
                and conflict.why == resolution._settled[key].why
            ):
                resolution.adapt(key, conflict.remedies[key], conflict.why)


def _next_remedy(resolution: Resolution) -> tuple[str, Conflict] | None:
    for conflict in find_conflicts(resolution.config):
        # A value that follows something the user set gives way only after the recipe's own.
        for key in sorted(conflict.remedies, key=resolution._adapted.__contains__):
            now, wanted = resolution.config.get(key), conflict.remedies[key]
            shrinks = isinstance(now, list) and isinstance(wanted, list) and set(wanted) < set(now)
            if (shrinks or key not in resolution._settled) and not resolution.is_typed(key):
                return key, conflict
    return None


def find_conflicts(cfg: ConfigContainer) -> Iterator[Conflict]:
    """Every conflict in the config. The backend's come first, so that theirs is the reason given."""
    kernels = layers, delta_net, compressed_attention, megakernel, experts
    for topic in (backend, precision, optimizer, parallel, *kernels, memory, graphs, hyper_connections):
        yield from topic.conflicts(cfg)
