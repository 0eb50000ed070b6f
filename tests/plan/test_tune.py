"""`tune`: its winners pass `check`, keep what was typed, and are the best that there are."""

import itertools
import json
import random

import pytest
from support.commands import metrics, perf_recipes

from perf_recipes import ConfigError
from perf_recipes.checks import check
from perf_recipes.cli import main
from perf_recipes.config import parameter_count, parse_layout
from perf_recipes.plan import plan, tune
from perf_recipes.plan.balancing import Costs, cuts
from perf_recipes.resolve import resolve

SMALL = "llama3_8b_pretrain_8gpu_gb300_bf16"
DEEPSEEK = "deepseek_v3_pretrain_256gpu_gb300_fp8mx"


def resolved(words, overrides=()):
    return resolve([*words.split(), *overrides], environ={})


@pytest.mark.parametrize(
    "words",
    [
        f"{DEEPSEEK} -ng 384 -tp 1 -cp 1 -mb 1",
        "llama3_70b_pretrain_64gpu_h100_fp8cs -ng 48 -cp 1 -mb 1",
        "nemotron_3_nano_pretrain_8gpu_gb300_fp8mx -pp 2 -tp 1 -cp 1 --recompute_modules layernorm",
        f"{SMALL} -gb 64 -cp 1 --pipeline_model_parallel_layout Et*8|t*8|t*8|t*8L",
        f"{SMALL} --proxy local --nproc 4 -mb 2",
    ],
)
def test_winners_pass_check_and_keep_the_model_and_what_was_typed(words):
    given = resolved(words)
    found = tune(given, top=3)
    assert len({one.overrides for one in found}) == 3
    assert [one.plan.step_s for one in found] == sorted(one.plan.step_s for one in found)
    for one in found:
        again = resolved(words, one.overrides)
        assert check(again).ok
        assert (plan(again).step_s, one.plan.fits) == (one.plan.step_s, True)
        assert all(again.config.get(key) == given.config.get(key) for key in given.typed)
        assert again.config.train.global_batch_size == found[0].plan.config.train.global_batch_size
        assert parameter_count(again.config) == pytest.approx(parameter_count(given.config), rel=1e-3)
        assert one.reason


def test_no_layout_of_a_full_sweep_beats_the_winner():
    words, times = "llama3_70b_pretrain_64gpu_gb200_fp8mx -cp 1", []
    for tp, pp, vp, micro in itertools.product((1, 2, 4), (2, 4), (1, 5), (1, 2)):
        one = plan(resolved(f"{words} -tp {tp} -pp {pp} -vp {vp} -mb {micro}"))
        times += [one.step_s] * (one.memory.peak_reserved_gib < 0.9 * one.memory.capacity_gib)
    assert tune(resolved(words), top=1)[0].plan.step_s <= min(times)


def test_the_last_stage_gives_up_layers_for_mtp_and_the_loss():
    best = tune(resolved(f"{DEEPSEEK} -tp 1 -cp 1 -pp 4 -vp 2 -mb 1"), top=1)[0].plan.config
    first, *middle, last = (stage.count("t") for stage in parse_layout(best.model.pipeline_model_parallel_layout))
    assert last <= min(middle) - 2 < first


def test_cuts_are_near_the_best_of_all():
    draw = random.Random(0)
    for _ in range(100):
        layers, stages = draw.randint(4, 12), draw.randint(2, 4)
        costs = Costs([draw.choice([1.0, 1.0, 0.7]) for _ in range(layers)], draw.random(), 2 * draw.random())
        every = [
            tuple(end - start for start, end in itertools.pairwise([0, *ends, layers]))
            for ends in itertools.combinations(range(1, layers), stages - 1)
        ]
        found = cuts(costs, stages, bare_loss=False)
        assert set(found) <= set(every)
        assert min(max(costs.stages(cut)) for cut in found) <= 1.2 * min(max(costs.stages(cut)) for cut in every)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (f"{DEEPSEEK} -ng 8 -cp 1 -tp 1", "No layout fits on 8 x gb300 with -tp 1"),
        (f"{SMALL} -tp 3", "not a multiple of"),
        (f"{SMALL} -pp 3", "No layout divides"),
        (f"{SMALL} target.gpu=h100 mixed_precision.fp4=e2m1", "Blackwell"),
    ],
)
def test_it_says_why_there_is_no_layout(words, said):
    with pytest.raises(ConfigError, match=said):
        tune(resolved(words))


@pytest.mark.parametrize("words", ["--top 0", "--measure 0", "--measure 2 --top 2", "--out here"])
def test_options_that_make_no_sense_are_refused(words):
    assert main(["tune", SMALL, *words.split()]) == 2


def test_json_is_a_list_of_plans_with_overrides(capsys):
    assert main(["tune", SMALL, "-ng", "16", "--top", "2", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert [(one["fits"], one["source"], one["num_gpus"]) for one in found] == [(True, "predicted", 16)] * 2
    assert main(["check", SMALL, *found[0]["overrides"]]) == 0
    assert "on 16 x gb300" in capsys.readouterr().out


def test_measuring_needs_the_gpus_or_a_proxy(tmp_path):
    done = perf_recipes("tune", SMALL, "-ng", 16, "--measure", 1, "--out", tmp_path)
    assert (done.returncode, "--proxy local" in done.stderr) == (2, True)


@pytest.mark.sweep
def test_measuring_ranks_by_real_runs_and_leaves_checkpoints_alone(tmp_path):
    words = "--proxy", "local", "--nproc", 2, "--save_dir", tmp_path / "kept", "--out", tmp_path / "trials"
    done = perf_recipes("tune", SMALL, *words, "--measure", 2, "--json")
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert [one["source"] for one in found] == ["measured"] * 2
    assert found[0]["step_s"] <= found[1]["step_s"]
    for one in found:
        times = [line["step_s"] for line in metrics(tmp_path / one["run"])[5:]]
        assert min(times) <= one["step_s"] <= max(times)
    assert not (tmp_path / "kept").exists()
