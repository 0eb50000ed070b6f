"""`perf-recipes rehearse`, as a user meets it."""

import json
import sys

import pytest
from support.command_lines import LLAMA, LLAMA_PIPELINE
from support.commands import run

from perf_recipes.cli import main

SMALL = [LLAMA_PIPELINE, "-pp", "2", "-vp", "2", "model.num_layers=4"]


def test_json_has_the_documented_keys(capsys):
    assert main(["rehearse", *SMALL, "--rank", "63", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    (rank,) = result["ranks"]
    assert result["ok"] and result["version"] == 1 and "transformer_engine_torch.generic_gemm" in result["stand_ins"]
    assert {"parameters", "flops", "peak_gib", "collectives", "host_reads"} <= rank.keys() and rank["rank"] == 63
    assert not {"loss", "step_s"} & (rank.keys() | result.keys())


def test_the_report_says_what_was_scaled_and_what_it_cannot_show(capsys):
    assert main(["rehearse", *SMALL]) == 0
    report = " ".join(capsys.readouterr().out.split())
    for phrase in ("2 and 4 microbatches and scaled to 8", "rank 0 rank 63", "mlp.linear_fc1 mxfp8", "cannot show"):
        assert phrase in report
    assert "match in order and size between stages 0 and 1" in report


def test_a_failure_is_the_clusters_own_error(capsys):
    words = ["rehearse", LLAMA, "model.num_layers=1", "model.cuda_graph_impl=none", "model.attention_backend=flash"]
    assert main([*words, "--json"]) == 1
    out, err = capsys.readouterr()
    assert json.loads(out)["ok"] is False
    assert "error: on rank 0, 7: ValueError: No dot product attention backend is available" in err


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        (["--rank", "8"], "0 to 7"),
        (["--te", "new"], "is not a version"),
        (["--backend", "portable"], "runs the NVIDIA backend"),
        (["-gb", "100"], "train.global_batch_size"),
    ],
)
def test_bad_input_gets_a_sentence(words, phrase, capsys):
    assert main(["rehearse", LLAMA, *words]) == 2
    assert phrase in capsys.readouterr().err


def test_the_caller_never_loads_torch():
    done = run(sys.executable, "-c", "import sys, perf_recipes.cli.rehearse; sys.exit('torch' in sys.modules)")
    assert done.returncode == 0, done.stderr
