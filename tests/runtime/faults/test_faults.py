"""Real faults in real processes. `make faults` runs these with every rank started by torchrun from cold."""

import os
import re

import pytest
from support import tiny
from support.commands import metrics
from support.jobs import Job, command, finish
from support.kills import kill_and_resume

from perf_recipes.report import report
from perf_recipes.runtime.checkpoints import store
from perf_recipes.runtime.faults.stragglers import slowness

COLD_ONLY = pytest.mark.skipif("COLD_START" not in os.environ, reason="torchrun waits 30 s for it: make faults")
HOST = r"\(\S+\)"


def config(steps=6, hang_s=None):
    cfg = tiny.llama()
    cfg.train.train_iters = steps
    cfg.checkpoint.save_interval = 2
    cfg.dist.hang_timeout_seconds = hang_s
    return cfg


@pytest.mark.sweep(but=["hang", "raise", "nan"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        pytest.param("SIGSTOP 1 4", rf"No answer from rank 1 {HOST}: killed, stopped", marks=COLD_ONLY),
        ("hang 1 4", rf"No step ended in 5 s .* waiting for rank 1 {HOST}, which hangs in hang \(faulty_rank.py"),
        ("raise 1 4", rf"Rank 1 {HOST} failed: ZeroDivisionError: division by zero"),
        ("nan 1 4", rf"not finite on step 4, in the loss of rank 1 {HOST}\. That step was not saved"),
        ("memory 0 4", rf"Rank 0 {HOST} ran out of memory: .* a smaller micro-batch \(-mb 1\)"),
        ("full 1 4", r"step 4 could not be saved .* the disk is full .* \S+iter_0000002, is intact"),
    ],
)
def test_under_torchrun_the_last_message_names_the_rank_and_the_cause(fault, message, tmp_path):
    cfg = config(hang_s=5 if fault.startswith(("SIGSTOP", "hang")) else None)
    cfg.checkpoint.async_save = False
    output = finish(cfg, run := tmp_path / "run", ranks=2, fault=fault, torchrun=True, status=1)
    assert re.search(message, output.rpartition("Root Cause")[2]), output
    assert re.search(f"run failed: .*{message}", (run / "train.log").read_text().splitlines()[-1])
    assert [path.name for path in (run / "checkpoints").iterdir()] == [store.find(run).name] == ["iter_0000002"]


def test_torchrun_names_a_killed_rank(tmp_path):
    output = finish(config(), tmp_path / "run", ranks=2, fault="SIGKILL 1 4", torchrun=True, status=1)
    assert re.search(r"rank +: 1 .*SIGKILL", output.rpartition("Root Cause")[2], re.DOTALL), output


@pytest.mark.sweep(but=["SIGKILL"])
@pytest.mark.parametrize(
    ("fault", "survivor", "message"),
    [
        ("SIGKILL 1 4", 0, "No answer from rank 1 "),
        ("SIGSTOP 1 4", 0, "No answer from rank 1 "),
        ("SIGKILL 0 4", 1, "No answer from the job's rendezvous store, on the node of rank 0 "),
        ("SIGSTOP 0 4", 1, "No answer from the job's rendezvous store, on the node of rank 0 "),
    ],
)
def test_with_no_launcher_to_end_it_a_survivor_ends_itself(fault, survivor, message, tmp_path):
    job = Job(command(config(hang_s=4), tmp_path / "run", ranks=2), ranks=2, fault=fault)
    assert job.wait([survivor]) == [1]
    assert message in job.output.splitlines()[-1]
    assert message in (tmp_path / "run" / "train.log").read_text().splitlines()[-1]


@pytest.mark.sweep(but=["1"])
@pytest.mark.parametrize("ranks", ["1", "0,1"])
def test_a_rank_that_holds_the_interpreter_lock_through_its_first_step_survives(ranks, tmp_path):
    output = finish(config(hang_s=3), run := tmp_path / "run", ranks=2, fault=f"compile {ranks} 1")
    assert len(metrics(run)) == 6
    assert ranks != "1" or re.search(rf"warning: no response from rank 1 {HOST}, which may be compiling", output)
    assert report(run).result == "PASSED"


def test_a_rank_that_is_stopped_in_its_first_step_is_named(tmp_path):
    job = Job(command(config(hang_s=1), tmp_path / "run", ranks=2), ranks=2, fault="SIGSTOP 1 1")
    assert job.wait([0], timeout=60) == [1]
    assert "No answer from rank 1 " in job.output.splitlines()[-1]


def test_connections_for_checkpoints_fail_before_the_first_step(tmp_path):
    output = finish(config(), run := tmp_path / "run", ranks=2, fault="interface 0,1 0", status=1)
    assert "Set GLOO_SOCKET_IFNAME to an interface that connects the nodes" in output
    assert metrics(run) == []


def test_a_slow_rank_is_named(tmp_path):
    cfg = config(steps=11)
    cfg.checkpoint.save_interval = None
    output = finish(cfg, tmp_path / "run", ranks=2, fault="slow 1 1", torchrun=True)
    assert re.findall(r"slow rank: rank (\d)", output) == ["1"]


def test_ranks_are_compared_within_their_stage():
    assert slowness([1, 1, 2, 2, 2, 4], [0, 0, 1, 1, 1, 1]) == [1, 1, 1, 1, 1, 2]
    assert slowness([1, 3], [0, 1]) == [1, 3]


@pytest.mark.parametrize(
    ("fault", "words", "reason", "step"),
    [
        ("SIGTERM 1 3", [], "SIGTERM", 3),
        ("SIGUSR1 0 3", [], "SIGUSR1", 3),
        ("", ["train.exit_duration_in_mins=0.0001"], "train.exit_duration_in_mins", 1),
    ],
)
def test_a_signal_to_one_rank_or_the_time_limit_saves_and_stops_all(fault, words, reason, step, tmp_path):
    output = finish(config(), run := tmp_path / "run", *words, ranks=2, fault=fault, status=75)
    assert f"stopped by {reason} after step {step} of 6" in output
    assert store.read_manifest(store.find(run)).step == len(metrics(run)) == step


@pytest.mark.sweep
def test_a_few_kills_at_random_moments_change_nothing(tmp_path):
    assert kill_and_resume(tmp_path, kills=3, seed=1)[0] == 3
