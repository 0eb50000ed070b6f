"""The step-time model against what can be known without it."""

import random

import pytest

from perf_recipes.catalog import list_recipes, load_recipe
from perf_recipes.config import flops_per_token
from perf_recipes.model.pipeline import Schedule
from perf_recipes.model.spec import ModelSpec
from perf_recipes.model.work import Collective, Work
from perf_recipes.plan import plan
from perf_recipes.plan.hardware import hardware_of
from perf_recipes.plan.pricing import pipeline_seconds
from perf_recipes.plan.timeline import timeline
from perf_recipes.plan.workload import workload_of
from perf_recipes.resolve import resolve

LLAMA = "llama3_70b_pretrain_64gpu_gb200_fp8mx"
DEEPSEEK = "deepseek_v3_pretrain_256gpu_gb300_bf16"
QWEN = "qwen3_30b_a3b_pretrain_8gpu_b200_bf16"
NANO = "nemotron_3_nano_pretrain_8gpu_gb300_fp8mx"


def planned(words):
    return plan(resolve(words.split(), environ={}))


def length(stages, ranks, microbatches):
    return max(end for _, end in timeline(stages, Schedule(ranks, len(stages) // ranks, microbatches, ranks)).values())


@pytest.mark.parametrize("recipe", {one.model: one.name for one in list_recipes(gpu="gb300")}.values())
def test_the_work_of_all_ranks_is_the_models_flops(recipe):
    cfg = load_recipe(recipe)
    cfg.model.update(recompute_granularity=None, recompute_modules=None)
    cfg.set("model.moe_megakernel_backend", None)  # which recomputes too
    cfg.train.micro_batch_size *= 32  # Experts then have so many rows that their padding does not show.
    cfg.train.global_batch_size *= 32
    workload, flops = workload_of(ModelSpec(cfg), hardware := hardware_of(cfg)), 0
    for block, work in workload.blocks.items():
        runs = sum(stage[block] for stage in workload.stages) * workload.microbatches / workload.ranks
        for name, seconds in work.items():
            kind, _, precision = name.partition(".")
            if kind in ("matmul", "grouped", "fused"):
                flops += runs * seconds * hardware.gpu.tflops(precision) * 1e12
            elif kind == "attention":
                flops += runs * seconds * hardware.gpu.bf16_tflops * 1e12 * 6 / 7  # less what backward redoes
    tokens = cfg.train.global_batch_size * cfg.model.seq_length / cfg.target.num_gpus
    assert flops / tokens == pytest.approx(flops_per_token(cfg), rel=0.04)


@pytest.mark.parametrize(("ranks", "chunks", "microbatches"), [(1, 1, 3), (4, 1, 2), (4, 1, 9), (4, 3, 8), (2, 8, 2)])
def test_even_stages_have_the_textbook_bubble(ranks, chunks, microbatches):
    stages, expected = [1 / chunks] * (ranks * chunks), microbatches + (ranks - 1) / chunks
    assert length(stages, ranks, microbatches) == pytest.approx(expected)
    assert pipeline_seconds(stages, ranks, microbatches) == pytest.approx(expected)


def test_the_formula_for_uneven_stages_follows_the_played_schedule():
    draw, misses = random.Random(0), []
    for _ in range(60):
        ranks, chunks = draw.choice([2, 4, 8]), draw.choice([1, 2, 4])
        stages, microbatches = [1.0] * (ranks * chunks), ranks * draw.choice([2, 4, 8])
        stages[0], stages[-1] = draw.uniform(0.5, 1.3), draw.uniform(0.5, 1.6)
        misses.append(abs(pipeline_seconds(stages, ranks, microbatches) / length(stages, ranks, microbatches) - 1))
    assert max(misses) < 0.08
    assert sum(misses) / len(misses) < 0.02


def test_a_recipes_own_config_needs_no_resolving():
    assert plan(load_recipe(NANO)).step_s == planned(NANO).step_s


def test_a_ring_moves_what_nccl_tests_call_bus_bytes():
    cfg = load_recipe(LLAMA)
    work = Work({Collective("dp", "all_gather", 64, 1, 900e9): 1})
    assert hardware_of(cfg).load(work, cfg)["dp.nvlink"] == pytest.approx(63 / 64)


@pytest.mark.parametrize(
    ("base", "change", "part"),
    [
        (LLAMA, "comm_overlap.tp_comm_overlap=false", "tp"),
        (LLAMA, "comm_overlap.overlap_grad_reduce=false", "dp"),
        (LLAMA, "model.overlap_p2p_comm=false", "pp"),
        (LLAMA, "-vp 1", "bubble"),
        (LLAMA, "-cp 2", "cp"),
        (LLAMA, "mixed_precision.fp8=null", "matmuls"),
        (LLAMA, "--recompute_modules mlp", "matmuls"),
        (LLAMA, "model.recompute_granularity=full", "attention"),
        (f"{LLAMA} -rl 1", "-rl 3", "matmuls"),
        (f"{LLAMA} -pp 1 -tp 1", "--use_megatron_fsdp true", "dp"),
        (f"{LLAMA} -pp 1", "-ol 40", "offload"),
        (DEEPSEEK, "--pipeline_model_parallel_layout Et*16|(t*3|)*14t*3mL", "bubble"),
        (f"{DEEPSEEK} model.mtp_num_layers=0", "model.mtp_num_layers=1", "matmuls"),
        (f"{DEEPSEEK} --moe_a2a_overlap true", "--moe_a2a_overlap false", "ep"),
        (DEEPSEEK, "target.gpu=b300", "ep"),
        (NANO, "--cuda_graph_impl none", "host"),
        (NANO, "model.offload_modules=[fused_group_mlp]", "offload"),
        (f"{QWEN} -ng 16", "-ep 16", "ep"),
    ],
)
def test_a_setting_costs_where_it_should(base, change, part):
    before, after = planned(base), planned(f"{base} {change}")
    assert after.parts_s[part] > 1.01 * before.parts_s[part]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("llama3_8b_pretrain_8gpu_vrnvl72_bf16", "no calibration run used bf16 on vrnvl72"),
        ("llama3_8b_pretrain_8gpu_h100_bf16 target.gpu=h200", "no calibration run used h200"),
        (f"{LLAMA} -ng 16384", "target.num_gpus=16384 is outside"),
        (f"{QWEN} model.moe_router_force_load_balancing=false", "assumes the expert load imbalance"),
        (f"{QWEN} --backend portable", "portable backend"),
        (f"{QWEN} --proxy local", "not on this machine"),
    ],
)
def test_outside_the_evidence_it_says_so_and_widens_the_range(words, said):
    inside, outside = planned(LLAMA), planned(words)
    assert not inside.time_caveats
    assert any(said in caveat for caveat in outside.caveats)
    assert outside.spread > inside.spread


@pytest.mark.sweep
def test_every_recipe_has_a_plan_below_its_gpus_peak():
    for recipe in list_recipes():
        found = planned(recipe.name)
        gpu = hardware_of(found.config).gpu  # Quantizing speeds up only the matmuls, so the floor is BF16's.
        assert 0.02 * gpu.bf16_tflops < found.tflops_per_gpu < 0.8 * gpu.tflops(recipe.precision), recipe.name
