"""`-g` and `-c` on a recipe that was tuned for something else."""

import random

import pytest

from perf_recipes import ConfigError, check, list_recipes, plan, resolve
from perf_recipes.config import GPUS
from perf_recipes.tuning import precision_of

OFFERED = {"Ampere": ["bf16"], "Hopper": ["bf16", "fp8cs", "fp8ds"]}
L8 = "llama3_8b_pretrain_8gpu_h100_bf16"


@pytest.mark.parametrize("gpu", GPUS)
def test_any_recipe_goes_to_any_gpu_where_only_memory_and_racks_can_stop_it(gpu):
    rng = random.Random(gpu)
    for recipe in rng.sample(list_recipes(), 25):
        precision = rng.choice(OFFERED.get(GPUS[gpu].architecture, ["bf16", "fp8cs", "fp8mx", "nvfp4"]))
        resolution = resolve([recipe.name, "-g", gpu, "-c", precision], environ={})
        assert (resolution.config.target.gpu, precision_of(resolution.config)) == (gpu, precision)
        found = check(resolution, ask_megatron=False)
        assert [one.message for one in found.errors if "memory" not in one.rule] == [], (recipe.name, precision)
        is_own = (gpu, precision) == (recipe.gpu, recipe.precision)
        assert sum("nobody tuned" in warning.message for warning in found.warnings) == (not is_own)


def test_a_plan_is_for_the_new_gpu_and_says_that_it_is_untuned():
    on = {gpu: plan([L8, "-g", gpu]) for gpu in ("h100", "h200", "a100")}
    assert on["h200"].headroom_gib > on["h100"].headroom_gib + 50 and on["a100"].step_s > 2 * on["h100"].step_s
    assert "nobody tuned it for h200" in " ".join(on["h200"].warnings)


def test_a_precision_that_the_gpu_lacks_is_refused_with_the_flag_that_mends_it():
    with pytest.raises(ConfigError, match="give -c bf16"):
        check(["llama3_8b_pretrain_8gpu_h100_fp8cs", "-g", "a100"]).raise_errors()
