import pytest
from support.command_lines import DEEPSEEK, resolved

from perf_recipes import ConfigError
from perf_recipes.catalog import load_recipe
from perf_recipes.config import load_config, padded_vocab_size, save_config, to_yaml

RECIPE = "nemotron_3_super_pretrain_64gpu_b200_nvfp4"


def test_a_config_loads_back_equal(tmp_path):
    cfg = load_recipe(RECIPE)
    cfg.set("optimizer.grad_norm_skip_threshold", float("inf"))
    cfg.env_vars.update(A="on", B="1e-5", C="${HOME}", D="010", E="", F="???")
    cfg.dataset.paths = ["données.txt"]
    save_config(cfg, tmp_path / "config.yaml")
    assert load_config(tmp_path / "config.yaml") == cfg


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_by_windows_loads_the_same(tmp_path, encoding):
    cfg = load_recipe(DEEPSEEK)
    (tmp_path / "c.yaml").write_bytes(to_yaml(cfg).replace("\n", "\r\n").encode(encoding))
    assert load_config(tmp_path / "c.yaml") == cfg


@pytest.mark.parametrize(
    "line",
    [
        f"{DEEPSEEK} -ng 64 -pp 1 -ms 5",
        f"{DEEPSEEK} optimizer.use_precision_aware_optimizer=false env_vars.NCCL_NVLS_ENABLE=1",
        f"{RECIPE} --proxy local --nproc 4",
    ],
)
def test_a_resolved_config_resolves_to_itself(tmp_path, line):
    cfg = resolved(line).config
    save_config(cfg, tmp_path / "config.yaml")
    again = resolved(str(tmp_path / "config.yaml"))
    assert again.adapted == []
    assert again.config == cfg


def test_the_environment_of_a_saved_config_still_follows_the_layout(tmp_path):
    save_config(resolved(DEEPSEEK).config, tmp_path / "config.yaml")
    assert resolved(f"{tmp_path}/config.yaml -ep 32").config.env_vars["NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN"] == 32


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda text: text.replace("version: 1", "version: 2"), "format version 2"),
        (lambda text: text.replace("version: 1\n", ""), "no version line"),
        (lambda text: text.replace("  hidden_size:", "  hiden_size:"), r"Did you mean model\.hidden_size"),
        (lambda text: text.replace("seq_length: 4096", "seq_length: long"), "model.seq_length must be a whole number"),
        (lambda text: text.replace("dataset:\n", "dataset:\n  seq_length: 8\n"), "one setting, and disagree"),
        (lambda text: text.replace("train:\n", "train:\n  train_iters: 3\n"), "duplicate key"),
        (lambda text: text.replace("\n  num_layers", "\n\tnum_layers"), "not valid YAML"),
        (lambda text: text[: text.index("train:")], "cut short"),
        (lambda text: "", "contains no config sections"),
        (lambda text: "17", "contains no config sections"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(tmp_path, edit, cause):
    (tmp_path / "c.yaml").write_text(edit(to_yaml(load_recipe(DEEPSEEK))))
    with pytest.raises(ConfigError, match=cause):
        load_config(tmp_path / "c.yaml")


def test_a_file_of_the_first_release_keeps_its_tokens_and_its_padding(tmp_path):
    text = to_yaml(resolved("llama3_70b_pretrain_64gpu_h100_fp8cs").config)
    added = ("mock_tokens", "should_pad_vocab", "timing_log_level")
    (tmp_path / "c.yaml").write_text(
        "\n".join(line for line in text.splitlines() if not line.strip().startswith(added))
    )
    cfg = resolved(str(tmp_path / "c.yaml")).config
    assert (cfg.dataset.mock_tokens, padded_vocab_size(cfg)) == ("uniform", 128512)
