"""One real run, with a stall, a kill and a slow rank."""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml
from support import injector
from support.commands import ROOT, metrics

from perf_recipes import ConfigError
from perf_recipes.cli import main
from perf_recipes.config import flops_per_token, load_config, save_config
from perf_recipes.report import report

PROFILE = Path(ROOT.parent, "shared/contracts/crds/logprofiles/megatron-bridge.yaml")


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    return injector.run_with_faults(tmp_path_factory.mktemp("real"))


@pytest.fixture
def copy(real, tmp_path):
    return shutil.copytree(real.folder, tmp_path / "copy", ignore=shutil.ignore_patterns("checkpoints"))


def test_goodput_is_within_two_points_of_the_injectors(real):
    (run,) = report(real.folder).to_json()["runs"]
    print(f"{run['goodput']:.3f} against {real.useful_s / real.logging_s:.3f}, or from launch to exit", end=" ")
    print(f"{real.useful_s / real.launch_to_exit_s:.3f}")
    assert run["goodput"] == pytest.approx(real.useful_s / real.logging_s, abs=0.02)
    assert (run["result"], run["steps"], run["restarts"]) == ("PASSED", injector.STEPS, 1)
    spent = run["time_s"]
    assert spent["stalls"] > injector.STALL_S - 0.5  # the stop overlaps a sleep of half a second
    assert spent["redone"] >= (injector.KILL_AFTER - injector.SAVE_EVERY) * 0.5
    assert spent["down"] >= injector.DOWN_S
    assert min(spent["saves"], spent["start_up"]) > 0


def test_the_stall_and_the_slow_rank_are_named(real):
    (run,) = report(real.folder).to_json()["runs"]
    findings = {finding["kind"]: finding["text"] for finding in run["findings"]}
    assert f"at step {injector.STALL_AFTER + 1}," in findings["stalls"]
    assert findings["slow_rank"].startswith("Slow rank: rank 1 ")
    assert [label["kind"] for label in run["labels"]] == ["portable_backend"]


def test_figures_follow_from_the_metrics_and_the_config(real):
    (run,) = report(real.folder).to_json()["runs"]
    times = [row["step_s"] for row in metrics(real.folder) if row["step"] in (6, 7, 8, 9, 10, 16)]
    assert run["step_time"]["mean_with_stalls_s"] == pytest.approx(sum(times) / 6)
    assert run["tokens_per_s_per_gpu"] == pytest.approx(4 * 16 / 2 / run["step_s"])
    flops = flops_per_token(load_config(real.folder / "config.yaml"))
    assert run["tflops_per_gpu"] == pytest.approx(flops * run["tokens_per_s_per_gpu"] / 1e12)
    assert run["mfu"] is None


@pytest.mark.skipif(not PROFILE.exists(), reason="needs the Cluster Readiness Engine's log profile")
def test_the_readiness_engine_finds_all_five_patterns_where_it_looks(real):
    spec = yaml.safe_load(PROFILE.read_text())["spec"]
    pods, strategy = {"first": real.outputs[0], "last": real.outputs[-1]}, spec["workerStrategy"]
    counts = {}
    for name, pattern in spec["patterns"].items():
        lines = pods[strategy["trainingStepPod" if name == "trainingStep" else "lifecyclePod"]].splitlines()
        counts[name] = [found for line in lines if (found := re.search(pattern["regex"], line))]
    steps = counts.pop("trainingStep")
    assert {int(found["iteration"]) for found in steps} == set(range(1, injector.STEPS + 1))
    assert all(found["tflops"] for found in steps)
    expected = {"applicationStart": 2, "checkpointSave": 2, "checkpointDone": 2, "checkpointRestore": 1}
    assert {name: len(found) for name, found in counts.items()} == expected


def test_runs_side_by_side_show_what_differs(real, copy):
    cfg = load_config(copy / "config.yaml")
    cfg.train.micro_batch_size = 1
    save_config(cfg, copy / "config.yaml")
    environment = json.loads((copy / "environment.json").read_text())
    environment["environment"]["CUDA_LAUNCH_BLOCKING"] = "1"
    (copy / "environment.json").write_text(json.dumps(environment))
    both = report([real.folder, copy]).to_json()
    assert both["differences"] == {"train.micro_batch_size": [2, 1], "env_vars.CUDA_LAUNCH_BLOCKING": [None, "1"]}
    assert "CUDA_LAUNCH_BLOCKING=1" in str(both["runs"][1]["findings"])


def test_cut_metrics_fall_back_on_the_log_and_a_newer_format_is_refused(real, copy):
    text = (copy / "metrics.jsonl").read_text()
    (copy / "metrics.jsonl").write_text(text[: len(text) // 2])
    assert report(copy).to_json()["step_s"] == pytest.approx(report(real.folder).to_json()["step_s"], rel=1e-3)
    (copy / "metrics.jsonl").write_text(text.replace('"format_version": 1', '"format_version": 2'))
    with pytest.raises(ConfigError, match="format version 2"):
        report(copy)


def test_a_changed_log_level_is_no_error(tmp_path, capsys):
    line = "iteration 1/ 1 | elapsed time per iteration (ms): 5.0 | lm loss: 2.0 |"
    (tmp_path / "a.log").write_text(
        f"  env_vars.TORCH_CPP_LOG_LEVEL: ERROR -> null (not used by a local proxy)\n{line}\n"
    )
    main(["report", str(tmp_path / "a.log")])
    assert "looks fatal" not in capsys.readouterr().out
