import os
import pty
import re
import subprocess
import sys

import psutil
import pytest
from support.commands import metrics, perf_recipes

from perf_recipes.config import load_config

RECIPE = "deepseek_v3_pretrain_256gpu_vrnvl72_fp8mx"


def on_a_terminal(*words):
    ours, theirs = pty.openpty()
    env = {**os.environ, "TERM": "xterm", "CUDA_VISIBLE_DEVICES": ""}
    job = subprocess.Popen([sys.executable, "-m", "perf_recipes.cli", *words], stdout=theirs, stderr=theirs, env=env)
    os.close(theirs)
    screen = b""
    try:
        while data := os.read(ours, 4096):
            screen += data
    except OSError:  # how Linux says that the other end has closed
        pass
    os.close(ours)
    return job.wait(), screen.decode()


def test_a_proxy_learns_text_on_two_ranks_with_a_progress_bar(tmp_path):
    text, out = tmp_path / "a text.txt", tmp_path / "run"
    text.write_text("the quick brown fox jumps over the lazy dog. " * 100)
    out.mkdir()
    (out / "metrics.jsonl").write_text("an earlier run\n")
    status, screen = on_a_terminal(
        *f"run {RECIPE} --proxy local --nproc 2 -ms 12 -sl 32 --out {out} --data text --dataset_paths".split(), text
    )
    assert status == 0, screen
    assert "━" in screen
    assert "MXFP8" in screen
    assert "Warning" not in screen
    losses = [row["loss"] for row in metrics(out)]
    assert len(losses) == 12
    assert losses[0] > 5.3 and losses[-1] < 3.5
    cfg = load_config(out / "config.yaml")
    assert (cfg.model.expert_model_parallel_size, cfg.model.moe_router_force_load_balancing) == (2, False)
    assert (out / "earlier" / "1" / "metrics.jsonl").read_text() == "an earlier run\n"


@pytest.mark.sweep(but=["1"])
@pytest.mark.parametrize("ranks", ["1", "2"])
def test_sigterm_saves_and_the_status_says_so(ranks, tmp_path):
    out = tmp_path / "costs $$ ${local_rank}"
    words = ["run", RECIPE, "--proxy", "local", "--nproc", ranks, "-ms", "10000", "-sl", "16", "--out", out]
    command, env = [sys.executable, "-m", "perf_recipes.cli", *words], {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=env) as job:
        assert any("] iteration " in line for line in job.stdout)
        job.terminate()
        rest = job.stdout.read()
    assert (job.returncode, "stopped by SIGTERM" in rest.splitlines()[-1]) == (75, True), rest
    assert [path.name for path in (out / "checkpoints").iterdir()] == [f"iter_{len(metrics(out)):07d}"]


def test_a_run_that_diverges_fails_and_says_when(tmp_path):
    done = perf_recipes("run", RECIPE, "--proxy", "local", "-ms", "3", "-sl", "16", "--lr", "1e30", "--out", tmp_path)
    assert done.returncode == 1
    assert "error: The loss or gradient norm was not finite" in done.stderr
    assert "ChildFailedError" not in done.stdout + done.stderr
    *before, last = [(row["loss"], row["grad_norm"]) for row in metrics(tmp_path)]
    assert None in last and all(None not in row for row in before)  # which overflows first depends on the CPU
    assert re.search("(lm loss|grad norm): (nan|inf)", (tmp_path / "train.log").read_text())


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (f"run {RECIPE}", "The recipe is for 256 GPUs, but this machine has none. Add --proxy local"),
        (f"run {RECIPE} --proxy local --nproc 3 -ep 2", "model.expert_model_parallel_size"),
        ("run", "No recipe was chosen"),
        ("rnu", "invalid choice: 'rnu'"),
    ],
)
def test_bad_input_starts_nothing(words, named):
    done = perf_recipes(*words.split())
    assert (done.returncode, done.stdout, named in done.stderr) == (2, "", True), done.stderr


@pytest.mark.sweep(but=["1"])
@pytest.mark.parametrize("ranks", ["1", "2"])
def test_ranks_end_with_a_launcher_that_is_killed_outright(ranks, tmp_path):
    words = ["run", RECIPE, "--proxy", "local", "--nproc", ranks, "-ms", "10000", "-sl", "16", "--out", tmp_path]
    command, env = [sys.executable, "-m", "perf_recipes.cli", *words], {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen([*command, "logger.log_interval=10000"], stdout=subprocess.PIPE, text=True, env=env) as job:
        assert any("hosts" in line for line in job.stdout)
        family = psutil.Process(job.pid).children(recursive=True)
        job.kill()
        left = [one for one in psutil.wait_procs(family, timeout=20)[1] if one.status() != psutil.STATUS_ZOMBIE]
        for process in left:
            process.kill()
    assert family and not left
