"""`--hf-model`, against the models that Transformers builds from the same files."""

import json

import pytest
import torch
import transformers
from support.command_lines import DEEPSEEK, LLAMA, NANO, resolved

from perf_recipes import ConfigError
from perf_recipes.checks import check
from perf_recipes.config import parameter_count
from perf_recipes.resolve import hf_model

SMALL = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 1280, "num_attention_heads": 4}
GROUPED = {**SMALL, "num_hidden_layers": 3, "num_key_value_heads": 2, "head_dim": 32}
ROUTED = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
MODELS = {
    "llama": (LLAMA, {**GROUPED, "tie_word_embeddings": True}),
    "qwen3": (LLAMA, GROUPED),
    "qwen3_moe": (
        "qwen3_30b_a3b_pretrain_8gpu_b200_bf16",
        {**GROUPED, **ROUTED, "num_experts": 8, "mlp_only_layers": [0]},
    ),
    "qwen2": (LLAMA, {**GROUPED, "use_sliding_window": True, "max_window_layers": 1}),
    "mistral": (LLAMA, GROUPED),
    "mixtral": ("qwen3_30b_a3b_pretrain_16gpu_h100_bf16", {**GROUPED, "num_local_experts": 8}),
    "qwen3_next": (
        "qwen3_next_80b_a3b_pretrain_64gpu_b200_bf16",
        {**GROUPED, **ROUTED, "num_hidden_layers": 5, "num_experts": 32, "linear_num_key_heads": 8},
    ),
    "gpt_oss": ("gpt_oss_120b_pretrain_64gpu_b200_bf16", {**GROUPED, "num_local_experts": 8}),
    "deepseek_v3": (
        DEEPSEEK,
        {**SMALL, **ROUTED, "num_hidden_layers": 5, "num_key_value_heads": 4, "n_routed_experts": 64, "topk_group": 2},
    ),
    "deepseek_v4": (
        "deepseek_v4_pro_pretrain_256gpu_gb300_bf16 -pp 1",
        {
            "hidden_size": 256,
            "vocab_size": 1280,
            "num_hidden_layers": 5,
            "n_routed_experts": 64,
            "moe_intermediate_size": 256,
        },
    ),
    "nemotron_h": (
        NANO,
        {**SMALL, **ROUTED, "hybrid_override_pattern": "ME*-", "num_key_value_heads": 2, "mamba_num_heads": 8},
    ),
}


@pytest.mark.parametrize("kind", MODELS)
def test_the_parameters_are_those_of_transformers_and_the_tuning_stays(kind, tmp_path):
    recipe, sizes = MODELS[kind]
    theirs = transformers.AutoConfig.for_model(kind, **sizes)
    theirs.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(theirs)
    resolution = resolved(f"{recipe} --hf-model {tmp_path} model.mtp_num_layers=0")
    cfg, tuned = resolution.config, resolution.original
    assert parameter_count(cfg) == sum(parameter.numel() for parameter in model.parameters())
    assert check(resolution).errors == []
    assert (cfg.train, cfg.model.cuda_graph_impl) == (tuned.train, tuned.model.cuda_graph_impl)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("target", ["", "-g gb200 -c fp8_mx", "-g a100"])
def test_with_no_recipe_named_one_of_its_family_is_chosen(kind, target, tmp_path):
    wide = {"hidden_size": 1024, "intermediate_size": 1024, "head_dim": 128, "num_hidden_layers": 32}
    wide |= {"num_attention_heads": 8, "num_key_value_heads": 8, "moe_intermediate_size": 512, "vocab_size": 2560}
    sizes = (
        MODELS[kind][1]
        | wide
        | ({"mamba_num_heads": 64, "moe_shared_expert_intermediate_size": 512} if kind == "nemotron_h" else {})
    )
    if kind == "deepseek_v4":  # Its heads share one key, which an A100's unfused attention copies for each query.
        sizes |= {"num_key_value_heads": 1, "head_dim": 512, "index_topk": 64}
    transformers.AutoConfig.for_model(kind, **sizes).save_pretrained(tmp_path)
    resolution = resolved(f"--hf-model {tmp_path} {target}")
    assert [error.message for error in check(resolution, ask_megatron=False).errors] == []
    assert resolution.config.target.gpu == (target.split() or ["", "h100"])[1]
    assert f"takes the tuning of {resolution.config.target.recipe}" in resolution.notes[0]


@pytest.mark.parametrize(("layers", "hidden", "model"), [(16, 2048, "_8b_"), (80, 8192, "llama3_70b")])
def test_the_chosen_recipe_is_for_a_model_of_about_its_size(layers, hidden, model, tmp_path):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": hidden * 7 // 2}
    path = folder(tmp_path, **sizes, num_attention_heads=hidden // 128, num_key_value_heads=8, head_dim=128)
    assert model in resolved(f"--hf-model {path}").config.target.recipe


def folder(tmp_path, **changes):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **GROUPED, **changes}))
    return tmp_path


def test_older_rotary_keys_are_read_and_overrides_win(tmp_path):
    path = folder(tmp_path, rope_theta=5e5, rope_scaling={"rope_type": "llama3", "factor": 32.0})
    model = resolved(f"{LLAMA} --hf-model {path} --num_layers 7").config.model
    assert (model.rotary_base, model.rope_scaling, model.rope_scaling_factor, model.num_layers) == (5e5, True, 32, 7)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gemma3", "architectures": ["Gemma3ForCausalLM"]}, "Gemma3ForCausalLM .* not supported"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope scaling"),
        ({"attention_bias": True}, "attention_bias is not supported"),
        ({"hidden_size": "wide"}, "hidden_size must be a whole number"),
        ({"model_type": "qwen3_moe"}, "lacks 'num_experts'"),
        ({"model_type": "qwen3_moe", "num_experts": 8, **ROUTED}, "Choose a Qwen3 MoE recipe"),
    ],
)
def test_what_cannot_be_built_is_named(tmp_path, changes, cause):
    with pytest.raises(ConfigError, match=cause):
        resolved(f"{LLAMA} --hf-model {folder(tmp_path, **changes)}")


def test_offline_the_cache_answers_by_revision(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    hf_model._download.cache_clear()
    repository = tmp_path / "models--someone--small"
    (repository / "refs").mkdir(parents=True)
    for name, depth in (("main", 3), ("deeper", 9)):
        (repository / "refs" / name).write_text(commit := str(depth) * 40)
        (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
        folder(snapshot, num_hidden_layers=depth)
    assert resolved(f"{LLAMA} --hf-model someone/small").config.model.num_layers == 3
    assert resolved(f"{LLAMA} --hf-model someone/small --hf-revision deeper").config.model.num_layers == 9
    with pytest.raises(ConfigError, match="not in the cache"):
        resolved(f"{LLAMA} --hf-model someone/else")
