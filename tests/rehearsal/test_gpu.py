"""The posing GPU and its ledger, against figures worked out by hand."""

import pytest
from support import on_posing_gpu
from support.command_lines import LLAMA, resolved
from support.rehearsals import shortened

from perf_recipes.rehearsal.processes import RehearsalError, run_in_rehearsal


def run(function, *args):
    return run_in_rehearsal(resolved(LLAMA).config, 0, function, *args)


def test_live_bytes_follow_storage_on_the_gpu_alone():
    assert run(on_posing_gpu.live_bytes) == {
        "a tensor and its view": 8,
        "others on meta and on the host": 8,
        "devices": ["cuda:0", "meta", "cpu", "cpu"],
        "a sum": 16,
        "its storage resized to nothing": 8,
        "only the view left": 8,
        "none left": 0,
        "peak": 16,
    }


def test_weights_that_start_on_the_host_take_none_of_this_machines_memory():
    mebibytes, devices = run(on_posing_gpu.draw_on_host)
    assert (mebibytes < 64, devices) == (True, ["cpu", "cpu"])


def test_a_graph_works_when_replayed_and_holds_its_memory_until_reset():
    assert run(on_posing_gpu.graph_life) == (0, 2 * (2 * 4 * 8 * 16), 3, 0)


def test_a_host_read_is_counted_where_it_happens_and_breaks_a_capture():
    eager = shortened(f"{LLAMA} model.num_layers=1 model.cuda_graph_impl=none", microbatches=3).config
    reads = run_in_rehearsal(eager, 0, on_posing_gpu.read_loss_in_forward)
    ((place, count),) = [(read.place, count) for read, count in reads.items() if read.phase == "forward"]
    assert "read_loss_in_forward" in place and count == 3
    with pytest.raises(RehearsalError, match="operation not permitted when stream is capturing"):
        run_in_rehearsal(shortened(f"{LLAMA} model.num_layers=1").config, 0, on_posing_gpu.read_loss_in_forward)


def test_a_kernel_without_a_stand_in_is_an_error():
    with pytest.raises(RehearsalError, match=r"cannot simulate transformer_engine_torch\.newton_schulz"):
        run(on_posing_gpu.call_extension, "newton_schulz")


def test_a_linear_layer_is_three_products_and_keeps_its_alignment_rule():
    each = 2 * 64 * 256 * 512
    roles = ("forward", "input gradient", "weight gradient")
    assert run(on_posing_gpu.multiply_in_mxfp8, 64) == {(role, "mxfp8"): each for role in roles}
    with pytest.raises(RehearsalError, match="divisible by 32"):
        run(on_posing_gpu.multiply_in_mxfp8, 48)


def test_quantized_tensors_have_the_buffers_that_transformer_engine_describes():
    for made, described in run(on_posing_gpu.buffers_beside_engines_own):
        assert made == described


def test_a_process_that_dies_is_reported_and_the_next_one_runs():
    with pytest.raises(RehearsalError, match="died with status 7"):
        run(on_posing_gpu.die)
    assert run(on_posing_gpu.graph_life)
