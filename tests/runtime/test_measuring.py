"""What a run records of its memory, hosts and time."""

import json
import socket

import pytest
from support import timed_rehearsal, tiny
from support.commands import metrics
from support.jobs import finish
from support.rehearsals import shortened

from perf_recipes.rehearsal.processes import run_in_rehearsal
from perf_recipes.report import report
from perf_recipes.report.text import to_text


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Rank 1 takes a GiB more than rank 0 in step 3, and gives it back."""
    cfg, folder = tiny.llama(), tmp_path_factory.mktemp("measured") / "run"
    cfg.train.train_iters, cfg.logger.timing_log_level = 12, 2
    finish(cfg, folder, ranks=2, fault="gibibyte 1 3")
    return folder


def test_the_fullest_ranks_peak_is_stored_and_reported(run):
    measured = {row["step"]: row for row in metrics(run) if "peak_memory_gib" in row}
    assert list(measured) == [1, 10, 12]
    assert measured[12]["peak_memory_gib"] - measured[1]["peak_memory_gib"] == pytest.approx(1, abs=0.1)
    assert (measured[12]["peak_memory_rank"], measured[12]["peak_memory_reserved_gib"]) == (1, None)
    found = report(run)
    memory = found.to_json()["runs"][0]["peak_memory"]
    assert memory["allocated_gib"] == pytest.approx(measured[12]["peak_memory_gib"], abs=1e-3)
    assert "measured, resident on rank 1" in to_text(found)


def test_hosts_are_stored_by_rank(run):
    assert json.loads((run / "environment.json").read_text())["hosts"] == [socket.gethostname()] * 2
    assert f"hosts by rank: 0-1 {socket.gethostname()}\n" in (run / "train.log").read_text()


def test_timers_are_parts_of_their_step(run):
    for row in metrics(run):
        timers = row["timers_s"]
        assert min(timers.values()) > 0
        assert timers["forward-compute"] + timers["backward-compute"] < timers["forward-backward"]
        assert timers["forward-backward"] + timers["optimizer"] + timers["batch-generator"] < row["step_s"]


@pytest.mark.parametrize(("graphs", "passes_apart"), [("none", True), ("full_iteration", False)])
def test_on_a_gpu_timers_neither_read_it_nor_wait_for_it(graphs, passes_apart):
    line = f"llama3_8b_pretrain_8gpu_gb300_bf16 --num_layers 1 --cuda_graph_impl {graphs} logger.timing_log_level=2"
    timers, waits = run_in_rehearsal(shortened(line).config, 0, timed_rehearsal.settled_step)
    # Each span counts a millisecond, and there are two microbatches.
    apart = {"forward-compute": 0.002, "backward-compute": 0.002} if passes_apart else {}
    assert (
        timers == {"forward-backward": 0.001, "optimizer": 0.001, "batch-generator": timers["batch-generator"]} | apart
    )
    assert waits == ["host read"]
