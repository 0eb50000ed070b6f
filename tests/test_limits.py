"""Input past a limit gets a sentence: no traceback, no hang, and nothing dropped in silence."""

import json

import pytest

from perf_recipes.cli import main

RECIPE, HUGE = "deepseek_v3_pretrain_256gpu_gb300_bf16", "9" * 400
ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))
YAML = {
    "nested more than": "a: " + "[" * 5000 + "]" * 5000,
    "refers to itself": "a: &a [*a]",
    "once its aliases are expanded": ALIASES,
    "more than once": "partition: a\nenv:\n  A: x\n  A: y",
    "MiB": "# " + "x" * (5 << 20),
}


def refusal(capsys, *words):
    assert main(list(map(str, words))) == 2
    message = capsys.readouterr().err
    assert len(message) < 3000
    return message


@pytest.mark.parametrize("words", YAML)
@pytest.mark.parametrize("command", ["check", f"launch slurm {RECIPE} --site"])
def test_yaml(capsys, tmp_path, command, words):
    (tmp_path / "a.yaml").write_text(YAML[words])
    assert words in refusal(capsys, *command.split(), tmp_path / "a.yaml")


@pytest.mark.parametrize("text", ["gpus-per-node: 4\ngpus_per_node: 8", "env: [A=1, A=2]"])
def test_a_site_file_sets_each_thing_once(capsys, tmp_path, text):
    (tmp_path / "a.yaml").write_text(text)
    assert "more than once" in refusal(capsys, "launch", "slurm", RECIPE, "--site", tmp_path / "a.yaml")


@pytest.mark.parametrize("command", ["fabric check", "fabric nodes", f"check {RECIPE} --hf-model", "report"])
@pytest.mark.parametrize("opening", ["[", '{"a":'])
def test_deep_json(capsys, tmp_path, command, opening):
    (tmp_path / "config.json").write_text(opening * 100_000)
    assert "config.json" in refusal(capsys, *command.split(), tmp_path / "config.json")


@pytest.mark.parametrize(
    "words",
    [
        *(f"{flag} {HUGE}" for flag in ("-ng", "-gb", "-sl", "-tp", "--proxy", "--first_k_dense_replace", "-gn")),
        *(f"{key}={HUGE}" for key in ("model.hidden_size", "optimizer.lr", "train.train_iters")),
        f"rng.seed={HUGE * 20}",
        f"model.moe_layer_freq={'[' * 900}{']' * 900}",
        *(f"{flag} {size}" for flag in ("-vp", "-pp", "-ep", "--num_layers") for size in (100_003, 10**15)),
        "-vp 1000",
    ],
    ids=lambda words: words[:30],
)
def test_large_values(capsys, words):
    assert "error" in refusal(capsys, "check", RECIPE, *words.split())


def test_a_name_like_an_interpolation_is_text(capsys):
    assert main(["show", RECIPE, "--json", "--save_dir", "/runs/${oops"]) == 0
    assert json.loads(capsys.readouterr().out)["config"]["checkpoint.save"] == "/runs/${oops"


@pytest.mark.parametrize("folder", ["file", "/proc"], ids=["under a file", "read-only even to root"])
@pytest.mark.parametrize("command", [f"plan {RECIPE} --html", f"run {RECIPE} --proxy local --out"])
def test_a_file_that_cannot_be_written(capsys, tmp_path, command, folder):
    (tmp_path / "file").touch()
    assert folder in refusal(capsys, *command.split(), tmp_path / folder / "made")
