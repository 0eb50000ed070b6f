"""The fit and the benchmarks that judge it."""

import json
import sys

import pytest
import runs
from fitting import fit, held_out, usable
from measured_rows import config_of
from support.commands import ROOT, run

from perf_recipes.plan.pricing import fitted

MEASURED = ROOT.parent / "shared/reference/measured.json"


def row(width, layers, step_s):
    model = {"hidden_size": width, "ffn_hidden_size": 4 * width, "num_attention_heads": 32, "num_layers": layers}
    placed = {"gpu": "h100", "num_gpus": 8, "precision": "bf16", "layout": {"tp": 2, "pp": 2}}
    batch = {"seq_length": 2048, "micro": 1, "global": 32}
    return {"set": "made", "model": model, "batch": batch, "measured": {"step_s": step_s}, **placed}


def test_a_fold_learns_from_other_models_and_nothing_from_its_own():
    def predicted(own_s, shallower_s, other_s):
        rows = [*map(runs.from_row, [row(4096, 32, own_s), row(4096, 16, shallower_s), row(6144, 32, other_s)])]
        return held_out(rows[:1], rows)[0]

    assert predicted(1.2, 0.6, 2.4) == pytest.approx(predicted(1.4, 0.7, 2.4), rel=1e-9)
    assert predicted(1.2, 0.6, 2.6) > 1.03 * predicted(1.2, 0.6, 2.4)


def test_the_constants_are_those_of_a_fit_that_sees_no_held_out_run():
    rows = usable(runs.training())
    assert fit(rows)[0] == pytest.approx(fitted()["constants"], rel=0.01)
    assert not {(one.id, one.step_s) for one in rows} & {(one.id, one.step_s) for one in runs.read("held_out")}


@pytest.mark.sweep
@pytest.mark.skipif(not MEASURED.exists(), reason="needs the measured runs")
def test_a_file_of_measurements_is_predicted_within_its_targets():
    found = json.loads(run(sys.executable, ROOT / "benchmarks/prediction.py", MEASURED, "--json").stdout)
    assert all(found[name]["time_error"] <= 0.08 for name in ("simumax", "korthikanti", "bridge"))
    assert found["simumax"]["memory_error"] <= 0.02 and found["megatron-lm"]["memory_error"] <= 0.10


def test_a_row_of_megatron_arguments_becomes_the_config_that_they_mean():
    arguments = {"num_layers": 8, "hidden_size": 768, "num_attention_heads": 12, "swiglu": True, "mock_data": True}
    arguments |= {"num_experts": 8, "moe_layer_freq": "([0]*1+[1]*7)", "num_layers_per_virtual_pipeline_stage": 2}
    arguments |= {"recompute_modules": "[mlp moe_act]", "norm_epsilon": "1e-6", "no_rope_fusion": True}
    row = {"gpu": "a100-80gb", "num_gpus": 8, "precision": "fp16", "megatron_args": arguments}
    row |= {"layout": {"tp": 1, "pp": 2, "ep": 4}, "batch": {"seq_length": 1024, "micro": 2, "global": 32}}
    cfg = config_of(row)
    model = cfg.model
    assert (model.ffn_hidden_size, model.kv_channels, model.num_query_groups) == (2048, 64, 12)
    assert (model.moe_layer_freq, model.recompute_modules) == ([0] + [1] * 7, ["mlp", "moe_act"])
    assert (model.virtual_pipeline_model_parallel_size, model.layernorm_epsilon, cfg.target.gpu) == (2, 1e-6, "a100")
    assert cfg.ddp.grad_reduce_in_fp32 and not cfg.optimizer.use_distributed_optimizer
