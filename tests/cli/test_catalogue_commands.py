"""`list`, `show`, `diff`, `check` and completion."""

import json
import os
import subprocess
import sys

import pytest
from support.command_lines import DEEPSEEK, LLAMA

from perf_recipes.cli import main


@pytest.fixture
def run(capsys):
    def call(line, status=0):
        assert main(line.split()) == status
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in line else out + err

    return call


def test_list_filters(run):
    assert len(run("list --json")) == 376
    (only,) = run("list -m gpt-oss -g H100 -c fp8_cs --json")
    assert only.items() >= {"model": "gpt_oss_120b", "gpu": "h100", "num_gpus": 64, "precision": "fp8cs"}.items()
    assert {recipe["model"] for recipe in run("list -m llama3 --json")} == {"llama3_8b", "llama3_70b"}
    assert "Choose from" in run("list -m mistral", 2)


def test_show_places_the_layers(run):
    text = run(f"show {DEEPSEEK}")
    assert "PP rank 3   layers 13-16 | layers 29-32 | layers 45-48 | layer 61 + MTP + loss" in text
    assert all(words in text for words in ("DP 64", "expert DP 1", "32 microbatches", "USE_MNNVL=1"))
    stages = run("show llama31_405b_pretrain_128gpu_gb200_bf16 --json")["stages"]
    assert [stage["layers"] for stage in stages] == [[], *([layer] for layer in range(1, 127)), []]


@pytest.mark.parametrize(
    ("words", "answer"),
    [
        ("--why model.hidden_size", "7168, set in deepseek_v3 (perf_recipes/deepseek/common.py:"),
        ("--why model.expert_model_parallel_size", f"called from {DEEPSEEK}_config"),
        ("--why dataset.seq_length -sl 2048", "set to 2048 by -sl 2048"),
        ("--why train.global_batch_size -ng 512", "changed to 4096: the batch scales with the GPU count"),
        ("--why env_vars.USE_MNNVL", "1, derived from"),
        ("--why rng.seed", "1234, the default"),
    ],
)
def test_why(run, words, answer):
    assert answer in run(f"show {DEEPSEEK} {words}")


def test_diff_shows_only_what_differs(run):
    assert run(f"diff {LLAMA} {LLAMA}_config") == "No differences.\n"
    assert run(f"diff {LLAMA} -mb 2 --json") == [{"key": "train.micro_batch_size", "a": 4, "b": 2}]
    assert run(f"diff {LLAMA} -mb 1 {LLAMA} -mb 2 --json") == [{"key": "train.micro_batch_size", "a": 1, "b": 2}]
    assert "gb300 -> vrnvl72" in run(f"diff {LLAMA} {LLAMA.replace('gb300', 'vrnvl72')}")
    assert "two recipes" in run(f"diff {LLAMA}", 2)


def test_check_gives_a_verdict(run):
    assert f"OK: {LLAMA} on 8 x gb300." in run(f"check {LLAMA}")
    (error,) = run(f"check {LLAMA} -gb 100 --json", 2)["errors"]
    assert (error["rule"], error["kind"], error["fix"]) == ("batch-size", "impossible", ["-gb=96"])
    assert "FORCED" in run(f"check {LLAMA} -gb 100 --force")
    assert "more than 10,000 layers" in run(f"check {DEEPSEEK} model.pipeline_model_parallel_layout=t*999999999", 2)


def test_check_loads_no_torch():
    program = f"import sys; from perf_recipes.cli import main; main(['check', '{DEEPSEEK}']); "
    program += "sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("typed", "completed"),
    [
        ("che", "check"),
        ("show gpt_oss_120b_pretrain_64gpu_h100_b", "_h100_bf16"),
        (f"check {LLAMA} train.micro", "_size="),
    ],
)
def test_completion(tmp_path, typed, completed):
    line, answer = f"perf-recipes {typed}", tmp_path / "answer"
    shell = {
        "_ARGCOMPLETE": "1",
        "COMP_LINE": line,
        "COMP_POINT": str(len(line)),
        "_ARGCOMPLETE_STDOUT_FILENAME": str(answer),
    }
    subprocess.run([sys.executable, "-m", "perf_recipes.cli"], env=os.environ | shell, check=True)
    assert answer.read_text().strip().endswith(completed)


def test_list_filters_by_published_result_and_size_and_show_gives_the_figure(capsys):
    """The figure is that of Megatron-Bridge's performance summary for 26.08."""
    assert main(["list", "-g", "gb300", "--published", "--max-gpus", "8", "--json"]) == 0
    found = {row["name"]: row for row in json.loads(capsys.readouterr().out)}
    assert found["qwen3_30b_a3b_pretrain_8gpu_gb300_fp8mx"]["published"]["tokens_per_s_per_gpu"] == 44544
    assert all(row["published"] and row["num_gpus"] <= 8 for row in found.values())
    assert main(["list", "-m", "llama3_8b", "-g", "gb300", "--min-gpus", "9", "--published"]) == 0
    assert capsys.readouterr().out == ""
    for more, said in (([], "44,544 tokens/s/GPU (NeMo 26.08)"), (["-ng", "16"], "the number of GPUs differs")):
        assert main(["show", "qwen3_30b_a3b_pretrain_8gpu_gb300_fp8mx", *more]) == 0
        assert said in capsys.readouterr().out
