"""`--quantize`, from the flag to the report."""

import collections
import json

import pytest
from support import same_weights
from support.commands import metrics
from support.jobs import assert_identical, finish
from support.quantized import delayed_state, quantized
from support.runs import on_ranks, trainer
from support.tiny import FAMILIES, with_fsdp

from perf_recipes.checks import check
from perf_recipes.model.spec import ModelSpec
from perf_recipes.report import report, to_text
from perf_recipes.resolve import resolve
from perf_recipes.runtime.backends.portable.quantization.modules import formats
from perf_recipes.runtime.ranks import Ranks

DEEPSEEK = "deepseek_v3_pretrain_256gpu_gb300_"
SWEEP = pytest.mark.sweep


def figures(cfg):
    return same_weights.figures(same_weights.train(Ranks(), cfg))


def test_the_flag_keeps_the_precision_and_says_what_it_leaves_out():
    plain, kept = (resolve([DEEPSEEK + "fp8mx", "--proxy", "local", *flag]) for flag in ([], ["--quantize"]))
    assert (plain.config.mixed_precision.fp8, kept.config.mixed_precision.fp8) == (None, "e4m3")
    assert kept.config.model.fp8_output_proj and not check(kept).errors
    assert "--quantize" in " ".join(plain.notes) and "quantized precision" not in " ".join(kept.notes)
    said = {one.key for one in kept.adapted if "does not quantize" in one.why}
    assert said >= {"mixed_precision.fp8_dot_product_attention", "mixed_precision.fp8_param_gather"}


@pytest.mark.parametrize(
    "setting",
    [
        "mixed_precision.fp8_dot_product_attention=true",
        "mixed_precision.fp8_param_gather=true",
        "model.fp8_recipe_attrs={margin:1}",
    ],
)
def test_what_is_asked_for_and_not_applied_is_refused(setting):
    errors = check(resolve([DEEPSEEK + "fp8mx", "--proxy", "local", "--quantize", setting])).errors
    assert any("does not quantize" in error.message for error in errors)


@pytest.mark.parametrize(("words", "why"), [("bf16 --proxy local", "FP8 or FP4"), ("fp8mx", "always quantizes")])
def test_the_flag_warns_where_it_does_nothing(words, why):
    found = check(resolve([*(DEEPSEEK + words).split(), "--quantize"]))
    assert not found.errors and any("target.quantize" in one.message and why in one.message for one in found.warnings)


@pytest.mark.parametrize(
    "family", [name if name in ("deepseek", "hybrid") else pytest.param(name, marks=SWEEP) for name in FAMILIES]
)
def test_the_weights_that_the_model_description_calls_quantized_are_and_train(family):
    cfg = quantized(family, "nvfp4", quant_recipe={"*.linear_proj": "bf16", "*.linear_fc2": "mxfp8"})
    cfg.mixed_precision.update(first_last_layers_bf16=True, num_layers_at_end_in_bf16=1)
    spec, expected, found = ModelSpec(cfg), collections.Counter(), collections.Counter()
    for layer, count in spec.held(spec.blocks()).items():
        for matrix in (one for one in layer.weights if one.format.is_quantized):
            expected[matrix.format.name] += count * (matrix.experts or 1) * matrix.outputs.size * matrix.inputs.size
    with trainer(cfg) as started:
        for _, module, used in formats(cfg, next(one for one in started.model[0].modules() if hasattr(one, "decoder"))):
            found[used.name] += module.weight.numel()
        before = started.duties.state()
        assert started.step().finite
        idle = [name for name, state in started.duties.state().items() if state.equal(before[name])]
    assert found == expected and len(found) == 2
    assert before and not idle


def test_exceptions_follow_a_modules_real_path():
    cfg = quantized("deepseek", "nvfp4", quant_recipe={"decoder.layers.2.*": "bf16"}, fp8_output_proj=True)
    cfg.set("model.keep_mtp_in_bf16", True)
    with trainer(cfg) as started:
        found = {".".join(path.split(".")[:3]): one.name for path, _, one in formats(cfg, started.model[0].module)}
    assert found == {f"decoder.layers.{index}": "nvfp4" for index in (0, 1, 3)} | {"output_layer": "fp8mx"}


@pytest.mark.parametrize(
    "precision", ["fp8ds", *(pytest.param(one, marks=SWEEP) for one in ("fp8cs", "fp8sc", "fp8mx"))]
)
def test_recomputation_changes_nothing(precision):
    full = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    kept = figures(quantized("llama", precision))
    assert figures(quantized("llama", precision, **full)) == kept != figures(quantized("llama", "bf16"))


@SWEEP
@pytest.mark.parametrize("layout", ["tensor", "expert", "pipeline"])
def test_mxfp8_on_two_ranks_is_nearer_to_one_rank_than_fp32_is(layout):
    """The sizes put each shard's edge on a block's, so that only the order of sums differs."""
    sizes = {"hidden_size": 64, "ffn_hidden_size": 64, "moe_ffn_hidden_size": 64, "kv_channels": 32}
    split = {"sequence_parallel": True} if layout == "tensor" else {}
    split |= {f"{layout}_model_parallel_size": 2}
    cfg = quantized("qwen", "fp8mx", 2, **sizes, **split)
    ours = on_ranks(2, same_weights.train, cfg)[0][0]
    one, plain = (same_weights.train(Ranks(), quantized("qwen", name, **sizes))[0] for name in ("fp8mx", "bf16"))
    assert abs(ours.loss - one.loss) < abs(plain.loss - one.loss) / 10
    assert ours.grad_norm == pytest.approx(one.grad_norm, rel=0.02)


@SWEEP
def test_megatron_fsdp_changes_nothing():
    plain = on_ranks(2, same_weights.train_from_seed, quantized("llama", "fp8mx", 2))[0][0]
    sharded = on_ranks(2, same_weights.train_from_seed, with_fsdp(quantized("llama", "fp8mx", 2)))[0][0]
    assert (sharded.loss, sharded.grad_norm) == pytest.approx((plain.loss, plain.grad_norm), rel=1e-5)


@SWEEP
def test_delayed_scaling_has_one_history_on_all_ranks():
    first, second = on_ranks(2, delayed_state, quantized("deepseek", "fp8ds", 2, expert_model_parallel_size=2))
    assert first == second and all(rows[-1] != [1.0] * len(rows[-1]) for rows in first.values())


@pytest.mark.parametrize(
    ("precision", "ranks"), [("nvfp4", 1), pytest.param("fp8ds", 2, marks=SWEEP), pytest.param("nvfp4", 2, marks=SWEEP)]
)
def test_a_resumed_run_is_bit_identical_and_labelled_emulated(precision, ranks, tmp_path):
    cfg = quantized("deepseek" if ranks > 1 else "llama", precision, ranks, expert_model_parallel_size=ranks)
    cfg.model.update(**{"fp8_amax_history_len": 5, "fp8_amax_compute_algo": "max"} if precision == "fp8ds" else {})
    cfg.checkpoint.save_interval, cfg.mixed_precision.bf16 = 3, ranks > 1
    cfg.train.update(eval_interval=2, eval_iters=1)
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    assert f"{precision} is emulated" in finish(cfg, whole, ranks=ranks)
    finish(cfg, cut, "train.exit_interval=1", ranks=ranks, status=75)
    assert "resumed after step 1" in finish(cfg, cut, ranks=ranks)
    assert [row["loss"] for row in metrics(cut)] == [row["loss"] for row in metrics(whole)]
    assert_identical(cut, whole)
    assert json.loads((whole / "environment.json").read_text())["quantization"] == f"{precision} is emulated"
    assert f"{precision} is emulated" in to_text(report(whole))
