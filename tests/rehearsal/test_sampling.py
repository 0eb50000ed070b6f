"""A rehearsal of a few ranks and microbatches tells what the whole would."""

import pytest
from support.command_lines import DEEPSEEK, LLAMA, LLAMA_FSDP, LLAMA_PIPELINE, resolved
from support.rehearsals import rehearsed, shortened

from perf_recipes.rehearsal import transfers
from perf_recipes.rehearsal.ledger import Transfer
from perf_recipes.rehearsal.sampling import telling_ranks

MOE = "model.num_layers=4 model.moe_layer_freq=[0,1,0,1] model.mtp_num_layers=0 model.num_moe_experts=128"


@pytest.mark.parametrize(
    ("line", "microbatches", "run"),
    [
        (f"{LLAMA} model.num_layers=1", 5, [1, 2]),
        (f"{LLAMA_FSDP} model.num_layers=3 model.cpu_offloading_num_layers=1", 4, [1, 2]),
        (
            f"{LLAMA_PIPELINE} model.num_layers=3 -pp 3 -ng 48 model.virtual_pipeline_model_parallel_size=null",
            8,
            [3, 4],
        ),
        (f"{DEEPSEEK} {MOE} -pp 2 -vp 2", 8, [2, 4]),
    ],
    ids=["full-iteration graph", "FSDP", "1F1B", "interleaved with layer graphs"],
)
def test_scaled_counts_equal_a_full_steps(line, microbatches, run):
    resolution = shortened(line, microbatches)
    scaled, full = rehearsed(resolution), rehearsed(resolution, full_step=True)
    assert (scaled.rehearsed_microbatches, full.rehearsed_microbatches) == (run, [microbatches])
    for ours, theirs in zip(scaled.ranks, full.ranks, strict=True):
        for figure in ("flops", "matmuls", "collectives", "host_read_places", "graph_replays", "offloaded_gib"):
            assert getattr(ours, figure) == getattr(theirs, figure), figure
        assert ours.peak_gib == pytest.approx(theirs.peak_gib, rel=0.01)
    assert full.matched_stages == [(stage, stage + 1) for stage in range(len(full.ranks) - 1)]


def test_the_ranks_are_the_first_the_last_and_the_fullest_between():
    assert telling_ranks(resolved(LLAMA).config) == [0, 7]
    assert telling_ranks(resolved(DEEPSEEK).config) == [0, 64, 255]
    uneven = resolved(f"{DEEPSEEK} model.pipeline_model_parallel_layout='\"Et*4|t*3|t*5|(t*4|)*12tmL\"'")
    assert telling_ranks(uneven.config) == [0, 128, 255]


@pytest.mark.parametrize(
    ("received", "fault"),
    [([8, 16], None), ([16, 8], "message 1"), ([8], "waits for nothing"), ([8, 16, 4], "sends nothing")],
)
def test_transfers_must_agree_in_order_and_size(received, fault):
    by_stage = {
        0: [Transfer("send", 16, "pipeline", size) for size in (8, 16)],
        1: [Transfer("recv", 0, "pipeline", size) for size in received],
    }
    matched, faults = transfers.compare(resolved(LLAMA_PIPELINE).config, by_stage)
    assert matched == ([] if fault else [(0, 1)])
    assert [fault in sentence for sentence in faults] == ([True] if fault else [])
