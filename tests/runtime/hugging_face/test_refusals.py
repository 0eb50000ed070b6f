"""What export and import refuse, and that they leave people's files alone."""

import errno
import json
import shutil
import sys

import pytest
import safetensors.torch
import torch
from safetensors.torch import load_file, save_file
from support import commands
from support import transformers_runs as runs
from support.runs import trainer

from perf_recipes.catalog import list_recipes
from perf_recipes.cli import main
from perf_recipes.config import save_config
from perf_recipes.errors import ConfigError
from perf_recipes.resolve import resolve
from perf_recipes.runtime.hugging_face import check_pretrained, export, load_pretrained
from perf_recipes.runtime.hugging_face.description import describe, differences

NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    cfg = runs.config("llama")
    cfg.mixed_precision.bf16 = True
    runs.train_and_save(cfg, folder / "checkpoints")
    return folder


@pytest.fixture
def model(run, tmp_path):
    return export(run, tmp_path / "model").folder


def importing(folder, **changes):
    cfg = runs.config("llama", **changes)
    cfg.checkpoint.pretrained_checkpoint = str(folder)
    return cfg


def test_the_command_exports_with_a_tokenizer(run, tmp_path, capsys):
    tokenizer, out = tmp_path / "tokenizer", tmp_path / "a folder" / "mödel"
    tokenizer.mkdir()
    (tokenizer / "tokenizer.json").write_text(
        '{"added_tokens": [{"id": 7, "content": "</s>"}, {"id": 299, "content": "x"}]}'
    )
    (tokenizer / "tokenizer_config.json").write_text('{"eos_token": {"content": "</s>"}}')
    (tokenizer / "config.json").write_text("{}")
    assert main(["export", str(run), "--out", str(out), "--tokenizer", str(tokenizer), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["notes"] == ["The tokenizer has 300 tokens, but the model's vocabulary covers only the first 256."]
    assert result["files"] == ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    document = json.loads((out / "config.json").read_text())
    assert (document["bos_token_id"], document["eos_token_id"], document["dtype"]) == (None, 7, "bfloat16")
    assert load_file(out / "model.safetensors")[NORM].dtype == torch.bfloat16
    assert len({file.stat().st_mode for file in out.iterdir()}) == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("{run} --out {here}", "is not empty"),
        ("{run} --out {here}/mine", "is not a directory"),
        ("{here} --out {here}/new", "contains no checkpoint"),
        ("{run} --out {here}/new --tokenizer {here}", "has none of tokenizer.json"),
        ("{run} --out {here}/new --tokenizer {here}/absent", "no such directory"),
        ("{run} --out {here}/new --shard-gb 0", "must be above 0"),
    ],
)
def test_bad_input_is_a_sentence_and_changes_nothing(words, message, run, tmp_path, capsys):
    (tmp_path / "mine").write_text("kept")
    assert main(["export", *words.format(run=run, here=tmp_path).split()]) == 2
    assert message in capsys.readouterr().err
    assert [file.read_text() for file in tmp_path.iterdir()] == ["kept"]


def test_a_full_disk_leaves_nothing(run, tmp_path, monkeypatch):
    def full(tensors, path, metadata):
        path.write_bytes(b"part")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(safetensors.torch, "save_file", full)
    with pytest.raises(ConfigError, match="No space left"):
        export(run, tmp_path / "model")
    assert not [*tmp_path.iterdir()]


def test_files_that_appear_during_an_export_are_kept(run, tmp_path):
    (out := tmp_path / "model").mkdir()
    with pytest.raises(ConfigError, match="was not written"):
        export(run, out, progress=lambda *_: (out / "config.json").write_text("kept"))
    assert [file.read_text() for file in tmp_path.rglob("*.*")] == ["kept"]


def test_each_model_of_the_catalogue_and_its_proxy_have_exact_counterparts():
    for name in {recipe.model: recipe.name for recipe in list_recipes()}.values():
        for words in ([], ["--proxy", "local"]):
            cfg = resolve([name, *words], environ={}).config
            assert differences(cfg, describe(cfg)) == {}, name


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("llama", "activation_func", "gelu"),
        ("llama", "rotary_percent", 0.5),
        ("llama", "layernorm_zero_centered_gamma", True),
        ("nemotron 3", "window_size", [4, 0]),
        ("qwen3", "moe_shared_expert_intermediate_size", 16),
        ("deepseek", "moe_layer_freq", [0, 1, 0, 1]),
        ("deepseek", "moe_router_group_topk", 1),
        ("nemotron 3", "position_embedding_type", "rope"),
        ("gpt-oss", "glu_linear_offset", 0.0),
    ],
)
def test_what_transformers_would_compute_differently_is_found(name, key, value):
    cfg = runs.config(name)
    cfg.set(f"model.{key}", value)
    assert [*differences(cfg, describe(cfg))] == [f"model.{key}"]


def test_a_model_without_a_counterpart_is_not_exported(tmp_path):
    runs.train_and_save(runs.config("llama", rotary_percent=0.5), tmp_path)
    with pytest.raises(ConfigError, match=r"model.rotary_percent is 0.5 here but 1.0 in Transformers"):
        export(tmp_path, tmp_path / "model")


def test_another_architecture_is_refused_by_its_keys_before_torch_loads(model, tmp_path):
    save_config(importing(model, num_layers=2, rotary_base=1e4), tmp_path / "other.yaml")
    save_config(importing(model), tmp_path / "same.yaml")
    script = """if True:
        import sys
        from perf_recipes.config import load_config
        from perf_recipes.runtime.hugging_face import check_pretrained
        check_pretrained(load_config("same.yaml"))
        print("torch" in sys.modules)
        check_pretrained(load_config("other.yaml"))
    """
    result = commands.run(sys.executable, "-c", script, cwd=tmp_path)
    assert result.stdout == "False\n"
    said = "model.num_layers is 2 here but 4 in Transformers; model.rotary_base is 10000.0 here but 500000.0"
    assert said in result.stderr


def edit_weights(folder, **changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({name: value for name, value in tensors.items() if value is not None}, folder / "model.safetensors")


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (shutil.rmtree, "no such directory"),
        (lambda folder: (folder / "config.json").unlink(), "config.json cannot be read"),
        (lambda folder: (folder / "config.json").write_text("[1"), "not a JSON object.*line 1 column 3"),
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "Pickled weights"),
        (lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs"), "missing or damaged"),
        (lambda folder: edit_config(folder, quantization_config={"quant_method": "awq"}), "quantized with awq"),
        (lambda folder: edit_config(folder, model_type="falcon"), "is not supported"),
        (lambda folder: edit_weights(folder, **{NORM: None}), f"is missing {NORM}"),
        (lambda folder: edit_weights(folder, **{NORM: torch.ones(32, dtype=torch.int8)}), "quantized to I8"),
        (lambda folder: edit_weights(folder, **{"score.weight": torch.ones(2)}), "does not use: score.weight"),
    ],
)
def test_weights_that_cannot_serve_are_named(harm, message, model):
    harm(model)
    with pytest.raises(ConfigError, match=f"--pretrained_checkpoint .*{message}"):
        check_pretrained(importing(model))


def test_bf16_weights_arrive_whole_with_zero_padding_and_a_wrong_shape_is_named(model):
    cfg = importing(model, make_vocab_size_divisible_by=100)
    cfg.mixed_precision.bf16 = True
    with trainer(cfg) as started:
        assert "the 44 rows that pad" in load_pretrained(cfg, started.model)[1]
        head = started.model[0].module.module.output_layer.weight
        assert head[:256].equal(load_file(model / "model.safetensors")["lm_head.weight"])
        assert not head[256:].any()
        edit_weights(model, **{NORM: torch.ones(64)})
        with pytest.raises(ConfigError, match=r"has the shape \[64\], but config.json implies \[32\]"):
            load_pretrained(cfg, started.model)
