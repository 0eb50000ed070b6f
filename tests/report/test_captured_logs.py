"""Real logs of Megatron-Bridge, Megatron-LM and forks, against values that were extracted separately."""

import json

import pytest
from support.commands import ROOT

from perf_recipes import ConfigError
from perf_recipes.report import report

LOGS = ROOT.parent / "shared/contracts/logs"
EXPECTED = json.loads((LOGS / "expected.json").read_text())["training"] if LOGS.exists() else {}
OUTCOMES = {
    "completed": ("PASSED", None),
    "unfinished": ("INCOMPLETE", None),
    "clean_exit_before_end": ("INCOMPLETE", None),
    "oom": ("FAILED", "out_of_memory"),
    "time_limit": ("FAILED", "time_limit"),
    "gpu_hardware_error": ("FAILED", "hardware"),
}


@pytest.mark.parametrize("name", EXPECTED)
def test_each_gives_its_values(name):
    path, expected = LOGS / "training" / name, EXPECTED[name]
    if "foreign" in name:
        with pytest.raises(ConfigError, match="NeMo"):
            report(path)
        return
    (run,) = report(path).runs
    history, points = run.run.history, list(run.run.history.points)
    assert [point.step for point in points] == expected["iterations"]
    assert [point.seconds for point in points] == pytest.approx(expected["step_s"])
    assert [point.loss for point in points] == expected["lm_loss"]
    assert [point.tflops for point in points] == expected.get("step_time_line_tflops", expected["tflops_per_gpu"])
    assert (history.total_steps, history.skipped) == (expected["total_iterations"], expected["skipped_sum"])
    assert run.run.num_gpus == expected["world_size"]
    (attempt,) = history.attempts
    assert [save.step for save in attempt.saves] == expected["checkpoint_saves_started"]
    blocking = [save.blocking_s for save in attempt.saves if save.blocking_s]
    assert blocking == pytest.approx(expected.get("checkpoint_blocking_s", []), abs=1e-5)

    result, kind = OUTCOMES[expected["outcome"]]
    if "megatron-deepspeed" in name:  # labelled by its steps alone, though its last save ends in exit code 1
        result, kind = "FAILED", "launcher"
    assert run.result == ("FAILED" if "all-skipped" in name else result)
    assert (run.to_json()["first_error"] or {}).get("kind") == kind
    if "step_time_line_tflops" in expected:
        assert run.rates.tflops is None, "no GPU is that fast"


@pytest.mark.skipif(not EXPECTED, reason="needs the captured logs")
def test_torchruns_summary_places_the_error():
    error = report(LOGS / "training/mlm-2023-cuda-oom.log").runs[0].to_json()["first_error"]
    assert (error["rank"], error["host"]) == (0, "node01")
