"""What the last release stored, and what programs could call in it, against today's code."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.commands import ROOT, metrics, run
from support.jobs import Job

from perf_recipes.config import load_config, megatron_settings
from perf_recipes.config.megatron_fields import FIELDS
from perf_recipes.report import report
from perf_recipes.runtime.hugging_face import export

RELEASE = "ebd1ffd"
COMMAND = "qwen3_30b_a3b_pretrain_8gpu_gb300_bf16 --proxy local -ms 6 --save_interval 3 mixed_precision.bf16=false"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    archive = ["git", "-C", ROOT, "archive", RELEASE, "src", "tests/public_surface.txt", "-o", folder / "source.tar"]
    if not shutil.which("git") or subprocess.run(archive, capture_output=True).returncode:
        pytest.skip("needs the project's git history")
    shutil.unpack_archive(folder / "source.tar", folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def released_run(source):
    words = ["-m", "perf_recipes.cli.run_script", *COMMAND.split(), "--out", source / "run"]
    done = run(sys.executable, *words, env={"PYTHONPATH": str(source / "src")})
    assert done.returncode == 0, done.stderr
    assert "mock_tokens" not in (source / "run" / "config.yaml").read_text()
    return source / "run"


@pytest.mark.parametrize("start", ["the same command", "its saved config"])
def test_its_run_resumes_to_the_same_losses(released_run, start, tmp_path):
    folder = shutil.copytree(released_run, tmp_path / "run")
    shutil.rmtree(folder / "checkpoints" / "iter_0000006")
    words = COMMAND.split() if start == "the same command" else ["--recipe", released_run / "config.yaml"]
    job = Job([*words, "--out", folder])
    assert job.wait() == [0], job.output
    assert "resumed after step 3" in job.output
    assert [row["loss"] for row in metrics(folder)] == pytest.approx(
        [row["loss"] for row in metrics(released_run)], 1e-6
    )


@pytest.mark.sweep
def test_its_run_that_left_fsdp_in_order_to_save_goes_on_without_it(source, tmp_path):
    words = ["llama3_70b_pretrain_64gpu_gb300_bf16", "--proxy", "local", "-ms", "6", "--save_interval", "2"]
    script = [sys.executable, "-m", "perf_recipes.cli.run_script", *words, "--out", tmp_path / "whole"]
    done = run(*script, env={"PYTHONPATH": str(source / "src")})
    assert done.returncode == 0, done.stderr
    folder = shutil.copytree(tmp_path / "whole", tmp_path / "cut")
    for step in (4, 6):
        shutil.rmtree(folder / "checkpoints" / f"iter_000000{step}")
    for step, more, status in ((2, ["train.exit_interval=4"], 75), (4, [], 0)):
        job = Job([*words, *more, "--out", folder])
        assert job.wait() == [status], job.output
        assert f"resumed after step {step}" in job.output
        ours, theirs = (
            megatron_settings(load_config(one / "config.yaml"), "ddp") for one in (folder, tmp_path / "whole")
        )
        defaults = {key: FIELDS[f"ddp.{key}"][1] for key in ours | theirs}
        assert defaults | ours == defaults | theirs
    losses = [[row["loss"] for row in metrics(one)] for one in (folder, tmp_path / "whole")]
    assert losses[0] == pytest.approx(losses[1], 1e-4)


def test_its_checkpoint_is_exported(released_run, tmp_path):
    document = json.loads((export(released_run, tmp_path / "model").folder / "config.json").read_text())
    assert document["max_position_embeddings"] == load_config(released_run / "config.yaml").model.seq_length


def test_its_folder_is_reported(released_run):
    found = report(released_run).to_json()
    assert (found["result"], found["steps"]) == ("PASSED", 6)
    assert found["runs"][0]["loss"] == metrics(released_run)[-1]["loss"]


def _parts(line):
    """A line's name, and the fields, keys, commands or parameters that it lists."""
    name, members = re.fullmatch(r"([^:(]*)(.*)", line).groups()
    return name, re.findall(r"[^\s,:()]+", members)


def test_everything_in_its_public_surface_is_kept(source):
    today = dict(map(_parts, Path(__file__).with_name("public_surface.txt").read_text().splitlines()))
    for name, members in map(_parts, (source / "tests" / "public_surface.txt").read_text().splitlines()):
        kept = next((today[other] for other in today if set(name.split()) <= set(other.split())), None)
        kept = today.get(name, kept)
        assert kept is not None, name
        if name.startswith("python"):  # in their order
            assert [member for member in kept if member in members] == members, name
        else:
            assert set(members) <= set(kept), name
