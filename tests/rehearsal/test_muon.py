"""The planner's account of Muon, against a rehearsal of the rank that owns most."""

import pytest
from support.rehearsals import memory_error, shortened

from perf_recipes.memory.muon import muon_shares
from perf_recipes.model.spec import ModelSpec, rank_parameters
from perf_recipes.plan.replicas import update_work
from perf_recipes.rehearsal import rehearse
from perf_recipes.rehearsal.sampling import telling_ranks

SMALL = "kimi_k2_pretrain_256gpu_gb300_fp8mx -ng 4 -pp 1 -ep 2 --num_layers 2 model.num_moe_experts=8 -sl 512"
AS_DEEPSEEK_V4 = """mixed_precision.fp8_param_gather=true ddp.grad_reduce_in_fp32=true
    optimizer.muon_coefficient_type=deepseekv4 optimizer.muon_num_ns_steps=10 optimizer.muon_nesterov=false"""


@pytest.mark.parametrize("words", ["", pytest.param(AS_DEEPSEEK_V4, marks=pytest.mark.sweep)], ids=["kimi", "mxfp8"])
def test_memory_and_newton_schulz_flops(words):
    resolution = shortened(f"{SMALL} {words}")
    cfg, result = resolution.config, rehearse(resolution, range(4))
    assert result.ok, result.errors
    spec = ModelSpec(cfg)
    held = spec.held(spec.blocks())
    result.ranks = [fullest := max(result.ranks, key=lambda rank: rank.peak_gib)]
    assert fullest.rank in telling_ranks(cfg)
    assert abs(memory_error(cfg, result)) < 0.03
    counted = sum(matmul["flops"] for matmul in fullest.matmuls if matmul["role"] == "optimizer")
    predicted = update_work(cfg, rank_parameters(cfg, held), muon_shares(cfg, held))["matmul.bf16"]
    assert predicted == pytest.approx(counted, rel=0.03)
