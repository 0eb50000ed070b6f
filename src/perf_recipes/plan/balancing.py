"""Cutting the layers into pipeline stages of even time, counting the embedding, MTP and the loss at what they cost."""

import bisect
import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from perf_recipes.config import ConfigContainer
from perf_recipes.config.layers import decoder_symbols
from perf_recipes.config.layout import LAYOUT_KEY, write_layout
from perf_recipes.resolve.shape import PATTERN

Counts = tuple[int, ...]
"""The layers in each stage."""


@dataclass(frozen=True, slots=True)
class Costs:
    """Seconds for one microbatch: of each layer, and of what the first and the last stage do besides."""

    layers: Sequence[float]
    first: float
    last: float

    def stages(self, counts: Counts) -> list[float]:
        """The time of each stage."""
        before = [0.0, *accumulate(self.layers)]
        seconds = [before[end] - before[start] for start, end in pairwise([0, *accumulate(counts)])]
        seconds[0] += self.first
        seconds[-1] += self.last
        return seconds


def cuts(costs: Costs, stages: int, bare_loss: bool) -> list[Counts]:
    """A few good ways to cut. Every stage gets a layer, but with `bare_loss` the last need not."""
    least = [1] * (stages - 1) + [int(not bare_loss)]
    if sum(least) > len(costs.layers):
        return []
    return list(dict.fromkeys([_lightest_first(costs, least), _at_even_times(costs, least)]))


def _lightest_first(costs: Costs, least: list[int]) -> Counts:
    """Hand out layers of the usual cost. The fuller stages end up side by side, and so on different ranks."""
    usual, counts = sorted(costs.layers)[len(costs.layers) // 2], list(least)
    loads = [float(count) for count in counts]
    opening = costs.layers[: len(costs.layers) // len(least) + 1]  # Dense layers there are cheaper, or dearer.
    loads[0] += (costs.first + sum(opening)) / usual - len(opening)
    loads[-1] += costs.last / usual
    heap = sorted((load, stage) for stage, load in enumerate(loads))
    for _ in range(len(costs.layers) - sum(least)):
        load, stage = heap[0]
        counts[stage] += 1
        heapq.heapreplace(heap, (load + 1, stage))
    return tuple(counts)


def _at_even_times(costs: Costs, least: list[int]) -> Counts:
    """Cut where the running time is nearest to each stage's share, which suits layers of unlike costs."""
    before = list(accumulate(costs.layers, initial=costs.first))
    middles = [(start + end) / 2 for start, end in pairwise(before)]
    share, ends, owed = (before[-1] + costs.last) / len(least), [0], sum(least)
    for stage, fewest in enumerate(least[:-1], start=1):
        owed -= fewest
        ends.append(min(max(bisect.bisect(middles, stage * share), ends[-1] + fewest), len(middles) - owed))
    return tuple(end - start for start, end in pairwise([*ends, len(middles)]))


def written(cfg: ConfigContainer, counts: Counts) -> dict[str, object]:
    """The setting that gives these stages: a hybrid's pattern, or a transformer's layout."""
    if (pattern := cfg.model.hybrid_layer_pattern) is not None:
        symbols, (_, slash, mtp) = decoder_symbols(cfg), pattern.partition("/")
        spans = pairwise([0, *accumulate(counts)])
        return {PATTERN: "|".join(symbols[start:end] for start, end in spans) + slash + mtp}
    return {LAYOUT_KEY: write_layout(counts, cfg.model.mtp_num_layers or 0) if len(counts) > 1 else None}
