"""Constructed logs: what passes, what does not, and where the time went."""

import gzip
import random
import textwrap

import pytest
from support.training_logs import Log, healthy

from perf_recipes import ConfigError
from perf_recipes.report import history, report

TIMEOUT = (
    "[rank13]:[E301 12:10:00.1 ProcessGroupNCCL.cpp:632] [Rank 13] Watchdog caught collective operation timeout: "
    "WorkNCCL(SeqNum=81, OpType=ALLREDUCE, Timeout(ms)=600000) ran for 600012 milliseconds before timing out."
)
ECHO = "[rank2]: RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer"
ECC = "node07: [rank5]: RuntimeError: CUDA error: uncorrectable ECC error encountered"


@pytest.fixture
def read(tmp_path):
    return lambda log, **options: report(log.write(tmp_path), **options).to_json()["runs"][0]


def broken_at_20(**fault):
    return Log().start().steps(1, 19).steps(20, 20, **fault).steps(21, 50)


def restarted(*error):
    log = Log().start().steps(1, 20).save(20, 6).steps(21, 27).raw(*error)
    return log.start(after=100, setup=30, resume=20).steps(21, 50)


def test_a_healthy_run_passes_without_its_warm_up(read):
    run = read(Log().start().steps(1, 1, 30.0).steps(2, 5, 2.5).steps(6, 50))
    assert (run["result"], run["steps"], run["step_s"], run["tflops_per_gpu"]) == ("PASSED", 50, 2.0, 500.0)
    assert run["time_to_first_step_s"] == 40
    assert run["goodput"] == pytest.approx(100 / 140)
    assert read(Log().start().steps(10, 10, 4.8, every=10).steps(20, 50, every=10))["time_to_first_step_s"] == 40


@pytest.mark.parametrize(
    ("log", "result", "words"),
    [
        (broken_at_20(loss="nan"), "FAILED", "WorkloadFailed: At step 20, the loss is nan"),
        (broken_at_20(loss="INF"), "FAILED", "the loss is inf"),
        (broken_at_20(norm="nan"), "FAILED", "the gradient norm is nan"),
        (broken_at_20(nan=1), "FAILED", "NaN iterations"),
        (broken_at_20(skipped=1), "FAILED", "1 of 50 steps skipped the optimizer update"),
        (broken_at_20(loss="2,5"), "INCOMPLETE", "no readable time or loss"),
        (Log().start().steps(1, 19).steps(23, 50), "INCOMPLETE", "20 to 22"),
        (Log().start().steps(30, 50), "INCOMPLETE", "1 to 29"),
        (Log().start().steps(1, 49), "INCOMPLETE", "ends at step 49 of 50"),
        (Log().start().steps(1, 20).start(resume=30).steps(31, 50), "INCOMPLETE", "21 to 30"),
        (Log().start(), "INCOMPLETE", "no steps"),
        (healthy().start(), "INCOMPLETE", "last launch completed no steps"),
        (healthy().start().steps(1, 3), "INCOMPLETE", "ends at step 3"),
        (healthy().raw("OSError: [Errno 28] No space left on device"), "FAILED", "No space"),
        (Log().start().steps(1, 9).raw("ConnectionError: no dashboard").steps(10, 50), "PASSED", None),
        (
            Log(55).start().steps(10, 50, every=10).raw("[after training is done] datetime: 2026-03-01 12:02:00"),
            "PASSED",
            None,
        ),
        (Log().start(resume=30).steps(31, 50), "PASSED", None),
        (restarted(TIMEOUT), "PASSED", None),
        (restarted(ECC), "FAILED", "HardwareFailureDetected"),
        (
            restarted("[rank3]: RuntimeError: Rank 3, node n1, device 3: Unexpected result nan"),
            "FAILED",
            "rank 3, host n1",
        ),
    ],
)
def test_verdicts(read, log, result, words):
    run = read(log)
    assert run["result"] == result
    assert words in run["reasons"][0] if words else run["reasons"] == []


def test_the_first_cause_is_named_and_not_its_echoes(read):
    tail = "[rank13]: torch.distributed.DistBackendError: NCCL error", "srun: error: node02: task 1: Exited"
    run = read(Log().start().steps(1, 9).raw(ECHO, f"node04: {TIMEOUT}", *tail))
    assert (run["result"], len(run["reasons"])) == ("FAILED", 1)
    assert [run["first_error"][key] for key in ("kind", "line", "rank", "host")] == ["timeout", 12, 13, "node04"]


def test_lost_time_is_split_by_cause(read):
    log = Log().start().steps(1, 9).steps(10, 10, 14.0).steps(11, 20).save(20, 6).steps(21, 27)
    log.say("run failed: No step ended in 60 s", 60).start(after=100, setup=30, resume=20).steps(21, 40)
    log.say("validation loss at iteration 40 | lm loss value: 2.0 |", 9).steps(41, 50)
    parts = {"training": 100, "start_up": 40, "saves": 6, "redone": 14, "stalls": 72, "down": 100, "other": 9}
    assert read(log)["time_s"] == pytest.approx(parts | {"wall": log.now}, abs=1e-4)


def test_time_after_a_planned_stop_is_not_lost(read):
    log = Log().start().steps(1, 20).say("stopped by SIGTERM after step 20 of 50, and saved.")
    assert read(log.start(after=86400, resume=20).steps(21, 50))["goodput"] == pytest.approx(100 / 120)


@pytest.mark.parametrize("seed", range(20))
def test_goodput_of_random_histories(read, seed):
    chance = random.Random(seed)
    every, log, saved, step = chance.choice([1, 1, 5]), Log(200).start(), 0, 0
    while step < 200:
        step += every
        log.steps(step, step, 2.0 + 20 * (chance.random() < 0.05), every)
        if step % 20 == 0:
            log.save(saved := step, chance.uniform(1, 9))
        if step < 200 and chance.random() < 0.02 * every:
            log.start(chance.uniform(0, 99), resume=(step := saved))
    run = read(log)
    assert (run["result"], run["steps"], run["step_time"]["median_s"]) == ("PASSED", 200, 2.0)
    assert run["goodput"] == pytest.approx(400 / log.now)


def wrapped(width):
    return lambda lines: [line[at : at + width] for line in lines for at in range(0, len(line), width)]


DRESSES = {
    "srun": lambda lines: [f" 63: {line}" for line in lines],
    "mpirun": lambda lines: [f"[1,7]<stdout>:{line}" for line in lines],
    "torchrun in a pod": lambda lines: [f"[pod/job-0/node] [default3]:{line}" for line in lines],
    "kubectl times": lambda lines: [
        f"{line[1:11]}T{line[12:27]}000Z {line[29:]}" if line[0] == "[" else line for line in lines
    ],
    "colour": lambda lines: [f"\x1b[32m{line.replace('|', '\x1b[0m|')}\r" for line in lines],
    "pasted from the web": lambda lines: [line.replace(" ", "\xa0") for line in lines],
    "twice": lambda lines: [line for line in lines for _ in range(1 + ("| lm loss" in line))],
    "noise": lambda lines: [each for line in lines for each in (line, "n1:7:9 [0] NCCL INFO error count 0 | ok")],
    "word wrap": lambda lines: [part for line in lines for part in textwrap.wrap(line, 110)],
    **{f"wrap at {width}": wrapped(width) for width in (97, 113, 140)},
}


@pytest.mark.parametrize("dress", DRESSES)
def test_how_a_log_is_dressed_changes_nothing(read, dress):
    plain, log = read(restarted()), restarted()
    log.lines = DRESSES[dress](log.lines)
    assert read(log) == plain


def test_pods_logs_joined_in_either_order_are_one_launch(read):
    log = Log().start().steps(1, 20).save(20, 6).steps(21, 50)
    plain, steps = read(log), [line for line in log.lines if "lm loss" in line]
    events = [line for line in log.lines if line not in steps]
    for log.lines in (events + steps, steps + events):
        assert read(log) == plain


def test_a_log_cut_anywhere_in_its_last_line_never_gives_a_wrong_time(read):
    lines = Log(8).start().steps(1, 8, 2.345).lines
    for cut in range(0, len(lines[-1]) - 1, 3):
        run = read(Log().raw(*lines[:-1], lines[-1][:cut]))
        assert run["step_s"] == pytest.approx(2.345)
        assert run["result"] == "INCOMPLETE" or "lm loss" in lines[-1][:cut]


def test_merging_lines_keeps_the_totals(read, monkeypatch):
    log = Log(3000).start().steps(1, 1999).steps(2000, 2000, 500.0).steps(2001, 3000)
    whole = read(log)
    monkeypatch.setattr(history, "_MOST_POINTS", 200)
    merged = read(log)
    assert merged["step_time"]["steps_counted"] < whole["step_time"]["steps_counted"]
    for key in ("result", "steps", "step_s", "tflops_per_gpu", "time_s"):
        assert merged[key] == pytest.approx(whole[key], abs=1e-3)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "no line of a Megatron"),
        (b"x" * 3_000_000, "no line of a Megatron"),
        (random.Random(0).randbytes(9000), "not text"),
        (gzip.compress("\n".join(healthy().lines).encode())[:-30], "truncated archive"),
        (b"Training epoch 0, iteration 7/999 | lr: 1e-6 | train_step_timing in s: 4.1 |\n", "NeMo"),
        (b"# Avg bus bandwidth    : 438.1\n", "--fabric"),
    ],
    ids=["empty", "one line", "binary", "cut gzip", "NeMo", "nccl-tests"],
)
def test_what_is_no_training_log_is_refused(tmp_path, content, words):
    (tmp_path / "log").write_bytes(content)
    with pytest.raises(ConfigError, match=words):
        report(tmp_path / "log")


@pytest.mark.parametrize("cause", ["Failed to recv, got 0 bytes.", "Connection reset by peer"])
def test_torchruns_race_at_its_exit_barrier_fails_no_finished_run(cause, tmp_path):
    """The first node's agent can close the store while another still waits on it. The lines are from a real job."""
    agent = "E1230 03:42:22.507000 24617 torch/distributed/elastic/agent/server/api.py:1008]"
    lines = [
        "Exception raised from recvBytes at torch/csrc/distributed/c10d/Utils.hpp:790 (most recent call first):",
        "frame #0: c10::Error::Error(c10::SourceLocation, std::string) + 0x9d (0x7f7402f5e60d in libc10.so)",
        f"{agent} Error waiting on exit barrier. Elapsed: 0.028 seconds",
        f"{agent} Traceback (most recent call last):",
        f"{agent} torch.distributed.DistNetworkError: {cause}",
    ]
    assert report(healthy().raw(*lines).write(tmp_path)).result == "PASSED"
    assert report(healthy().raw(*lines, "RuntimeError: another").write(tmp_path)).result == "FAILED"
