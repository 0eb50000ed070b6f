"""Each main function imports from the package without torch, takes a config, and leaves it alone."""

import sys

import pytest
import yaml
from support.commands import run

import perf_recipes
from perf_recipes import Site, check, launch, load_config, load_recipe, plan, resolve, tune
from perf_recipes.launch.job import prepare
from perf_recipes.resolve import apply_overrides, derive
from perf_recipes.resolve.origin import why
from perf_recipes.runtime import choose_backend

L8 = "llama3_8b_pretrain_8gpu_h100_bf16"
WORDS = [L8, "-ms", "10000", "-tp", "2"]
SITE = Site(account="a", partition="p")


@pytest.fixture
def cfg():
    cfg = load_recipe(L8)
    cfg.train.train_iters = 10_000
    cfg.model.tensor_model_parallel_size = 2
    before = cfg.to_yaml()
    yield cfg
    assert cfg.to_yaml() == before


def test_nothing_in_the_package_loads_torch():
    code = "import sys; from perf_recipes import *; from perf_recipes.llama import *; sys.exit('torch' in sys.modules)"
    assert run(sys.executable, "-c", code).returncode == 0


def test_a_name_that_is_also_a_module_serves_as_both():
    import perf_recipes.plan

    assert plan is perf_recipes.plan is sys.modules["perf_recipes.plan"]
    assert plan(L8).step_s == plan.plan(L8).step_s


@pytest.mark.parametrize(
    "function",
    [
        lambda subject: check(subject),
        lambda subject: plan(subject).to_json(),
        lambda subject: [one.overrides for one in tune(subject, top=2)],
        lambda subject: why(subject, "scheduler.lr_decay_iters"),
    ],
)
def test_a_config_gives_what_its_command_line_does(cfg, function):
    assert function(cfg) == function(WORDS) == function(resolve(WORDS))


def test_the_stages_take_a_config(cfg):
    assert derive(cfg).config == resolve(WORDS).config
    assert derive(apply_overrides(cfg, ["optimizer.lr=1e-3"])).config == resolve([cfg, "--lr", "1e-3"]).config
    assert choose_backend(cfg).config.target.backend is not None


def test_a_launched_config_is_what_the_ranks_resolve(cfg, tmp_path):
    job = prepare([cfg, "--out", "/scratch/run", "-gb", "64"], SITE)
    (tmp_path / "recipe.yaml").write_text(job.recipe_file.text)
    on_cluster = resolve([tmp_path / "recipe.yaml", *job.words], environ={}).config
    assert on_cluster == resolve([*WORDS, "-gb", "64", "--backend", "nvidia"], environ={}).config
    assert job.out == "/scratch/run" and load_config(tmp_path / "recipe.yaml").model.sequence_parallel


@pytest.mark.parametrize("launcher", ["slurm", "workloadrun", "trainjob"])
def test_each_launcher_takes_a_config(cfg, launcher):
    job = launch(launcher, cfg, SITE)
    assert job.resolution.config.scheduler.lr_decay_iters == 10_000 and "lr_decay_iters: 10000" in job.text
    assert launcher == "slurm" or list(yaml.safe_load_all(job.text))


def test_a_partial_file_travels_with_the_job(tmp_path):
    (tmp_path / "part.yaml").write_text("train:\n  train_iters: 777\n")
    text = perf_recipes.launch("slurm", [L8, "--config-file", tmp_path / "part.yaml"], SITE).text
    assert "lr_decay_iters: 777" in text and "part.yaml" not in text
