"""What the config works out without torch, against what Megatron-Core really does."""

import random
import runpy
from pathlib import Path

import pytest
from megatron.core.transformer.pipeline_parallel_layer_layout import PipelineParallelLayerLayout
from support import runs, tiny

from perf_recipes import ConfigError
from perf_recipes.config import balanced_layout, megatron_fields, parameter_count, parse_layout
from perf_recipes.config.spellings import ALIASES

SYMBOLS = {"embedding": "E", "decoder": "t", "mtp": "m", "loss": "L"}


def test_the_field_table_is_current():
    generator = runpy.run_path(str(Path(__file__).parents[2] / "scripts/generate_megatron_fields.py"))
    fresh = {}
    exec(generator["table_source"](), fresh)
    assert fresh["FIELDS"] == megatron_fields.FIELDS, "run scripts/generate_megatron_fields.py"
    assert fresh["LATENT_ATTENTION_ONLY"] == megatron_fields.LATENT_ATTENTION_ONLY


def test_every_key_of_a_megatron_section_reaches_megatron_or_the_runtime():
    sections = ("model.", "ddp.", "optimizer.")
    keys = {key for key in tiny.llama().flat() if key.startswith(sections)}
    assert keys - set(megatron_fields.FIELDS) - set(ALIASES) == {
        f"model.{name}"
        for name in (
            *("hf_model_id", "hf_model_revision", "seq_length", "vocab_size", "make_vocab_size_divisible_by"),
            *("share_embeddings_and_output_weights", "position_embedding_type", "rope_scaling", "rope_scaling_factor"),
            *("hybrid_layer_pattern", "quant_recipe", "should_pad_vocab", "max_position_embeddings"),
            *(
                "yarn_rotary_scaling_factor",
                "yarn_original_max_position_embeddings",
                "yarn_beta_fast",
                "yarn_beta_slow",
            ),
            *("yarn_mscale", "yarn_mscale_all_dim", "yarn_correction_range_round_to_int"),
        )
    }


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("llama", {"share_embeddings_and_output_weights": True, "qk_layernorm": True, "vocab_size": 300}),
        ("llama", {"add_bias_linear": True, "gated_linear_unit": False, "mtp_num_layers": 1}),
        ("deepseek", {}),
        ("deepseek", {"q_lora_rank": None, "qk_layernorm": False, "mtp_num_layers": 2, "moe_layer_freq": 2}),
        ("hybrid", {}),
        ("hybrid", {"mtp_use_repeated_layer": False, "moe_latent_size": None, "mamba_num_heads": None}),
    ],
)
def test_the_parameter_count_is_that_of_the_built_model(family, changes):
    cfg = tiny.FAMILIES[family]()
    cfg.model.update(**changes)
    with runs.trainer(cfg) as trainer:
        assert parameter_count(cfg) == sum(p.numel() for chunk in trainer.model for p in chunk.parameters())


@pytest.mark.parametrize("layout", ["Et*4|(t*4|)*14tmL", "Ettt|(tt|)*29,m|L", "E(|t)*3||L", "Et*0t|*2(t*2|t)*2L"])
def test_layouts_are_read_as_megatron_reads_them(layout):
    theirs = PipelineParallelLayerLayout.parse_str_to_list(layout)
    assert parse_layout(layout) == ["".join(SYMBOLS[layer.name] for layer in stage) for stage in theirs]


@pytest.mark.parametrize(
    "layout", ["t*999999999", "(t*9999)*9999", "t*" + "9" * 5000, "Ex", "E(tt)L", "((t)*2)*2", "t*"]
)
def test_a_huge_or_malformed_layout_is_refused(layout):
    with pytest.raises(ConfigError, match="pipeline_model_parallel_layout"):
        parse_layout(layout)


def test_balanced_layouts_are_valid_and_even():
    rng = random.Random(0)
    for _ in range(200):
        ranks, chunks, mtp = rng.choice([2, 3, 4, 8]), rng.randint(1, 4), rng.randint(0, 2)
        layers = rng.randint(ranks * chunks - 1, 130)
        layout = balanced_layout(layers, mtp, ranks * chunks)
        theirs = PipelineParallelLayerLayout(layout, ranks)
        theirs.validate_layer_layout(layers, mtp)
        assert theirs.virtual_pipeline_model_parallel_size == chunks
        loads = [len(stage) for stage in parse_layout(layout)]
        assert max(loads) <= max(min(loads) + 1, mtp + 2)
