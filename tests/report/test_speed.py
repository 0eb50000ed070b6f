"""Is the figure good: against published results, thresholds and a baseline, and why not."""

import csv
import itertools
import random

import pytest
from support.commands import ROOT
from support.training_logs import Log, healthy

from perf_recipes import ConfigError
from perf_recipes.config.published import published_results
from perf_recipes.report import Job, report
from perf_recipes.resolve import resolve
from perf_recipes.thresholds import holds

DEEPSEEK = "deepseek_v3_pretrain_256gpu_gb300_fp8mx"
GUIDE = (
    "-m deepseek -s v3 -c bf16 -g gb300 -ng 64 -gn 4 -mb 1 -pp 1 -ep 64 model.hidden_size=1024 model.kv_channels=64 "
    "model.pipeline_model_parallel_layout=null model.virtual_pipeline_model_parallel_size=null"
)
SOURCE = ROOT.parent / "shared/reference/published.csv"


def read(folder, log, words=None, container=None, **options):
    job = words and Job(resolve(words.split(), environ={}).config, container=container)
    return report(log.write(folder), job=job, **options).to_json()["runs"][-1]


def findings(run):
    return {finding["kind"]: finding["text"] for finding in run["findings"]}


@pytest.mark.skipif(not SOURCE.exists(), reason="needs the collected published results")
def test_every_published_result_is_in_the_source():
    keys = "container", "model", "num_gpus", "seq_length", "tp", "pp", "tokens_per_s_per_gpu"
    source = {(*(row[key] for key in keys), row["gbs"]) for row in csv.DictReader(SOURCE.read_text().splitlines())}
    ours = {tuple(str(getattr(row, key)) for key in (*keys, "global_batch_size")) for row in published_results()}
    assert len(ours) > 250
    assert ours <= source


def test_the_guides_run_gives_the_guides_figures(tmp_path):
    run = read(tmp_path, healthy(4.78), GUIDE)
    assert run["tflops_per_gpu"] == pytest.approx(556.5, rel=1e-3)
    assert run["mfu"] == pytest.approx(556.5 / 2500, rel=1e-3)
    assert run["comparison"]["ratio"] == pytest.approx(1, rel=1e-3)
    assert run["comparison"]["published"]["container"] == "26.02.00"
    assert [label["kind"] for label in run["labels"]] == ["forced_routing", "proxy"]
    assert "model.hidden_size=1024 (recipe 7168)" in findings(run)["settings"]


@pytest.mark.parametrize(("container", "chosen", "rate"), [(None, "26.08", 6288), ("26.02", "26.02", 4612)])
def test_the_container_is_named(tmp_path, container, chosen, rate):
    run = read(tmp_path, healthy(16.0, batch=4096, world=256), DEEPSEEK, container)
    assert run["comparison"]["published"]["container"] == chosen
    assert run["comparison"]["ratio"] == pytest.approx(4096 / rate)
    assert run["mfu"] == pytest.approx(run["tflops_per_gpu"] / 5000)
    assert findings(run).keys() == {"slow", "flops"}


@pytest.mark.parametrize(
    ("words", "batch", "world", "why"),
    [
        (None, 4096, 256, "--recipe"),
        (f"{DEEPSEEK} model.moe_router_topk=4", 4096, 256, "model.moe_router_topk is 4, not 8"),
        (f"{DEEPSEEK} -sl 2048", 4096, 256, "sequence length differs"),
        (f"{DEEPSEEK} -gb 2048", 2048, 256, "global batch differs"),
        (f"{DEEPSEEK} -ng 512", 8192, 512, "number of GPUs differs"),
        ("deepseek_v3_pretrain_256gpu_gb300_nvfp4", 4096, 256, "precision differs"),
        (DEEPSEEK, 4096, 128, "target.num_gpus is 128 in the log, not 256"),
    ],
)
def test_unlike_runs_are_not_compared(tmp_path, words, batch, world, why):
    comparison = read(tmp_path, healthy(16.0, batch=batch, world=world), words)["comparison"]
    assert comparison["ratio"] is None
    assert why in comparison["why_not"]


@pytest.mark.parametrize(
    ("key", "test", "result"),
    [
        ("avgStepTimeSec", "value <= 3.01", "PASSED"),
        ("avgStepTimeSec", "value <= 2.99", "FAILED"),
        ("avgTFLOPsPerGPU", "value > 333 && value < 334", "PASSED"),
        ("avgTFLOPsPerGPU", "value >= 500", "FAILED"),
        ("goodputRatio", "value >= 0.64", "PASSED"),
        ("goodputRatio", "value >= 0.65", "FAILED"),
        ("busBandwidthGBps", "value >= 1", "INCOMPLETE"),
    ],
)
def test_thresholds_count_stalls(tmp_path, key, test, result):
    whole = report(healthy(lambda step: 47.0 if step == 30 else 2.0).write(tmp_path), thresholds={key: test})
    assert whole.result == result
    assert whole.to_json()["step_s"] == 2.0
    assert result != "FAILED" or whole.reasons[0].startswith(f"ThresholdViolation: {key}")


def test_expressions_mean_what_they_do_in_python():
    shapes = "{} || {} && {}", "{} && {} || {}", "({} || {}) && {}", "{} || ({} || {}) && value > 0"
    for shape, *tests in itertools.product(shapes, *[("value > 1", "3 <= value")] * 3):
        text = shape.format(*tests)
        assert holds(text, 2) == eval(text.replace("||", "or").replace("&&", "and"), {"value": 2}), text
    for bad in ("T", "value", "value > 1 &&", "value > 1 value > 2", "(value > 1"):
        with pytest.raises(ConfigError):
            holds(bad, 2)


def test_a_regression_is_told_from_noise(tmp_path):
    chance = random.Random(0)

    def result(slowdown, noise):
        before, after = (healthy(lambda _, s=s: chance.gauss(s, s * noise)) for s in (2, 2 + 2 * slowdown))
        return read(tmp_path, after, baseline=before.write(tmp_path, "before.log"))["result"]

    assert {result(0, 0.15) for _ in range(20)} == {"PASSED"}
    assert {result(0.05, 0.01) for _ in range(10)} == {"FAILED"}
    assert result(0.015, 0) == result(-0.3, 0) == "PASSED"
    assert read(tmp_path, healthy(total=6), baseline=tmp_path / "before.log")["result"] == "INCOMPLETE"
    assert read(tmp_path, healthy(2.8, batch=1024), baseline=tmp_path / "before.log")["result"] == "PASSED"


def test_stalls_neither_hide_a_regression_nor_are_overlooked(tmp_path):
    slower = healthy(lambda step: 90.0 if step == 30 else 2.2)
    assert read(tmp_path, slower, baseline=healthy().write(tmp_path, "before.log"))["result"] == "FAILED"
    stalling = healthy(lambda step: 20.0 if step % 20 == 0 else 2.0, total=200)
    assert read(tmp_path, stalling, baseline=healthy(total=200).write(tmp_path, "before.log"))["result"] == "FAILED"


def saving():
    log = Log(100).start().steps(1, 20)
    for step in (20, 40, 60, 80):
        log.save(step, 1).steps(step + 1, step + 1, 3.0).steps(step + 2, step + 20)
    return log


def with_timer(milliseconds):
    return healthy().raw(f"    batch-generator ................................: (1.20, {milliseconds:.2f})")


@pytest.mark.parametrize(
    ("log", "kind", "words"),
    [
        (saving(), "spikes", "(21, 41, 61, 81) follow a checkpoint save"),
        (
            Log(100).raw("  manual_gc_interval ...... 25").steps(1, 100, lambda n: 2 + 0.3 * (n % 25 == 0)),
            "spikes",
            "garbage",
        ),
        (healthy(lambda step: 2 + (step % 7 == 0)), "spikes", "every 7 steps"),
        (healthy(lambda step: 2 + step / 100), "drift", "+16%"),
        (with_timer(900), "data", "45%"),
        (with_timer(9), None, None),
        (healthy().raw(*["MnEtpt/Rnk: 201.50TF/13 | MxEtpt/Rnk: 296.32TF/8"] * 3), "slow_rank", "rank 13"),
        (healthy().raw(*["MnEtpt/Rnk: 295.50TF/13 | MxEtpt/Rnk: 296.32TF/8"] * 3), None, None),
        (healthy(lambda step: random.Random(step).gauss(2, 0.1), total=500), None, None),
    ],
)
def test_diagnosis(tmp_path, log, kind, words):
    found = findings(read(tmp_path, log))
    assert list(found) == [kind] * bool(kind)
    assert not kind or words in found[kind]
