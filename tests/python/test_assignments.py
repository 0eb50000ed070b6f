"""An assignment in Python means what the same override means."""

import copy
import pickle
import random

import pytest
from support import key_values
from support.command_lines import DEEPSEEK_MX, LLAMA_FSDP, LLAMA_PIPELINE, NANO, SUPER

from perf_recipes import ConfigError, check, load_config, load_recipe, resolve, tuning
from perf_recipes.config import SchedulerConfig, TrainingConfig
from perf_recipes.config.container import canonical_key
from perf_recipes.config.spellings import ALIASES, DTYPE_KEYS
from perf_recipes.llama.common import llama3_8b
from perf_recipes.resolve.overrides import parse_override

L8 = "llama3_8b_pretrain_8gpu_h100_bf16"
WITH_FOLLOWERS = """target.num_gpus train.train_iters train.micro_batch_size model.num_layers optimizer.lr
    model.tensor_model_parallel_size model.pipeline_model_parallel_size
    model.expert_model_parallel_size model.recompute_num_layers model.cuda_graph_impl
    ddp.use_megatron_fsdp optimizer.weight_decay"""
OTHERS = """target.gpu=h200 target.gpu=gb200 target.gpu=a100 target.backend=portable target.proxy=local
    mixed_precision=bf16 mixed_precision=fp8_cs mixed_precision=bf16_with_mxfp8_mixed
    env_vars.NCCL_NVLS_ENABLE=1 env_vars.CUDA_DEVICE_MAX_CONNECTIONS=null
    dataset.data_path=/data/web"""


def outcome(subject):
    try:
        resolution = resolve(subject, environ={})
    except ConfigError as error:
        return str(error)
    return resolution.config.flat(), sorted(resolution.typed), {one.key for one in resolution.adapted}


def assign(cfg, key, value, rng):
    """By attribute, in any spelling, or by key."""
    section, dot, name = key.partition(".")
    if not dot:
        setattr(cfg, key, value)
    elif section == "env_vars" and value is not None and value != cfg.env_vars.get(name):
        cfg.env_vars[name] = value
    elif section == "env_vars" or rng.random() < 0.2:
        cfg.set(key, value)
    else:
        spellings = [alias for alias, home in ALIASES.items() if home == key and alias not in DTYPE_KEYS]
        section, _, name = rng.choice([key, *spellings]).partition(".")
        setattr(getattr(cfg, section), name, value)


@pytest.mark.sweep(but=["llama3_8b", "deepseek", "nemotron_3_nano"])
@pytest.mark.parametrize("recipe", [L8, DEEPSEEK_MX, LLAMA_FSDP, LLAMA_PIPELINE, NANO, SUPER])
def test_assigning_and_overriding_resolve_to_the_same_config(recipe):
    rng, followed = random.Random(recipe), 0
    for _ in range(80):
        keys = {*rng.sample(WITH_FOLLOWERS.split(), rng.randint(0, 3)), *rng.sample(key_values.KEYS, rng.randint(1, 5))}
        words = [f"{key}={rng.choice(key_values.values(key))}" for key in sorted(keys)]
        if (other := rng.choice(OTHERS.split())).startswith(("target", "env", "dataset")) or not any(
            canonical_key(key).startswith("mixed_precision") for key in keys
        ):
            words.insert(0, other)
        cfg = load_recipe(recipe)
        for word in words:
            assign(cfg, *parse_override(word), rng)
        before = cfg.flat()
        found = outcome(cfg)
        assert found == outcome([recipe, *words]), words
        assert cfg.flat() == before
        followed += not isinstance(found, str) and bool(found[2])
    assert followed > 50


def longer():
    cfg = load_recipe(L8)
    cfg.train.train_iters = 10_000
    cfg.model.tensor_model_parallel_size = 2
    return cfg


def through_yaml(cfg, folder):
    cfg.to_yaml(folder / "edited.yaml")
    assert load_config(folder / "edited.yaml") == cfg
    return load_config(folder / "edited.yaml")


@pytest.mark.parametrize(
    "carry",
    [
        lambda cfg, _: cfg,
        lambda cfg, _: cfg.copy(),
        lambda cfg, _: copy.copy(cfg),
        lambda cfg, _: pickle.loads(pickle.dumps(cfg)),
        through_yaml,
    ],
)
def test_the_schedule_and_sequence_parallelism_follow_however_the_config_travelled(carry, tmp_path):
    cfg = resolve(carry(longer(), tmp_path)).config
    assert (cfg.scheduler.lr_decay_iters, cfg.model.sequence_parallel) == (10_000, True)


def test_assigning_the_value_that_it_had_keeps_it():
    cfg = longer()
    cfg.scheduler.lr_decay_iters = 50
    assert resolve(cfg).config.scheduler.lr_decay_iters == 50


def test_an_assignment_that_cannot_run_is_refused_and_not_replaced():
    cfg = load_recipe(L8)
    cfg.model.sequence_parallel = True
    assert [error.keys[0] for error in check(cfg).errors] == ["model.sequence_parallel"]
    with pytest.raises(ConfigError, match="sequence_parallel"):
        cfg.validate()


def test_a_list_that_is_changed_in_place_is_an_assignment():
    cfg = load_recipe(L8)
    cfg.dataset.paths.append("book.txt")
    assert outcome(cfg) == outcome([L8, "dataset.paths=[book.txt]"])


def test_a_new_section_keeps_what_it_was_given_and_its_defaults_follow():
    cfg = load_recipe(L8)
    cfg.train = TrainingConfig(train_iters=900, global_batch_size=32)
    cfg.scheduler = SchedulerConfig(lr_warmup_iters=7)
    words = ["train.train_iters=900", "train.global_batch_size=32", "scheduler.lr_warmup_iters=7"]
    assert outcome(cfg) == outcome([L8, *words])


def test_an_architecture_follows_too_and_a_helpers_batch_is_kept():
    cfg = tuning.vary(llama3_8b(), batch=64)
    cfg.train.train_iters, cfg.target.num_gpus = 300, 16
    found = resolve(cfg).config
    assert (found.scheduler.lr_decay_iters, found.train.global_batch_size) == (300, 64)


def test_a_resolved_config_resolves_to_itself_and_follows_further_edits():
    resolution = resolve(longer())
    assert resolve(resolution.config).config == resolution.config
    resolution.config.train.train_iters = 20_000
    for subject in (resolution, resolution.config):
        assert resolve(subject).config.scheduler.lr_decay_iters == 20_000


MINE = f"""
from perf_recipes import load_recipe, tuning

def longer():
    cfg = load_recipe("{L8}")
    cfg.train.train_iters = 10_000
    cfg.model.tensor_model_parallel_size = 2
    return cfg

def wider():
    cfg = longer()
    cfg.model.hidden_size, cfg.train.global_batch_size, cfg.scheduler.lr_warmup_iters = 8192, 64, 100
    return cfg

def impossible():
    cfg = load_recipe("{L8}")
    cfg.model.sequence_parallel = True
    return cfg

@tuning.recipe
def mine_pretrain_16gpu_b200_bf16_config():
    return wider()
"""


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    return lambda name, *words: resolve([f"{tmp_path / 'mine.py'}:{name}", *words], environ={})


@pytest.mark.parametrize("words", [[], ["-ms", "200"], ["-tp", "1"], ["-ng", "16"], ["--mode", "pretrain"]])
def test_a_recipe_file_is_its_assignments_as_flags(mine, words):
    found = mine("longer", *words).config
    found.target.recipe = L8
    assert found == resolve([L8, "-tp", "2", "-ms", "10000", *words], environ={}).config


def test_a_command_line_is_laid_over_a_recipe_file(mine):
    assert mine("wider", "-ng", "16").config.train.global_batch_size == 128
    small = mine("wider", "--proxy", "local").config
    assert small.model.hidden_size < 1024 and small.model.tensor_model_parallel_size == 1
    assert (small.scheduler.lr_warmup_iters, small.scheduler.lr_decay_iters) == (100, 10_000)
    own = mine("mine_pretrain_16gpu_b200_bf16")
    assert (own.config.train.global_batch_size, own.config.scheduler.lr_decay_iters) == (64, 10_000)
    assert check(own).warnings == []


@pytest.mark.parametrize("words", [[], ["-ms", "20"], ["-ng", "16"]])
def test_no_other_flag_makes_a_files_impossible_value_give_way(mine, words):
    assert [error.keys[0] for error in check(mine("impossible", *words)).errors] == ["model.sequence_parallel"]
