"""The pipeline's schedule, played pass by pass in the order that Megatron-Core runs it."""

from collections.abc import Sequence
from typing import NamedTuple

FORWARD_SHARE = 1 / 3


class Pass(NamedTuple):
    """One microbatch going through one stage."""

    stage: int
    microbatch: int
    is_forward: bool


def timeline(stages_s: Sequence[float], ranks: int, microbatches: int) -> dict[Pass, tuple[float, float]]:
    """When each pass starts and ends: as soon as its rank is free and its input has been computed."""
    waiting = [_order(rank, ranks, len(stages_s) // ranks, microbatches)[::-1] for rank in range(ranks)]
    free, times, last = [0.0] * ranks, dict[Pass, tuple[float, float]](), len(stages_s) - 1
    while any(waiting):
        played = len(times)
        for rank, passes in enumerate(waiting):
            while passes:
                stage, microbatch, is_forward = passes[-1]
                before = stage - 1 if is_forward else min(stage + 1, last)
                needed = Pass(before, microbatch, is_forward or stage == last)
                if before >= 0 and needed not in times:
                    break
                start = max(free[rank], times[needed][1] if before >= 0 else 0.0)
                free[rank] = start + stages_s[stage] * (FORWARD_SHARE if is_forward else 1 - FORWARD_SHARE)
                times[passes.pop()] = start, free[rank]
        if len(times) == played:
            raise ValueError(f"{microbatches} microbatches cannot be interleaved over {ranks} ranks.")
    return times


def _order(rank: int, ranks: int, chunks: int, microbatches: int) -> list[Pass]:
    """Some forward passes to fill the pipeline, then one of each kind in turn, then the remaining backward passes."""
    groups = [range(start, min(start + ranks, microbatches)) for start in range(0, microbatches, ranks)]
    table = [(chunk, microbatch) for group in groups for chunk in range(chunks) for microbatch in group]
    forward = [Pass(chunk * ranks + rank, microbatch, True) for chunk, microbatch in table]
    backward = [Pass((chunks - 1 - chunk) * ranks + rank, microbatch, False) for chunk, microbatch in table]
    later = ranks - rank - 1
    filling = min(later if chunks == 1 else 2 * later + (chunks - 1) * ranks, len(table))
    steady = [one for pair in zip(forward[filling:], backward, strict=False) for one in pair]
    return forward[:filling] + steady + backward[len(table) - filling :]
