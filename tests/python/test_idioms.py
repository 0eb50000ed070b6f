"""What a Megatron-Bridge user writes, in Python and on a command line."""

import importlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from support.commands import ROOT

from perf_recipes import ConfigContainer, ConfigError, check, list_recipes, load_recipe, resolve
from perf_recipes.cli import run_script
from perf_recipes.config import CommOverlapConfig, MixedPrecisionConfig, OptimizerConfig, ValidationConfig
from perf_recipes.recipe_index import modules
from perf_recipes.tuning import precision_of

L8, L70 = "llama3_8b_pretrain_8gpu_h100_bf16", "llama3_70b_pretrain_64gpu_h100_bf16"
CASES = ROOT / ".." / "shared" / "cases" / "command_lines.json"


@pytest.mark.parametrize("recipe", ["deepseek_v3_pretrain_256gpu_gb300_fp8mx", "llama3_70b_pretrain_64gpu_gb300_nvfp4"])
@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("bf16_mixed", "bf16"),
        ("bf16-with-fp8-current-scaling-mixed", "fp8cs"),
        ("bf16_with_fp8_delayed_scaling_mixed", "fp8ds"),
        ("bf16_with_mxfp8_mixed", "fp8mx"),
        ("bf16_with_nvfp4_mixed", "nvfp4"),
        ("fp8_mx", "fp8mx"),
    ],
)
def test_a_precision_by_name_replaces_the_recipes(recipe, name, precision):
    cfg = load_recipe(recipe)
    cfg.mixed_precision = name
    assert precision_of(cfg) == precision_of(resolve(cfg).config) == precision
    assert [error.message for error in check(cfg).errors if "memory" not in error.rule] == []


def test_a_names_details_can_be_set_in_either_order():
    name, detail = "mixed_precision=bf16_with_fp8_current_scaling_mixed", "mixed_precision.fp8_param_gather=false"
    for words in ([name, detail], [detail, name]):
        precision = resolve([L8, *words]).config.mixed_precision
        assert (precision.fp8, precision.fp8_param_gather, precision.first_last_layers_bf16) == ("hybrid", False, True)


@pytest.mark.parametrize(
    ("key", "value", "home", "stored"),
    [
        ("model.params_dtype", torch.float32, "mixed_precision.bf16", False),
        ("optimizer.exp_avg_dtype", torch.bfloat16, "optimizer.exp_avg_dtype", "bfloat16"),
        ("model.moe_router_dtype", torch.float64, "model.moe_router_dtype", "fp64"),
        ("model.activation_func", torch.nn.functional.gelu, "model.activation_func", "gelu"),
        ("train.train_iters", np.int64(7), "train.train_iters", 7),
        ("optimizer.lr", np.float64(0.5), "optimizer.lr", 0.5),
        ("checkpoint.save", Path("a/b"), "checkpoint.save", "a/b"),
        ("checkpoint.save_interval", 0, "checkpoint.save_interval", None),
        ("validation.eval_interval", 5, "train.eval_interval", 5),
        ("dataset.data_path", "0.7 web 0.3 code", "dataset.weights", [0.7, 0.3]),
        ("dataset.blend", (["web"], None), "dataset.kind", "indexed"),
        (
            "model.pipeline_model_parallel_layout",
            [["embedding", "decoder"], [], ["decoder", "mtp", "loss"]],
            "model.pipeline_model_parallel_layout",
            "Et||tmL",
        ),
    ],
)
def test_values_as_bridge_writes_them(key, value, home, stored):
    cfg, (section, name) = load_recipe(L8), key.split(".")
    setattr(getattr(cfg, section), name, value)
    assert (cfg.get(home), type(cfg.get(home))) == (stored, type(stored))


def test_section_classes_take_every_spelling():
    cfg = load_recipe(L70)
    cfg.mixed_precision = MixedPrecisionConfig(fp8="hybrid", params_dtype=torch.bfloat16, grad_reduce_in_fp32=True)
    cfg.optimizer = OptimizerConfig(lr=1e-4, sgd_momentum=0.5, overlap_param_gather=False)
    cfg.validation = ValidationConfig(eval_iters=3)
    assert (cfg.ddp.grad_reduce_in_fp32, cfg.optimizer.sgd_momentum, cfg.train.eval_iters) == (True, 0.5, 3)
    assert not cfg.comm_overlap.overlap_param_gather
    cfg.comm_overlap = CommOverlapConfig(tp_comm_overlap=True, overlap_p2p_comm=False)
    assert resolve(cfg).config.comm_overlap.tp_comm_overlap and not cfg.model.overlap_p2p_comm
    cfg.comm_overlap = None
    assert not resolve(cfg).config.comm_overlap.tp_comm_overlap


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda cfg: setattr(cfg, "mixed_precision", "fp16_mixed"), "FP16 is not supported"),
        (lambda cfg: setattr(cfg, "mixed_precision", "bf17"), "bf16_mixed"),
        (lambda cfg: setattr(cfg.model, "params_dtype", torch.float16), "bfloat16, float32"),
        (lambda cfg: setattr(cfg.model, "pipeline_model_parallel_layout", [["decoders"]]), "embedding, decoder"),
        (lambda cfg: setattr(cfg.validation, "eval_iter", 1), "Did you mean validation.eval_iters"),
        (lambda cfg: setattr(cfg.checkpoint, "load_optim", False), "pretrained_checkpoint"),
        (lambda cfg: OptimizerConfig(adam_beta=0.9), "Did you mean optimizer.adam_beta"),
        (lambda cfg: cfg.update({"train": {"train_iters": 9, "nothing": 1}}), "train.nothing"),
        (lambda cfg: check(load_recipe), "Call the recipe function"),
    ],
)
def test_a_mistake_names_its_fix_and_changes_nothing(mistake, words):
    cfg = load_recipe(L8)
    with pytest.raises(ConfigError, match=words):
        mistake(cfg)
    assert cfg == load_recipe(L8)


def test_yaml_and_dict(tmp_path, capsys):
    cfg = load_recipe(L70)
    cfg.print_yaml()
    assert capsys.readouterr().out == cfg.to_yaml(tmp_path / "a.yaml") == (tmp_path / "a.yaml").read_text()
    assert yaml.safe_load(cfg.to_yaml())["model"] == cfg.to_dict()["model"]
    assert ConfigContainer.from_yaml(tmp_path / "a.yaml") == cfg == ConfigContainer.from_dict(cfg.to_dict())


def test_a_partial_file_is_laid_over_a_recipe_and_under_the_command_line(tmp_path):
    text = "dataset:\n  seq_length: 4096\nmodel:\n  seq_length: 4096\ntrain:\n  train_iters: 100\nlogger:\n"
    (path := tmp_path / "part.yaml").write_text(text + "optimizer:\n  lr: 1e-4\n")
    typed = [L8, "-sl", "4096", "-ms", "100", "--lr", "1e-4"]
    cfg = load_recipe(L8)
    cfg.update(path)
    assert resolve(cfg).config == resolve([L8, "--config-file", path]).config == resolve(typed).config
    assert resolve([L8, "-ms", "70", "--config-file", path]).config == resolve([*typed, "-ms", "70"]).config
    path.write_text(text.replace("4096", "2048", 1))
    with pytest.raises(ConfigError, match=r"part\.yaml: dataset\.seq_length and model\.seq_length"):
        resolve([L8, "--config-file", path])


def test_every_recipe_imports_from_its_family_which_shows_it_to_editors():
    for recipe in list_recipes():
        home = modules()[recipe.name]
        family = importlib.import_module(home.rsplit(".", 2)[0])
        assert getattr(family, f"{recipe.name}_config").__module__ == home
        assert f"from {home} import *" in Path(family.__file__).read_text()


@pytest.mark.skipif(not CASES.exists(), reason="needs the collected command lines")
def test_bridges_command_lines(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    wrong = []
    for case in json.loads(CASES.read_text())["lines"]:
        if not case["launcher"]:
            status, said = run_script.main([*case["args"], "--dryrun"]), capsys.readouterr().err
            advice = {"nearest": "_pretrain_", "retarget": "--recipe"}
            is_advised = all(shown in said for word, shown in advice.items() if word in case.get("why", ""))
            if status != {"accept": 0, "refuse": 2}[case["expect"]] or not is_advised:
                wrong.append((case["args"], said))
    assert wrong == []
