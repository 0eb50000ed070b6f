"""What a run has stored stays true and whole, whatever is launched after it."""

import json
import shutil
from pathlib import Path

import pytest
from support import tiny
from support.commands import metrics
from support.jobs import finish

from perf_recipes import ConfigError
from perf_recipes.config import load_config
from perf_recipes.report import report
from perf_recipes.runtime import run_folder
from perf_recipes.runtime.checkpoints import store

PROXY = "http://ann:hunter2@proxy.example:3128"


def config():
    cfg = tiny.llama()
    cfg.train.train_iters = cfg.scheduler.lr_decay_iters = 8
    cfg.checkpoint.update(save_interval=4, most_recent_k=1)
    return cfg


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    words = f"env_vars.HTTPS_PROXY='{PROXY}'", f"env_vars.NCCL_TELEMETRY_URL='{PROXY}'"
    folder = tmp_path_factory.mktemp("stored") / "run"
    folder.with_suffix(".out").write_text(finish(config(), folder, *words))
    return folder


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def speed(folder):
    return report(folder).to_json()["tokens_per_s_per_gpu"]


def test_a_password_reaches_nothing_that_a_run_prints_or_stores(original):
    files = [original.with_suffix(".out"), *(path for path in original.rglob("*") if path.is_file())]
    assert [path for path in files if b"hunter2" in path.read_bytes()] == []
    assert "proxy.example" in (original / "config.yaml").read_text()


def test_the_closing_line_and_the_report_give_one_step_time(original):
    assert f"step time {report(original).to_json()['step_s']:.3f} s" in original.with_suffix(".out").read_text()


def test_a_launch_that_takes_no_step_leaves_the_speed(run, original):
    assert "the checkpoint has all 8 steps" in finish(config(), run, "-sl", 4 * config().model.seq_length)
    assert speed(run) == speed(original)


def test_each_launch_is_priced_by_its_own_config(run):
    length = 4 * config().model.seq_length
    finish(config(), run, "-sl", length, "-ms", 14)
    (last,) = (row["step_s"] for row in metrics(run) if row["step"] == 14)
    assert speed(run) == pytest.approx(config().train.global_batch_size * length / last)


def test_a_run_deletes_only_its_own_checkpoints(run, tmp_path):
    shared = ["--save_dir", run / "checkpoints"]
    finish(config(), tmp_path / "second", *shared, "-ms", 16)
    assert [path.name for path in store.listed(run / "checkpoints")] == ["iter_0000016", "iter_0000008"]


def test_a_blank_line_in_the_metrics_loses_no_step(run):
    lines = (run / "metrics.jsonl").read_text().splitlines()
    (run / "metrics.jsonl").write_text("\n".join([*lines[:2], "", *lines[2:]]))
    run_folder.cut_metrics(run, 8)
    assert [
        json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines(keepends=True) if line != "\n"
    ] == [json.loads(line) for line in lines]


def test_other_data_at_the_same_path_is_refused(tmp_path):
    (text := tmp_path / "data.txt").write_text("the quick brown fox jumps over the lazy dog. " * 200)
    cfg, words = config(), ["--data", "text", "--dataset_paths", text]
    cfg.model.vocab_size = 512
    finish(cfg, tmp_path / "run", *words, "train.exit_interval=4", status=75)
    text.write_text(text.read_text().replace("fox", "cat"))
    assert "was trained on it, so the saved data position is invalid" in finish(cfg, tmp_path / "run", *words, status=2)
    assert len(metrics(tmp_path / "run")) == 4


def test_a_checkpoint_that_cannot_be_read_is_not_called_damaged(run):
    """Permissions do not stop root, and a folder in a file's place stops anyone."""
    (newest,) = store.listed(run / "checkpoints")
    (newest / "__0_0.distcp").rename(newest / "aside")
    (newest / "__0_0.distcp").mkdir()
    assert "Fix the file's permissions or storage" in finish(config(), run, "-ms", 12, status=1)
    assert [path.name for path in (run / "checkpoints").iterdir()] == [newest.name]


def test_a_read_only_file_is_named_before_the_run(run, monkeypatch):
    monkeypatch.setattr("os.access", lambda path, mode: Path(path).name != "metrics.jsonl")
    assert run_folder.fault(run) == f"{run / 'metrics.jsonl'} is read-only"


def test_a_saved_config_that_is_cut_anywhere_is_refused(run):
    lines = (run / "config.yaml").read_text().splitlines(keepends=True)
    first_release = [lines[-1], *lines[: lines.index("env_vars:\n")]]
    for whole in (lines, first_release):
        for end in range(1, len(whole), 7):
            (run / "cut.yaml").write_text("".join(whole[:end]))
            with pytest.raises(ConfigError):
                load_config(run / "cut.yaml")
