"""The pipeline's schedule, played pass by pass in the order that Megatron-Core runs it."""

from collections.abc import Sequence

from perf_recipes.model.pipeline import Schedule

FORWARD_SHARE = 1 / 3
Times = dict[tuple[int, int, bool], tuple[float, float]]
"""By stage, microbatch and whether it is the forward pass: when a pass starts and ends."""


def timeline(stages_s: Sequence[float], schedule: Schedule) -> Times:
    """Each pass starts as soon as its rank is free and its input has been computed."""
    ranks, last = schedule.ranks, len(stages_s) - 1
    waiting, free, times = [schedule.passes(rank)[::-1] for rank in range(ranks)], [0.0] * ranks, Times()
    while any(waiting):
        played = len(times)
        for rank, passes in enumerate(waiting):
            while passes:
                chunk, microbatch, is_forward = passes[-1]
                stage = chunk * ranks + rank
                before = stage - 1 if is_forward else min(stage + 1, last)
                needed = before, microbatch, is_forward or stage == last
                if before >= 0 and needed not in times:
                    break
                start = max(free[rank], times[needed][1] if before >= 0 else 0.0)
                free[rank] = start + stages_s[stage] * (FORWARD_SHARE if is_forward else 1 - FORWARD_SHARE)
                times[stage, passes.pop().microbatch, is_forward] = start, free[rank]
        if len(times) == played:
            raise ValueError(f"{schedule.microbatches} microbatches cannot be interleaved over {ranks} ranks.")
    return times
