"""Which forward passes a pipeline rank has run whose backward passes are still to come."""

import functools
from typing import NamedTuple

from perf_recipes.config import ConfigContainer, num_microbatches
from perf_recipes.config.arithmetic import is_interleaved


class Moment(NamedTuple):
    """The start of a backward pass."""

    in_flight: tuple[int, ...]
    """The microbatches in each of the rank's chunks."""
    chunk: int
    """The one whose backward pass starts."""


def chunks_in_flight(cfg: ConfigContainer, rank: int) -> int:
    """The most at any time, where each is one microbatch in one of the rank's chunks of the model."""
    return max(sum(moment.in_flight) for moment in fullest_moments(cfg, rank))


def fullest_moments(cfg: ConfigContainer, rank: int) -> tuple[Moment, ...]:
    """The moments of a step at which the rank may be at its peak, whatever each chunk keeps.

    Under combined 1F1B a forward pass runs inside each backward pass. It is not counted until it has ended.
    """
    model, microbatches = cfg.model, max(num_microbatches(cfg), 1)
    ranks = model.pipeline_model_parallel_size
    if not is_interleaved(cfg):
        return (Moment((min(ranks - rank, microbatches),), 0),)
    chunks = model.virtual_pipeline_model_parallel_size or 1
    group = cfg.get("model.microbatch_group_size_per_vp_stage") or ranks
    ahead = 2 * (ranks - rank - 1) + (chunks - 1) * group + 1
    return _interleaved(chunks, group, ahead, min(microbatches, 4 * group + microbatches % group))


@functools.lru_cache(maxsize=4096)
def _interleaved(chunks: int, group: int, ahead: int, microbatches: int) -> tuple[Moment, ...]:
    """Groups of microbatches visit the chunks in turn, and their backward passes visit them in reverse."""
    sizes = [min(group, microbatches - start) for start in range(0, microbatches, group)]
    forwards = [chunk for size in sizes for chunk in range(chunks) for _ in range(size)]
    backwards = [chunks - 1 - chunk for chunk in forwards]
    counts = [forwards[: ahead - 1].count(chunk) for chunk in range(chunks)]
    steps = list(zip(forwards[ahead - 1 :], backwards, strict=False))
    found = {Moment(tuple(counts), backwards[0])} if not steps else set()
    for index, (forward, backward) in enumerate(steps):
        counts[forward] += 1
        # While the same two chunks take turns, memory changes evenly, so only the ends of such a stretch matter.
        if not 0 < index < len(steps) - 1 or not steps[index - 1] == steps[index] == steps[index + 1]:
            found.add(Moment(tuple(counts), backward))
        counts[backward] -= 1
    return tuple(sorted(found))
