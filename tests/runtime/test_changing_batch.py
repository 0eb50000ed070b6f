"""Runs whose global batch ramps up, or changes at a resume."""

import json
import math
import re

import pytest
from support import indexed, tiny
from support.command_lines import resolved
from support.jobs import assert_identical
from support.user_code import Journal

from perf_recipes.cli import main
from perf_recipes.config import flops_per_token, save_config
from perf_recipes.errors import ConfigError
from perf_recipes.runtime import forward_step, train
from perf_recipes.runtime.checkpoints.batch_change import samples_read
from perf_recipes.runtime.checkpoints.compatibility import following_checkpoint
from perf_recipes.runtime.checkpoints.store import Manifest
from perf_recipes.runtime.watching.dashboards import scalars

RAMP = "train.rampup_batch_size=[2,2,18] train.train_samples=60"
RAMP_BATCHES = [2, 2, 2, 4, 4, 6, 8, 8, 8, 8, 8]


@pytest.fixture
def launch(tmp_path):
    """Returns the records, and the samples that training and validation read."""
    cfg = tiny.llama()
    cfg.model.update(num_layers=1, vocab_size=4096)
    cfg.checkpoint.save_interval = 100
    save_config(cfg, tmp_path / "tiny.yaml")

    def launch(out, words, stop_after=None):
        read = {True: [], False: []}

        def watching(data_iterator, model):
            batch = next(data_iterator)
            read[model.training] += batch["tokens"].tolist()
            return forward_step(iter([batch]), model)

        resolution, callbacks = resolved(f"{tmp_path / 'tiny.yaml'} {words}"), [Journal(stop_at=("step", stop_after))]
        return train(resolution, tmp_path / out, forward_step=watching, callbacks=callbacks), read[True], read[False]

    return launch


def data(kind, folder):
    if kind == "text":
        (folder / "a.txt").write_text(" ".join(map(str, range(200))))
        return f"--dataset_paths {folder / 'a.txt'} dataset.split=80,20"
    if kind == "blend":
        first, second = (indexed.counting(folder / name, start, 20) for name, start in (("a", 0), ("b", 2000)))
        return f"--dataset_paths 0.7 {first} 0.3 {second} dataset.split=80,20"
    return ""


def report_of(path, capsys, *words):
    capsys.readouterr()
    main(["report", str(path), "--json", *words])
    return json.loads(capsys.readouterr().out)["runs"][0]


@pytest.mark.parametrize(
    ("kind", "later", "steps"),
    [("mock", 8, 5), ("text", 8, 5), pytest.param("blend", 8, 5, marks=pytest.mark.sweep), ("blend", 2, 5)],
)
def test_a_resume_with_another_batch_reads_on_where_the_run_stood(launch, tmp_path, kind, later, steps):
    source = data(kind, tmp_path)
    _, unbroken, _ = launch("unbroken", f"{source} -gb 4 -ms 9")
    _, before, _ = launch("run", f"{source} -gb 4 -ms 3")
    records, after, _ = launch("run", f"{source} -gb {later} -ms {steps}")
    assert before + after == unbroken[: 12 + 2 * later]
    assert [(one.step, one.consumed_samples) for one in records] == [(4, 12 + later), (5, 12 + 2 * later)]


def test_a_length_in_samples_keeps_its_schedule_and_validation_when_the_batch_doubles(launch, tmp_path, capsys):
    save_config(resolved(f"{tmp_path / 'tiny.yaml'} -ms 9 --warmup_iters 5").config, tmp_path / "tiny.yaml")
    words = "train.train_samples=48 train.eval_interval=100"
    whole, unbroken, held_out = launch("unbroken", f"{words} -gb 4")
    _, first, _ = launch("run", f"{words} -gb 4", stop_after=2)
    middle, second, _ = launch("run", f"{words} -gb 8", stop_after=3)
    rest, third, held_out_later = launch("run", f"{words} -gb 8")
    assert (first + second + third, held_out_later) == (unbroken, held_out)
    rates = {record.consumed_samples: record.learning_rate for record in whole}
    assert [record.learning_rate for record in middle + rest] == [rates[samples] for samples in range(16, 49, 8)]
    report = report_of(tmp_path / "run", capsys)
    assert (report["result"], report["total_steps"]) == ("PASSED", 7)
    assert report["tokens_per_s_per_gpu"] == pytest.approx(8 * 16 / report["step_s"])


def test_the_batch_changes_at_a_resume_only_when_asked(launch, tmp_path):
    launch("run", "-ms 1")

    def resumed(words):
        return following_checkpoint(resolved(f"{tmp_path / 'tiny.yaml'} {words}"), tmp_path / "run").config.train

    assert [resumed(words).global_batch_size for words in ("-ng 2", "-ng 2 -gb 16")] == [8, 16]
    assert resumed("-gb 4 train.train_samples=40").train_iters == 1 + 8
    with pytest.raises(ConfigError, match="ends at step 9"):
        resumed("-gb 4 train.train_samples=40 -ms 10")


def test_a_ramped_run_resumes_bit_for_bit_and_tells_the_truth(launch, tmp_path, capsys):
    words = f"{RAMP} scheduler.lr_warmup_samples=10 logger.log_throughput=true logger.log_interval=2"
    whole, read, _ = launch("unbroken", words)
    assert [record.global_batch_size for record in whole] == RAMP_BATCHES
    assert read == launch("constant", "-gb 6 -ms 10")[1]
    for record in whole:
        done = record.consumed_samples
        cosine = 3e-4 + 27e-4 * (1 + math.cos(math.pi * (done - 10) / 50)) / 2
        assert record.learning_rate == pytest.approx(3e-3 * done / 10 if done <= 10 else cosine)

    first = launch("run", words, stop_after=5)[0]
    stopped = report_of(tmp_path / "run", capsys)
    assert [reason for reason in stopped["reasons"] if "ended early" not in reason] == []
    assert stopped["tokens_per_s_per_gpu"] == pytest.approx(4 * 16 / stopped["step_s"])
    assert [record.loss for record in first + launch("run", words)[0]] == [record.loss for record in whole]
    assert_identical(tmp_path / "run", tmp_path / "unbroken")

    cfg, log = resolved(str(tmp_path / "tiny.yaml")).config, (tmp_path / "unbroken/train.log").read_text()
    line = re.search(r"iteration +6/ +11 \| consumed samples: +20 .*GPU\): (\S+) .* batch size: +6 ", log)
    tflops = flops_per_token(cfg) * (4 + 6) * 16 / (whole[4].step_s + whole[5].step_s) / 1e12
    assert float(line[1]) == pytest.approx(tflops, abs=1e-4)
    assert scalars(cfg, whole[0])["tokens-per-second"] == pytest.approx(2 * 16 / whole[0].step_s)
    rows = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    assert [row["global_batch_size"] for row in rows] == RAMP_BATCHES
    for name in ("run", "unbroken"):
        report = report_of(tmp_path / name, capsys)
        assert report["result"] == "PASSED"
        assert report["tokens_per_s_per_gpu"] == pytest.approx(8 * 16 / report["step_s"])
        assert report["step_time"]["steps_counted"] <= RAMP_BATCHES.count(8)


def test_a_larger_batch_is_no_stall_in_a_plain_log(tmp_path, capsys):
    lines, clock, consumed = [], 0, 0
    for step, batch in enumerate([8] * 30 + [16] * 10 + [32] * 10, 1):
        clock, consumed = clock + batch, consumed + batch
        lines.append(
            f"[2025-01-01 00:{clock // 60:02}:{clock % 60:02}.5] iteration {step}/ 50 | consumed samples: {consumed} | "
            f"elapsed time per iteration (ms): {batch}000.0 | global batch size: {batch} | lm loss: {9 - step / 10} |"
        )
    (tmp_path / "a.log").write_text("\n".join(lines) + "\n")
    report = report_of(tmp_path / "a.log", capsys)
    assert (report["result"], report["step_s"], report["goodput"]) == ("PASSED", 32, pytest.approx(1))


def test_a_checkpoint_without_a_count_of_samples_had_one_batch_throughout(tmp_path):
    save_config(tiny.llama(), tmp_path / "config.yaml")
    assert samples_read(tmp_path, Manifest(5, 5, "", {})) == 5 * 8
