"""The moments that the model looks at, against a replay of Megatron-Core's own schedule."""

import random
from types import SimpleNamespace

from megatron.core.pipeline_parallel import schedules

from perf_recipes import ConfigContainer
from perf_recipes.memory.estimate import in_flight
from perf_recipes.model.pipeline import Schedule


def pipeline(ranks, chunks, microbatches, group=None):
    cfg = ConfigContainer()
    cfg.target.num_gpus, cfg.train.global_batch_size = ranks, microbatches
    cfg.model.update(pipeline_model_parallel_size=ranks, virtual_pipeline_model_parallel_size=chunks)
    cfg.set("model.microbatch_group_size_per_vp_stage", group)
    return cfg


def chunks_in_flight(cfg, rank):
    return max(sum(point.microbatches) for point in in_flight(Schedule.of(cfg), rank))


def replayed_peak(ranks, rank, chunks, microbatches, group, sizes):
    peers = SimpleNamespace(
        pp_group=SimpleNamespace(size=lambda: ranks, rank=lambda: rank), virtual_pipeline_model_parallel_size=chunks
    )
    warm_up = schedules.get_pp_rank_microbatches(microbatches, chunks, group, p2p_communicator=peers)[2]
    order = [chunk for _, chunk in schedules.get_schedule_table(microbatches, chunks, group)]
    held = peak = 0
    for index, chunk in enumerate(order):
        held += sizes[chunk]
        peak = max(peak, held)
        if index >= warm_up:
            held -= sizes[chunks - 1 - order[index - warm_up]]
    return peak


def test_the_peak_of_uneven_chunks_is_that_of_megatron_cores_schedule():
    rng = random.Random(0)
    for _ in range(300):
        ranks, chunks = rng.randint(2, 8), rng.randint(2, 6)
        rank, group = rng.randrange(ranks), rng.choice([ranks, ranks, 2 * ranks])
        microbatches, sizes = group * rng.randint(1, 9), [rng.randint(0, 9) for _ in range(chunks)]
        cfg = pipeline(ranks, chunks, microbatches, group)
        ours = max(
            sum(count * size for count, size in zip(point.microbatches, sizes, strict=True))
            for point in in_flight(Schedule.of(cfg), rank)
        )
        assert ours == replayed_peak(ranks, rank, chunks, microbatches, group, sizes)
        assert chunks_in_flight(cfg, rank) == replayed_peak(ranks, rank, chunks, microbatches, group, [1] * chunks)


def test_a_plain_pipeline_holds_a_microbatch_for_each_later_stage_while_there_are_enough():
    assert [chunks_in_flight(pipeline(4, None, 16), rank) for rank in range(4)] == [4, 3, 2, 1]
    assert [chunks_in_flight(pipeline(4, None, 2), rank) for rank in range(4)] == [2, 2, 2, 1]
