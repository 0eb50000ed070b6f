"""NVIDIA's DeepSeek-V3 WorkloadRun guide, as one command."""

import re
import shlex
from pathlib import Path

import pytest
import yaml
from support.launches import by_kind, script_and_variables, written

from perf_recipes.resolve import resolve

GUIDE = next((Path(__file__).parents[3] / "shared" / "seeds").glob("000*"), None)
RECIPE = """-a dummy -p dummy -m deepseek -s v3 -c bf16 -g gb300 -ng 64 -gn 4 -ms 50 -mb 1 -pp 1 -ep 64 --no-detach
    model.hidden_size=1024 model.kv_channels=64 model.pipeline_model_parallel_layout=null
    model.virtual_pipeline_model_parallel_size=null logger.log_throughput=true train.manual_gc=true
    train.manual_gc_interval=100"""
SITE = """--name deepseek-v3-bf16 -n default --image nvcr.io/nvidia/nemo:26.02.00 --api-group cre.nvidia.com
    --clone https://git.example/mine.git --branch llmb-r0.2.0 --queue high-priority
    --limit memory=800Gi --limit cpu=128 --request memory=500Gi --request cpu=64"""


def test_its_pods_run_the_guides_command_from_the_branch(recorder):
    spec = by_kind(recorder.launch("workloadrun", f"{RECIPE} {SITE}"))["WorkloadRun"]["spec"]
    assert (spec["numNodes"], spec["gpusPerNode"], spec["orchestration"]) == (16, 4, {"timeoutPerJob": "1h"})
    assert spec["gangScheduler"] == {"schedulerName": "kai-scheduler", "queue": "high-priority"}
    *_, branch, _, url, folder = spec["initContainers"][0]["command"]
    assert (branch, url) == ("--branch=llmb-r0.2.0", "https://git.example/mine.git")
    assert f"{folder}/scripts/performance/run_script.py" in recorder.seen("words")
    in_the_pod = resolve(recorder.words[:-1], environ=recorder.variables).config
    assert in_the_pod == resolve([*shlex.split(RECIPE), "--backend", "nvidia"], environ={}).config


@pytest.mark.skipif(GUIDE is None, reason="the guide is not beside the repository")
def test_every_setting_of_the_guides_manifest_is_there():
    listing = GUIDE.read_text().partition("deepseek-v3-bf16.yaml:")[2].partition("How the branch override works")[0]
    theirs = yaml.safe_load(re.sub(r"(?m)^\d+\n", "", listing))
    kinds = by_kind(written(f"workloadrun {RECIPE} {SITE}"))
    ours = kinds["WorkloadRun"]
    assert {**ours, "spec": None} == {**theirs, "spec": None}
    ours, theirs = ours["spec"], theirs["spec"]
    assert theirs.keys() <= ours.keys()
    for key in ("image", "framework", "numNodes", "resources", "goodputMeasurement"):
        assert ours[key] == theirs[key]
    for key in ("volumes", "volumeMounts"):
        assert all(entry in ours[key] for entry in theirs[key])
    for key in ("image", "volumeMounts"):
        assert ours["initContainers"][0][key] == theirs["initContainers"][0][key]
    assert len(theirs["env"]) == 18
    assert {item["name"]: item["value"] for item in theirs["env"]}.items() <= script_and_variables(kinds)[1].items()
