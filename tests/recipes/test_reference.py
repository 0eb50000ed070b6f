"""Every recipe against the values that Megatron-Bridge's own functions returned."""

import functools
import importlib
import json
import re
from pathlib import Path

import pytest
from support.command_lines import resolved

from perf_recipes import config
from perf_recipes.catalog import list_recipes, load_recipe
from perf_recipes.config.layout import LAYOUT_KEY
from perf_recipes.config.spellings import ALIASES, DTYPE_KEYS, REFUSED
from perf_recipes.resolve.environment import variable_value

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
_NO_HYBRID_EP = {key: 1 if value is None else None for key, value in _GUIDE.items() if key.startswith("env_vars.")}
_ON_512 = {"model.tensor_model_parallel_size": 2, "model.context_parallel_size": 4, "model.sequence_parallel": True}
# For recipes whose names match, our value where it is not upstream's. docs/from-bridge.md gives the reasons.
DEVIATIONS = {
    "deepseek_v3_pretrain_256gpu_(gb300|vrnvl72)_bf16": _GUIDE,
    "deepseek.*partial_cg_dev": {
        "model.virtual_pipeline_model_parallel_size": 4,
        "model.sequence_parallel": False,
        "model.kv_channels": 64,
    },
    "deepseek_v3_pretrain_64gpu_h100_(bf16|fp8cs)": {
        "model.expert_model_parallel_size": 8,
        "optimizer.optimizer_cpu_offload": True,
        "optimizer.optimizer_offload_fraction": 1.0,
        "optimizer.overlap_param_gather_with_optimizer_step": False,
        "mixed_precision.fp8_param_gather": False,
    },
    "deepseek.*gb300_fp8mx_(fsdp|hsdp|mfsdpv2)": {
        "model.moe_router_dtype": None,
        "mixed_precision.reuse_grad_buf_for_mxfp8_param_ag": False,
        "ddp.align_param_gather": False,
    },
    "deepseek.*(256gpu_gb300_fp8mx_hsdp|fullcg)": {"env_vars.CUDNNFE_CLUSTER_OVERLAP_MARGIN": 0},
    "deepseek.*_b300_fp8mx_large_scale|qwen3_30b_a3b_pretrain_64gpu_b200_bf16": _NO_HYBRID_EP,
    "deepseek_v3.*_(gb200|b300)_(fp8mx|fp8mx_large_scale|nvfp4)|deepseek.*(fullcg|128gpu_gb300_fp8mx_hsdp)": {
        "env_vars.NVTE_ALLOW_NONDETERMINISTIC_ALGO": 1
    },
    "deepseek.*128gpu_gb300_fp8mx_hsdp": {"model.recompute_modules": ["layernorm", "mla_up_proj"]},
    "deepseek.*deterministic": {"env_vars.NVTE_CUTEDSL_FUSED_GROUPED_MLP": 0},
    ".*": {
        "model.masked_softmax_fusion": False,
        "model.persist_layer_norm": False,
        "optimizer.main_grads_dtype": "float32",
    },
    "deepseek_v4_flash_pretrain_128gpu_b200_fp8mx": _NO_HYBRID_EP,
    "deepseek_v4_pro.*bf16": {"model.moe_router_load_balancing_type": "none", "model.is_hybrid_model": True},
    "deepseek_v4_pro.*fp8mx.*": {
        "model.kv_channels": 512,
        "model.num_query_groups": 1,
        "model.ffn_hidden_size": 3072,
        "model.qk_head_dim": 128,
        "model.kv_lora_rank": 512,
        "model.moe_hybridep_routing_map_mode": "indices",
        "scheduler.lr_wsd_decay_style": "minus_sqrt",
    },
    "deepseek_v4_flash.*_b.00_.*": {"env_vars.NVTE_ALLOW_NONDETERMINISTIC_ALGO": 1},
    "deepseek_v4_flash.*_b200_.*": {"model.cuda_graph_modules": ["moe_router", "moe_preprocess"]},
    "deepseek_v4.*": {
        "model.use_fused_mhc": True,
        "model.mhc_norm_eps_inside_sqrt": False,
        "scheduler.lr_wsd_decay_iters": None,
    },
    "deepseek_v4_flash.*": {"optimizer.optimizer_offload_fraction": 0.0},
    "kimi.*": {"ddp.align_param_gather": False},
    "kimi.*(fp8cs|nvfp4)": {"mixed_precision.fp8_param_gather": False, "mixed_precision.fp4_param_gather": False},
    "llama.*": {"model.should_pad_vocab": False},
    "llama31_8b.*": {
        "rerun_state_machine.check_for_nan_in_loss": False,
        "model.overlap_p2p_comm": False,
        "model.microbatch_group_size_per_vp_stage": None,
        "model.wgrad_deferral_limit": 0,
    },
    "llama31_8b.*nvfp4": {
        "env_vars.NVTE_DPA_FP8_RECIPE": "Float8CurrentScaling",
        "model.tp_comm_bootstrap_backend": "nccl",
    },
    "llama31_8b.*nvfp4|llama3_8b_pretrain_8gpu_gb200_nvfp4": {"env_vars.NVTE_DPA_FP8_FORMAT": "HYBRID"},
    "llama31_8b_pretrain_512.*": _ON_512,
    "llama31_405b_pretrain_256gpu_b300.*": {"env_vars.NCCL_IGNORE_CPU_AFFINITY": 1},
    "qwen.*_dev": {"model.moe_router_dtype": "fp32", "model.yarn_original_max_position_embeddings": None},
    "qwen3_30b_a3b_pretrain_16gpu_gb200_fp8mx_partial_cg_dev": {
        "model.cuda_graph_modules": ["attn", "moe_router", "moe_preprocess"]
    },
    "qwen.*deepep_dev": {"model.moe_flex_dispatcher_num_sms": 20},
    "gpt_oss_20b(?!_pretrain_8gpu_vrnvl72_fp8mx).*": {"scheduler.lr_decay_iters": 1_200_000},
    "gpt_oss_20b_pretrain_(8|72)gpu_gb.00_fp8mx": {"env_vars.NVTE_CUTEDSL_FUSED_GROUPED_MLP": 1},
    "gpt_oss_20b_pretrain_8gpu_vrnvl72_nvfp4": {"env_vars.NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN": 2},
    "nemotron_3_(super|ultra).*": {"scheduler.lr_wsd_decay_iters": 10},
    "nemotron_3_ultra_pretrain_256gpu_(gb.00|vrnvl72)_fp8mx.*": {"model.moe_dispatch_fwd_dtype": "bf16"},
    "nemotron_3_ultra.*gb200_fp8mx_deterministic": {"model.moe_combine_bwd_dtype": "bf16"},
    "nemotronh_56b_pretrain_256gpu_gb300_bf16": {"train.global_batch_size": 768},
    "nemotronh_56b.*": {
        "model.moe_aux_loss_coeff": 0.0,
        "model.moe_permute_fusion": False,
        "model.moe_router_dtype": None,
        "model.moe_router_enable_expert_bias": False,
        "model.moe_router_load_balancing_type": "aux_loss",
        "model.moe_router_score_function": "softmax",
        "model.moe_shared_expert_overlap": False,
    },
}
# Settings of a feature that upstream leaves off: when, and the defaults that they keep here.
IDLE = [
    (
        lambda v: not v["ddp.use_megatron_fsdp"],
        {"ddp.data_parallel_sharding_strategy": "no_shard", "ddp.fsdp_double_buffer": False},
    ),
    (lambda v: v.get("model.pipeline_model_parallel_size", 1) == 1, {"model.batch_p2p_comm": False}),
    (lambda v: not v["model.cpu_offloading"], {"model.cpu_offloading_num_layers": 0}),
    (lambda v: not v["model.recompute_granularity"], {"model.recompute_modules": None}),
    (
        lambda v: v.get("model.moe_token_dispatcher_type") != "flex",
        {"model.moe_flex_dispatcher_backend": None, "model.moe_flex_dispatcher_num_sms": None},
    ),
    (
        lambda v: True,
        {"model.autocast_dtype": None, "tokenizer.tokenizer_type": None, "tokenizer.tokenizer_model": None},
    ),
]


@functools.cache
def upstream():
    recipes, models = {}, json.loads((REFERENCE / "models.json").read_text())["models"]
    for path in (REFERENCE / "recipes").glob("*.json"):
        for model, entry in json.loads(path.read_text())["models"].items():
            for name, recipe in entry["recipes"].items():
                recipes[name.removesuffix("_config")] = recipe | {
                    "model": models.get(model),
                    "values": entry["common"] | recipe["values"],
                    "env": entry["common_env"] | recipe["env"],
                    "resolved": {} if recipe["resolved"] is None else entry["common_resolved"] | recipe["resolved"],
                }
    return recipes


def deviations(name):
    tables = [table for applies, table in IDLE if applies(upstream()[name]["values"])]
    tables += [table for pattern, table in DEVIATIONS.items() if re.fullmatch(pattern, name)]
    return {key: value for table in tables for key, value in table.items()}


def one_spelling(values):
    """One value for each fact: the one that wins upstream at start-up, where the precision and overlap sections do."""
    ordered = sorted(values.items(), key=lambda item: item[0].startswith(("comm_overlap.", "mixed_precision.")))
    return {
        ALIASES.get(key, key): value
        for key, value in ordered
        if key not in (*REFUSED, *DTYPE_KEYS, "comm_overlap.present", "dataset.seq_length")
        and key not in ("train.eval_iters", "checkpoint.ckpt_format")  # Idle: no recipe evaluates or saves.
        and not key.endswith(("num_sms", "graph_modules", "graph_scope"))
        and not (key.startswith("comm_overlap.") and value is None)
    }


def as_we_spell_it(recipe):
    """What upstream's function returned, less what its start-up decides."""
    raw, values = recipe["values"], one_spelling(recipe["values"])
    if not recipe["resolved"]:  # It cannot start upstream, so nothing has settled these.
        whole_step = raw["model.cuda_graph_scope"] == ["full_iteration"]
        whole_step |= raw["model.cuda_graph_modules"] == "full_iteration"
        values["model.cuda_graph_impl"] = "full_iteration" if whole_step else raw["model.cuda_graph_impl"]
        values["model.cuda_graph_modules"] = [] if whole_step else raw["model.cuda_graph_scope"] or []
        values["model.moe_flex_dispatcher_num_sms"] = raw.get("model.moe_hybridep_num_sms")
    for key in {ALIASES.get(key, key) for key in recipe["resolved"]} - {"model.recompute_modules"}:
        values.pop(key, None)
    values["model.attention_backend"] = values.get("model.attention_backend") or "auto"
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
        values["model.vocab_size"] = raw.get("tokenizer.vocab_size") or recipe["model"]["vocab_size"]
    if (pattern := raw.get("model.hybrid_layer_pattern")) and values[LAYOUT_KEY]:  # It says the same twice.
        stages = config.parse_layout(values.pop(LAYOUT_KEY))
        assert [stage.count("t") for stage in stages] == list(map(len, pattern.split("|")))
    elif layout := values[LAYOUT_KEY]:
        values[LAYOUT_KEY] = layout.replace("tttt", "t*4")
    return values


@needs_reference
@each_recipe
def test_values(name):
    ours, expected = load_recipe(name), as_we_spell_it(upstream()[name])
    assert bool(ours.model.quant_recipe) == bool(expected.pop("model.quant_recipe", None))  # Upstream names a file.
    if ratios := expected.pop("model.csa_compress_ratios", None):
        assert config.layers.compress_ratios(ours) == ratios
    expected |= {key: value for key, value in deviations(name).items() if not key.startswith("env_vars.")}
    assert {key: ours.get(key) for key in expected} == expected
    assert (ours.target.gpu, ours.target.num_gpus) == (upstream()[name]["gpu"], upstream()[name]["num_gpus"])


@needs_reference
@each_recipe
def test_resolved_values_and_environment(name):
    recipe, cfg = upstream()[name], resolved(name).config
    expected = {ALIASES.get(key, key): value for key, value in recipe["resolved"].items()}
    expected |= {f"env_vars.{key}": variable_value(str(value)) for key, value in recipe["env"].items()}
    expected |= deviations(name)
    ours = {key: cfg.get(key) for key in [*expected, *(f"env_vars.{key}" for key in cfg.env_vars)]}
    if recipe["resolved"]:  # Megatron-Core fills these in, where we leave them to it.
        ours["model.expert_tensor_parallel_size"] = config.expert_tensor_parallel_size(cfg)
        ours["model.hybrid_layer_pattern"] = config.full_hybrid_pattern(cfg) if cfg.model.is_hybrid_model else None
        if cfg.model.recompute_granularity and cfg.model.recompute_modules is None:
            ours["model.recompute_modules"] = ["core_attn"]
    assert ours == expected
    if not any(issue.startswith("fatal") for issue in recipe.get("issues", [])):
        batch_ratio = cfg.train.global_batch_size / recipe["values"]["train.global_batch_size"]
        assert config.data_parallel_size(cfg) == recipe["dp"]
        assert config.num_microbatches(cfg) == recipe["microbatches"] * batch_ratio
        if cfg.model.num_moe_experts:
            assert config.expert_data_parallel_size(cfg) == recipe["expert_dp"]


@needs_reference
@each_recipe
def test_counts(name):
    recipe, cfg = upstream()[name], load_recipe(name)
    model = recipe["model"] or {}
    assert config.flops_per_token(cfg) == model.get("flops_per_token_true_mamba_width", recipe["flops_per_token"])
    if not model:  # Its count is held to Transformers', in tests/parity.
        return
    assert cfg.model.hf_model_id == model["hf_id"]
    if not cfg.target.proxy:  # The published count is of the released model without MTP, with its routers' biases.
        cfg.model.update(
            mtp_num_layers=0,
            vocab_size=model["vocab_size"],
            make_vocab_size_divisible_by=1,
            tensor_model_parallel_size=1,
        )
        experts = cfg.model.moe_router_enable_expert_bias and cfg.model.num_moe_experts
        biases = config.layers.decoder_symbols(cfg).count("E") * experts
        assert config.parameter_count(cfg) + biases == model["params"]["computed_total"]


@needs_reference
def test_every_recipe_is_at_upstreams_import_path():
    assert {name for name, recipe in upstream().items() if recipe.get("seed")} <= {r.name for r in list_recipes()}
    for recipe in list_recipes():
        module = importlib.import_module(f"perf_recipes.{upstream()[recipe.name]['module']}")
        assert getattr(module, f"{recipe.name}_config")().target.recipe == recipe.name


@needs_reference
def test_the_docs_list_every_upstream_key_that_is_left_out():
    docs = (ROOT / "docs/from-bridge.md").read_text()
    left_out = {key for recipe in list_recipes() for key in upstream()[recipe.name]["values"] if key in REFUSED}
    assert left_out
    assert [key for key in sorted(left_out) if key not in docs] == []


def test_the_docs_list_every_deviation():
    docs = (ROOT / "docs/from-bridge.md").read_text()
    assert [
        key
        for table in [*DEVIATIONS.values(), *dict(IDLE).values()]
        for key in table
        if key.partition(".")[2] not in docs
    ] == []
