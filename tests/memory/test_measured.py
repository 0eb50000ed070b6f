"""The model against peaks that were measured on GPUs."""

import json
import runpy
import statistics
from types import SimpleNamespace

import pytest
from support.commands import ROOT

from perf_recipes.memory.estimate import RESERVED_SLACK

MEASURED = ROOT.parent / "shared" / "reference" / "measured.json"


@pytest.fixture(scope="module")
def reader():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks" / "measured_rows.py")))


@pytest.fixture(scope="module")
def rows():
    if not MEASURED.exists():
        pytest.skip("the measurements are not beside this checkout")
    return json.loads(MEASURED.read_text())["rows"]


@pytest.mark.parametrize(("name", "most"), [("simumax", 0.02), ("megatron-lm", 0.10)])
def test_live_tensors(reader, rows, name, most):
    ours = [row for row in rows if row["set"] == name]
    errors = [abs(reader.predicted_memory(row) / row["measured"]["peak_allocated_gib"] - 1) for row in ours]
    assert statistics.mean(errors) <= most


def test_the_slack_is_its_fit_and_holds_for_a_group_that_is_left_out(reader, rows):
    assert round(reader.reserved_slack(rows), 2) == RESERVED_SLACK
    for row in (row for row in rows if "peak_reserved_gib" in row["measured"]):
        others = [other for other in rows if other["group"] != row["group"]]
        assert reader.predicted_reserved(row, others) == pytest.approx(row["measured"]["peak_reserved_gib"], rel=0.05)


def test_a_row_of_megatron_arguments_becomes_the_config_that_they_mean(reader):
    arguments = {"num_layers": 8, "hidden_size": 768, "num_attention_heads": 12, "swiglu": True, "mock_data": True}
    arguments |= {"num_experts": 8, "moe_layer_freq": "([0]*1+[1]*7)", "num_layers_per_virtual_pipeline_stage": 2}
    arguments |= {"recompute_modules": "[mlp moe_act]", "norm_epsilon": "1e-6", "no_rope_fusion": True}
    row = {"gpu": "a100-80gb", "num_gpus": 8, "precision": "fp16", "megatron_args": arguments}
    row |= {"layout": {"tp": 1, "pp": 2, "ep": 4}, "batch": {"seq_length": 1024, "micro": 2, "global": 32}}
    cfg = reader.config_of(row)
    model = cfg.model
    assert (model.ffn_hidden_size, model.kv_channels, model.num_query_groups) == (2048, 64, 12)
    assert (model.moe_layer_freq, model.recompute_modules) == ([0] + [1] * 7, ["mlp", "moe_act"])
    assert (model.virtual_pipeline_model_parallel_size, model.layernorm_epsilon, cfg.target.gpu) == (2, 1e-6, "a100")
    assert cfg.ddp.grad_reduce_in_fp32 and not cfg.optimizer.use_distributed_optimizer
