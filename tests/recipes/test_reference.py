"""Every recipe against the values that Megatron-Bridge's own functions returned."""

import functools
import json
from pathlib import Path

import pytest
from support.command_lines import resolved

from perf_recipes import config
from perf_recipes.catalog import list_recipes, load_recipe
from perf_recipes.config.spellings import ALIASES, REFUSED

ROOT = Path(__file__).parents[2]
REFERENCE = ROOT / ".." / "shared" / "reference"
needs_reference = pytest.mark.skipif(not REFERENCE.is_dir(), reason="the reference values are not here")
each_recipe = pytest.mark.parametrize("name", [recipe.name for recipe in list_recipes()])

_GUIDE = {
    "train.global_batch_size": 2048,
    "model.moe_flex_dispatcher_backend": "hybridep",
    "model.moe_use_grouped_tensor": False,
    "env_vars.NCCL_EP_HT_EM_PULL_PUSH": None,
    "env_vars.NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN": 64,
    "env_vars.NUM_OF_TOKENS_PER_CHUNK_COMBINE_API": 128,
    "env_vars.NVLINK_DOMAIN_SIZE": 72,
    "env_vars.USE_MNNVL": 1,
}
# For recipes whose names start so, our value where it is not upstream's. docs/recipes.md gives the reasons.
DEVIATIONS = {
    "deepseek_v3_pretrain_256gpu_gb300_bf16": _GUIDE,
    "deepseek_v3_pretrain_256gpu_vrnvl72_bf16": _GUIDE,
    "nemotron_3": {"ddp.data_parallel_sharding_strategy": "no_shard"},
    "nemotron_3_super": {"model.batch_p2p_comm": False, "scheduler.lr_wsd_decay_iters": 10},
    "nemotronh_56b": {
        "model.moe_aux_loss_coeff": 0.0,
        "model.moe_permute_fusion": False,
        "model.moe_router_dtype": None,
        "model.moe_router_enable_expert_bias": False,
        "model.moe_router_load_balancing_type": "aux_loss",
        "model.moe_router_score_function": "softmax",
        "model.moe_shared_expert_overlap": False,
    },
}


@functools.cache
def upstream():
    recipes = {}
    for path in (REFERENCE / "recipes").glob("*.json"):
        for model, entry in json.loads(path.read_text())["models"].items():
            for name, recipe in entry["recipes"].items():
                recipes[name.removesuffix("_config")] = recipe | {
                    "model": json.loads((REFERENCE / "models.json").read_text())["models"].get(model),
                    "values": entry["common"] | recipe["values"],
                    "env": entry["common_env"] | recipe["env"],
                    "resolved": entry["common_resolved"] | (recipe["resolved"] or {}),
                }
    return recipes


def deviations(name):
    return {key: value for start, table in DEVIATIONS.items() if name.startswith(start) for key, value in table.items()}


def as_we_spell_it(recipe):
    """Upstream's values, with one value for each fact: the one that wins there at start-up."""
    values, final = dict(recipe["values"]), recipe["resolved"]
    for key in list(values):
        if key in REFUSED or key == "comm_overlap.present" or (key.startswith("comm_overlap.") and values[key] is None):
            del values[key]  # Not a key here, or left for start-up to choose.
        elif ALIASES.get(key, "").startswith("mixed_precision.") and not key.startswith("mixed_precision."):
            del values[key]  # Overwritten from mixed_precision.
    for key in ("model.cuda_graph_impl", "model.cuda_graph_modules", "model.moe_flex_dispatcher_num_sms"):
        values[key] = final[key]
    values["model.cuda_graph_scope"] = final["model.cuda_graph_modules"]
    values["model.attention_backend"] = values["model.attention_backend"] or "auto"
    values["model.offload_modules"] = values["model.offload_modules"] or []
    if profile := values.get("comm_overlap.tp_comm_overlap_cfg"):
        profiles = json.loads((REFERENCE / "recipes" / "llama.json").read_text())["tp_overlap_profiles"]
        values["comm_overlap.tp_comm_overlap_cfg"] = {  # Less the switches that are off, as they are by default.
            name: {
                key: value for key, value in overlap.items() if key == "set_sm_margin" or value not in (False, [False])
            }
            for name, overlap in profiles[profile].items()
        }
    if values["model.vocab_size"] is None:
        values["model.vocab_size"] = recipe["values"].get("tokenizer.vocab_size") or recipe["model"]["vocab_size"]
    if values["model.moe_token_dispatcher_type"] != "flex":
        values["model.moe_flex_dispatcher_backend"] = None
    return values


@needs_reference
@each_recipe
def test_values(name):
    ours, expected = load_recipe(name), as_we_spell_it(upstream()[name])
    assert bool(ours.model.quant_recipe) == bool(expected.pop("model.quant_recipe", None))  # Upstream names a file.
    expected |= {key: value for key, value in deviations(name).items() if not key.startswith("env_vars.")}
    assert {key: ours.get(key) for key in expected} == expected
    assert (ours.target.gpu, ours.target.num_gpus) == (upstream()[name]["gpu"], upstream()[name]["num_gpus"])


@needs_reference
@each_recipe
def test_resolved_values_and_environment(name):
    recipe, cfg = upstream()[name], resolved(name).config
    expected = (
        recipe["resolved"] | {f"env_vars.{key}": value for key, value in recipe["env"].items()} | deviations(name)
    )
    ours = {key: cfg.get(key) for key in [*expected, *(f"env_vars.{key}" for key in cfg.env_vars)]}
    ours |= {  # Megatron-Core fills these in, where we leave them to it.
        "model.expert_tensor_parallel_size": config.expert_tensor_parallel_size(cfg),
        "model.hybrid_layer_pattern": config.full_hybrid_pattern(cfg) if cfg.model.is_hybrid_model else None,
        "model.recompute_modules": ["core_attn"]
        if cfg.model.recompute_modules is None
        else cfg.model.recompute_modules,
    }
    assert ours == expected
    batch_ratio = cfg.train.global_batch_size / recipe["values"]["train.global_batch_size"]
    assert config.data_parallel_size(cfg) == recipe["dp"]
    assert config.num_microbatches(cfg) == recipe["microbatches"] * batch_ratio
    if cfg.model.num_moe_experts:
        assert config.expert_data_parallel_size(cfg) == recipe["expert_dp"]


@needs_reference
@each_recipe
def test_counts(name):
    recipe, cfg = upstream()[name], load_recipe(name)
    model = recipe["model"]
    assert config.flops_per_token(cfg) == model.get("flops_per_token_true_mamba_width", recipe["flops_per_token"])
    assert cfg.model.hf_model_id == model["hf_id"]
    if not cfg.target.proxy:  # The published count is of the released model without MTP, with its routers' biases.
        cfg.model.update(mtp_num_layers=0, vocab_size=model["vocab_size"], tensor_model_parallel_size=1)
        biases = config.layers.decoder_symbols(cfg).count("E") * (cfg.model.num_moe_experts or 0)
        assert config.parameter_count(cfg) + biases == model["params"]["computed_total"]


@needs_reference
def test_the_named_recipes_are_at_their_documented_import_paths():
    named = {name: recipe["module"] for name, recipe in upstream().items() if recipe.get("seed")}
    assert len(named) == 31
    for name, module in named.items():
        function = getattr(__import__(f"perf_recipes.{module}", fromlist=["*"]), f"{name}_config")
        assert function().target.recipe == name


@needs_reference
def test_the_docs_list_every_upstream_key_that_is_left_out():
    docs = (ROOT / "docs/recipes.md").read_text()
    left_out = {key for recipe in list_recipes() for key in upstream()[recipe.name]["values"] if key in REFUSED}
    assert left_out
    assert [key for key in sorted(left_out) if key not in docs] == []


def test_the_docs_list_every_deviation():
    docs = (ROOT / "docs/recipes.md").read_text()
    assert [key for table in DEVIATIONS.values() for key in table if key.partition(".")[2] not in docs] == []
