import os

import pytest
from support.command_lines import DEEPSEEK, LLAMA, resolved

from perf_recipes import ConfigError, config
from perf_recipes.catalog import list_recipes
from perf_recipes.checks import check

SHAPES = ("hidden_size", "ffn_hidden_size", "moe_ffn_hidden_size", "num_attention_heads", "seq_length", "vocab_size")


@pytest.mark.parametrize("precision", ["fp8mx", "nvfp4"])
@pytest.mark.parametrize(("gpus", "batch", "microbatches"), [(4, 128, 32), (64, 4096, 64)])
def test_it_reproduces_the_hand_made_proxies(precision, gpus, batch, microbatches):
    parent = f"deepseek_v3_pretrain_256gpu_vrnvl72_{precision}"
    made = resolved(f"{parent} --proxy {gpus} --num_layers 13 -gb {batch}").config
    by_hand = resolved(f"deepseek_v3_pretrain_{gpus}gpu_vrnvl72_{precision}_proxy").config
    kernels = ("moe_flex_dispatcher_backend", "moe_use_grouped_tensor", "fp8_output_proj", "mla_down_proj_fusion")
    ours, theirs = made.flat(aliases=False), by_hand.flat(aliases=False)
    different = {key for key in ours if not key.startswith("env_vars.") and ours[key] != theirs.get(key)}
    assert different <= {"target.recipe", *(f"model.{name}" for name in kernels)}
    assert config.num_microbatches(made) == microbatches
    assert all(getattr(made.model, name) == getattr(resolved(parent).config.model, name) for name in kernels)


@pytest.mark.parametrize("gpus", [4, 8, 64])
def test_every_recipe_shrinks_and_keeps_each_ranks_work(gpus):
    # `make test-proxies` takes every recipe at every size.
    for recipe in list_recipes()[:: 1 if os.environ.get("ALL_PROXIES") else {4: 2, 8: 5, 64: 3}[gpus]]:
        resolution = resolved(f"{recipe.name} --proxy {gpus}")
        proxy, parent = resolution.config, resolution.original
        assert check(resolution).errors == [], recipe.name
        assert proxy.target.num_gpus == gpus
        assert [getattr(proxy.model, name) for name in SHAPES] == [getattr(parent.model, name) for name in SHAPES]
        work = [
            (
                (cfg.model.num_moe_experts or 1) // cfg.model.expert_model_parallel_size,
                cfg.train.micro_batch_size,
                config.num_microbatches(cfg),
                set(config.layers.decoder_symbols(cfg)),
            )
            for cfg in (proxy, parent)
        ]
        assert work[0] == work[1], recipe.name


def test_the_note_says_what_is_lost():
    (note,) = resolved(f"{DEEPSEEK} --proxy 8").notes
    assert all(words in note for words in ("pipeline", "among 64 ranks (it has 8)", "256 experts", "61 layers"))


@pytest.mark.parametrize("words", ["--proxy 0", "--proxy four", "--proxy 4 -ng 8"])
def test_a_bad_count_is_refused(words):
    with pytest.raises(ConfigError, match="--proxy"):
        resolved(f"{LLAMA} {words}")
