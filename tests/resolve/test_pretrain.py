"""`--mode pretrain`, and the flags for saving, evaluating and profiling."""

import pytest
from support.command_lines import DEEPSEEK, DEEPSEEK_MX, LLAMA, LLAMA_FSDP, resolved

from perf_recipes.catalog import list_recipes
from perf_recipes.checks import check
from perf_recipes.config import save_config
from perf_recipes.gpt_oss.common import gpt_oss_20b
from perf_recipes.nemotronh.common import nemotronh_56b

PRETRAIN = "--mode pretrain -ms 20000"
NAN_CHECK = "rerun_state_machine.check_for_nan_in_loss"
RELEASED = {"nemotronh_56b": nemotronh_56b, "gpt_oss_20b": gpt_oss_20b}


def changes(line):
    return {change.key: change.new for change in resolved(line).adapted}


@pytest.mark.parametrize("recipe", list_recipes(), ids=lambda recipe: recipe.name)
def test_every_recipe_can_pretrain(recipe):
    resolution = resolved(f"{recipe.name} {PRETRAIN}")
    cfg, findings = resolution.config, check(resolution)
    assert findings.errors == []
    assert not cfg.model.moe_router_force_load_balancing
    assert cfg.get("model.moe_expert_capacity_factor") is None
    assert cfg.get(NAN_CHECK) == (cfg.model.cuda_graph_impl != "full_iteration")
    assert (cfg.scheduler.lr_decay_iters, cfg.train.eval_interval) == (20000, 1000)
    assert 0 < cfg.scheduler.lr_warmup_iters <= 4000
    unsaved = cfg.get("ddp.megatron_fsdp_version") == 2
    assert cfg.checkpoint.save_interval == (None if unsaved else 1000)
    assert ("pretrain-unsaved" in [warning.rule for warning in findings.warnings]) == unsaved
    assert cfg.ddp.use_megatron_fsdp == resolution.original.ddp.use_megatron_fsdp
    if recipe.model in RELEASED:
        assert cfg.model.vocab_size == RELEASED[recipe.model]().model.vocab_size


def test_each_change_is_listed():
    assert dict(changes(f"{DEEPSEEK} {PRETRAIN}").items() - changes(f"{DEEPSEEK} -ms 20000").items()) == {
        "model.moe_router_force_load_balancing": False,
        NAN_CHECK: True,
        "scheduler.lr_warmup_iters": 200,
        "train.eval_interval": 1000,
        "checkpoint.save_interval": 1000,
    }
    assert NAN_CHECK not in changes(f"{DEEPSEEK_MX} {PRETRAIN}")


def test_typed_values_win():
    typed = {"model.vocab_size": 32000, NAN_CHECK: False, "scheduler.lr_warmup_iters": 3, "train.eval_iters": 0}
    words = " ".join(f"{key}={value}" for key, value in typed.items())
    cfg = resolved(f"nemotronh_56b_pretrain_256gpu_gb300_bf16 {PRETRAIN} {words} -cps false").config
    assert {key: cfg.get(key) for key in typed} == typed
    assert (cfg.train.eval_interval, cfg.checkpoint.save_interval) == (None, None)
    dropping = resolved(f"{DEEPSEEK} {PRETRAIN} --use_tokendrop true").config
    assert dropping.get("model.moe_pad_expert_input_to_capacity")


def test_a_saved_pretraining_config_keeps_its_choices(tmp_path):
    cfg = resolved(f"{LLAMA} {PRETRAIN} --warmup_iters 7 train.eval_interval=null").config
    save_config(cfg, tmp_path / "config.yaml")
    assert resolved(f"{tmp_path}/config.yaml --mode pretrain").config == cfg


@pytest.mark.parametrize("words", ["--save_dir out", "--load_dir .", "train.exit_interval=5", "-tp 4 -cps true"])
def test_fsdp_stays_when_a_run_saves_and_its_second_version_is_refused(words):
    resolution = resolved(f"{LLAMA_FSDP} {words}")
    assert resolution.config.ddp.use_megatron_fsdp
    assert check(resolution).ok
    errors = check(resolved(f"deepseek_v3_pretrain_64gpu_gb300_fp8mx_mfsdpv2 {words.removeprefix('-tp 4')}")).errors
    assert "Megatron-FSDP 2 cannot save" in errors[0].message
    assert [error.rule for error in errors] == ["fsdp-checkpoints"]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("", {"checkpoint.save_interval": None, "train.eval_interval": None}),
        ("-cps true -cpd a -cpl b", {"checkpoint.save_interval": 50, "checkpoint.save": "a", "checkpoint.load": "b"}),
        ("--save_interval 5 --most_recent_k -1", {"checkpoint.save_interval": 5, "checkpoint.most_recent_k": -1}),
        ("train.exit_duration_in_mins=230", {"checkpoint.save_interval": 50}),
        ("train.eval_iters=4", {"train.eval_interval": 50}),
        ("--wandb_prj_name p -wdj r", {"logger.wandb_project": "p", "logger.wandb_exp_name": "r"}),
        ("-en --profiling_start_step 20", {"profiling.use_nsys_profiler": True, "profiling.profile_step_end": 21}),
        ("-pyp true -ms 4", {"profiling.profile_step_start": 3, "profiling.profile_step_end": 4}),
        ("-mh true --profiling_ranks 0,3", {"profiling.profile_ranks": [0, 3]}),
    ],
)
def test_flags_and_what_follows_them(words, expected):
    resolution = resolved(f"{LLAMA} {words}")
    assert {key: resolution.config.get(key) for key in expected} == expected
    assert check(resolution).ok


def test_a_missing_path_warns_here_and_stops_a_run(tmp_path):
    for flag in ("--load_dir", "--pretrained_checkpoint"):
        resolution = resolved(f"{LLAMA} {flag} {tmp_path}/absent")
        assert [warning.rule for warning in check(resolution).warnings] == ["run-paths"]
        assert [error.rule for error in check(resolution, running=True).errors] == ["run-paths"]
    assert check(resolved(f"{LLAMA} --load_dir {tmp_path}/new/ --save_dir {tmp_path}/new"), running=True).ok
