"""Changing a recipe's optimizer, and what Muon needs of a machine."""

import pytest
from support.command_lines import DEEPSEEK, LLAMA, LLAMA_FSDP, SUPER, resolved

from perf_recipes.checks import check
from perf_recipes.config import megatron_settings
from perf_recipes.runtime import machine
from perf_recipes.runtime.preflight import check_run
from perf_recipes.runtime.ranks import Ranks

KIMI = "kimi_k2_pretrain_256gpu_gb300_bf16"
MUON = "optimizer.optimizer=muon"


def sound(line):
    resolution = resolved(line)
    assert [problem.message for problem in check(resolution, ask_megatron=False).errors] == []
    return megatron_settings(resolution.config, "optimizer")


@pytest.mark.parametrize(
    "line",
    [
        f"{LLAMA} {MUON}",
        f"{LLAMA} optimizer.optimizer=dist_muon optimizer.use_distributed_optimizer=false",
        f"{LLAMA} {MUON} optimizer.use_distributed_optimizer=false optimizer.use_layer_wise_distributed_optimizer=true",
        f"{LLAMA_FSDP} {MUON} -tp 4",
        f"llama3_8b_pretrain_8gpu_gb300_nvfp4 {MUON}",
        f"{DEEPSEEK} {MUON}",
        f"{SUPER} {MUON} --proxy local",
    ],
)
def test_muon_on_another_recipe_is_sharded_by_layer(line):
    settings = sound(line)
    assert (settings["optimizer"], settings["use_layer_wise_distributed_optimizer"]) == ("muon", True)


@pytest.mark.parametrize("key", ["use_distributed_optimizer", "use_layer_wise_distributed_optimizer"])
@pytest.mark.parametrize("recipe", [KIMI, f"{LLAMA} {MUON}"])
def test_either_switch_turns_sharding_off(recipe, key):
    settings = sound(f"{recipe} optimizer.{key}=false")
    assert not settings["use_distributed_optimizer"] and not settings.get("use_layer_wise_distributed_optimizer")


def test_adam_on_a_muon_recipe_stays_sharded():
    settings = sound(f"{KIMI} optimizer.optimizer=adam")
    assert settings["use_distributed_optimizer"] and not settings["use_layer_wise_distributed_optimizer"]
    assert "layer_wise_param_layout" not in settings


def test_bridges_switch_chooses_the_padded_layout():
    assert sound(f"{KIMI} optimizer.use_layer_wise_param_layout=true")["layer_wise_param_layout"] == "padded"


def test_a_missing_library_is_named_before_a_run(monkeypatch, tmp_path):
    def errors(words):
        return [one.message for one in check_run(resolved(f"{KIMI} --proxy local {words}"), Ranks(), tmp_path).errors]

    assert errors("") == []
    real = machine.version_of
    monkeypatch.setattr(machine, "version_of", lambda name: None if name == "emerging-optimizers" else real(name))
    (message,) = errors("")
    assert "Muon needs emerging-optimizers 0.3 or newer (not installed)" in message
    assert errors("optimizer.optimizer=adam") == []
