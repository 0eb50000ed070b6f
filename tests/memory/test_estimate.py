"""The model against formulas from the literature, and what must hold of any config."""

import random
import subprocess
import sys

import pytest
from support.command_lines import DEEPSEEK_MX, LLAMA, resolved

from perf_recipes import ConfigContainer
from perf_recipes.catalog import list_recipes, load_recipe
from perf_recipes.config import parameter_count
from perf_recipes.memory import estimate_memory, state_gib

GIB = 2**30
S, B, H, A, T = 2048, 4, 6144, 64, 8


def gpt(layers, **model):
    """The 22B model of Korthikanti et al., "Reducing Activation Recomputation in Large Transformer Models"."""
    cfg = ConfigContainer()
    cfg.target.num_gpus = T
    cfg.train.update(micro_batch_size=B, global_batch_size=B)
    cfg.model.update(num_layers=layers, seq_length=S, hidden_size=H, ffn_hidden_size=4 * H, kv_channels=H // A)
    cfg.model.update(num_attention_heads=A, num_query_groups=A, tensor_model_parallel_size=T, gated_linear_unit=False)
    cfg.model.update(hidden_dropout=0.1, attention_dropout=0.1, attention_backend="unfused", **model)
    return cfg


@pytest.mark.parametrize(
    ("settings", "per_layer"),
    [
        ({}, 10 + 24 / T + 5 * A * S / (H * T)),
        ({"sequence_parallel": True}, 34 / T + 5 * A * S / (H * T)),
        ({"recompute_granularity": "selective"}, 10 + 24 / T),
        ({"sequence_parallel": True, "recompute_granularity": "selective"}, 34 / T),
        ({"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}, 2),
    ],
)
def test_a_layer_keeps_what_table_2_of_that_paper_says(settings, per_layer):
    shallow, deep = (estimate_memory(gpt(layers, **settings)).ranks[0].activations_gib for layers in (8, 9))
    assert (deep - shallow) * GIB == pytest.approx(S * B * H * per_layer)


@pytest.mark.parametrize(
    ("words", "each"),
    [  # The first three are the table in Megatron-Core's guide to the distributed optimizer.
        ("ddp.grad_reduce_in_fp32=true optimizer.use_distributed_optimizer=false", 18),
        ("ddp.grad_reduce_in_fp32=true", 6 + 12 / 8),
        ("mixed_precision.bf16=false", 8 + 8 / 8),
        ("ddp.use_megatron_fsdp=true", 16 / 8),
    ],
)
def test_the_state_of_a_parameter(words, each):
    cfg = resolved(f"{LLAMA} optimizer.use_precision_aware_optimizer=false {words}").config
    assert state_gib(cfg) * GIB == pytest.approx(each * parameter_count(cfg))


def test_the_ranks_hold_every_parameter_of_each_model_once():
    for name in {recipe.model: recipe.name for recipe in list_recipes(precision="bf16")}.values():
        cfg = resolved(
            f"{name} -ng 8 -tp 1 -cp 1 -ep 1 -pp 4 ddp.use_megatron_fsdp=false model.mtp_num_layers=0"
        ).config
        weights = sum(rank.weights_gib for rank in estimate_memory(cfg).ranks)
        assert weights * GIB == pytest.approx(2 * parameter_count(cfg)), name


def test_parts_add_up_and_more_tokens_never_take_less_while_recompute_never_keeps_more():
    for recipe in random.Random(0).sample(list_recipes(), 60):
        cfg = load_recipe(recipe.name)
        cfg.model.fine_grained_activation_offloading = False  # It moves only tensors above a size.
        before = estimate_memory(cfg).ranks
        assert len(before) == cfg.model.pipeline_model_parallel_size
        for rank in before:
            parts = [rank.weights_gib, rank.gradients_gib, rank.activations_gib, rank.buffers_gib]
            assert min(parts) > 0 and rank.allocated_gib < rank.reserved_gib
            assert sum(parts) + rank.optimizer_gib == pytest.approx(rank.allocated_gib)
        cfg.model.seq_length *= 2
        longer = estimate_memory(cfg).ranks
        assert all(new.allocated_gib >= old.allocated_gib for new, old in zip(longer, before, strict=True))
        cfg.model.update(recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1)
        redone = estimate_memory(cfg).ranks
        assert all(new.activations_gib < old.activations_gib for new, old in zip(redone, longer, strict=True))


def test_it_says_where_it_lies_outside_the_evidence():
    assert estimate_memory(resolved(f"{LLAMA} model.cuda_graph_impl=none").config).caveats == ()
    assert estimate_memory(resolved(DEEPSEEK_MX).config).caveats == ()
    for line, word in [
        (f"{LLAMA} --cuda_graph_impl transformer_engine", "captured per-layer CUDA graphs"),
        (
            "nemotron_3_nano_pretrain_8gpu_gb300_bf16 model.moe_shortcut_connection=true",
            "step time estimates: model.moe_shortcut_connection",
        ),
        (f"{LLAMA} --backend portable", "portable"),
        ("qwen3_30b_a3b_pretrain_8gpu_b200_bf16 model.moe_router_force_load_balancing=false", "balanced expert load"),
    ]:
        assert word in " ".join(estimate_memory(resolved(line).config).caveats)


def test_without_a_gpu_there_is_no_capacity_and_no_torch():
    code = (
        "import sys; from perf_recipes.llama.common import llama3_70b; from perf_recipes.memory import *;"
        "it = estimate_memory(llama3_70b()); assert it.capacity_gib is None and it.fits;"
        "assert not {'torch', 'numpy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
