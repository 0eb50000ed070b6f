import subprocess
import sys
from pathlib import Path

import pytest
from support.command_lines import LLAMA, resolved

import perf_recipes
from perf_recipes import ConfigError
from perf_recipes.catalog import list_recipes, load_recipe
from perf_recipes.checks import check
from perf_recipes.deepseek.vrnvl72 import deepseek_v3
from perf_recipes.memory import estimate_memory
from perf_recipes.nemotronh.b200 import nemotronh
from perf_recipes.tuning import precision_of

# NVIDIA's values for these leave too little room, as docs/memory.md says.


def test_the_catalogue_is_whole_and_short():
    assert len(list_recipes()) == 376
    root = Path(perf_recipes.__file__).parent
    sources = [path for family in root.glob("*/common.py") for path in family.parent.rglob("*.py")]
    assert sum(len(path.read_text().splitlines()) for path in [*sources, root / "tuning.py"]) < 5000


@pytest.mark.parametrize("recipe", list_recipes(), ids=lambda recipe: recipe.name)
def test_every_recipe_is_what_its_name_says_and_passes_the_checks(recipe):
    cfg = load_recipe(recipe.name)
    assert (cfg.target.gpu, cfg.target.num_gpus, precision_of(cfg)) == (recipe.gpu, recipe.num_gpus, recipe.precision)
    findings = check(resolution := resolved(recipe.name))
    assert findings.errors == []
    assert [warning.rule for warning in findings.warnings] == ["memory"] * (not estimate_memory(resolution.config).fits)
    # Without sharding, quantized weights or narrow optimizer state, a model may no longer fit.
    assert {error.rule for error in check(resolved(f"{recipe.name} --backend portable")).errors} <= {"static-memory"}


def test_each_call_returns_a_fresh_config():
    first = load_recipe(LLAMA)
    first.env_vars["A"] = first.model.hidden_size = 1
    second = load_recipe(f"{LLAMA}_config")
    assert (second.model.hidden_size, second.env_vars) == (4096, {})


def test_nothing_up_to_checking_loads_torch_and_a_lookup_imports_only_its_family():
    program = f"""
import sys
from perf_recipes.catalog import list_recipes, load_recipe
load_recipe("{LLAMA}")
assert not {{"perf_recipes.deepseek", "omegaconf", "hydra"}} & set(sys.modules)
from perf_recipes.checks import check, summary
from perf_recipes.resolve import resolve
for recipe in list_recipes()[::10]:
    resolution = resolve([recipe.name, "model.qk_clip=false"])
    summary(resolution, check(resolution))
assert not {{"torch", "megatron", "numpy"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_four_gpu_proxies_differ_only_in_quantization():
    mx = resolved("deepseek_v3_pretrain_4gpu_vrnvl72_fp8mx_proxy").config.flat(aliases=False)
    fp4 = resolved("deepseek_v3_pretrain_4gpu_vrnvl72_nvfp4_proxy").config.flat(aliases=False)
    different = {key for key in mx | fp4 if mx.get(key) != fp4.get(key) and not key.startswith("mixed_precision.")}
    assert different == {
        "target.recipe",
        "env_vars.NVTE_USE_FAST_MATH",
        "env_vars.NVTE_DPA_FP8_RECIPE",
        "env_vars.NVTE_DPA_FP8_FORMAT",
    }
    assert mx["model.num_moe_experts"] // mx["model.expert_model_parallel_size"] == 256 // 32


def test_the_helpers_turn_a_parent_into_its_child():
    cfg = deepseek_v3.deepseek_v3_pretrain_256gpu_vrnvl72_nvfp4_config()
    deepseek_v3._apply_deepseek_v3_4gpu_vrnvl72_proxy(cfg)
    assert (cfg.model.num_layers, cfg.model.num_moe_experts, cfg.train.global_batch_size) == (13, 32, 128)
    cfg = nemotronh._apply_nemotron_3_5_lightning_defaults(nemotronh.nemotron_3_nano_pretrain_8gpu_b200_bf16_config())
    assert (cfg.model.mtp_num_layers, cfg.model.hf_model_revision) == (2, "b3caaabed0263651a17dc1f2d4ce97e794f76c44")


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("-m deepseek -s v3 -g vrnvl72 -ng 128", "deepseek_v3_pretrain_256gpu_vrnvl72_bf16"),
        ("-m deepseek -mr deepseek_v3 -g vr200 -ng 128", "deepseek_v3_pretrain_128gpu_vrnvl72_bf16"),
        ("-m deepseek -mr deepseek_v3 -g vrnvl72 -ng 512", "deepseek_v3_pretrain_256gpu_vrnvl72_bf16"),
        ("-mr deepseek_v3 -g vrnvl72 -c fp8_mx -cv proxy -ng 4", "deepseek_v3_pretrain_4gpu_vrnvl72_fp8mx_proxy"),
        ("-m llama3 -s 70b -g GB300 -c nvfp4", "llama3_70b_pretrain_64gpu_gb300_nvfp4"),
        ("--model_family_name llama -mr llama3_8b -g gb300 -cv v1", LLAMA),
        ("-m nemotronh -s 56b -g b200 -c fp8_cs", "nemotronh_56b_pretrain_64gpu_b200_fp8cs"),
        ("-m qwen3 -s 30b_a3b -g h100", "qwen3_30b_a3b_pretrain_16gpu_h100_bf16"),
        ("-m llama31 -s 405b -g gb200", "llama31_405b_pretrain_256gpu_gb200_bf16"),
        ("-m gpt_oss -s 120b -g b200 -c fp8_mx", "gpt_oss_120b_pretrain_64gpu_b200_fp8mx"),
        (f"--recipe {LLAMA}_config -g gb300 -c bf16", LLAMA),
    ],
)
def test_both_spellings_of_selection(flags, name):
    assert resolved(flags).config.target.recipe == name


def test_a_recipe_in_the_users_own_file(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text(
        "from perf_recipes.llama.common import llama3_8b\n"
        "def narrow():\n    cfg = llama3_8b()\n    cfg.model.hidden_size = 64\n    return cfg\n"
        "def forgetful():\n    llama3_8b()\n"
        "def sized(width):\n    pass\n"
    )
    cfg = resolved(f"{path}:narrow -g h100 -ng 16").config
    assert (cfg.model.hidden_size, cfg.target.recipe, cfg.target.gpus_per_node) == (64, "narrow", 8)
    assert cfg.env_vars["CUDA_DEVICE_MAX_CONNECTIONS"] == 8
    for suffix, cause in {
        "": "names no function",
        ":wide": "It defines: narrow, forgetful, sized",
        ":forgetful": "returned NoneType",
        ":sized": "has required arguments",
    }.items():
        with pytest.raises(ConfigError, match=cause):
            load_recipe(f"{path}{suffix}")
