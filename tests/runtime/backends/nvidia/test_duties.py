"""What the loop owes Megatron-Core and Transformer Engine. Left out, most of these fail silently on a cluster."""

import functools

import pytest
from support import journal
from support.command_lines import resolved

from perf_recipes.rehearsal.processes import run_in_rehearsal
from perf_recipes.rehearsal.sampling import steps_to_settle, with_microbatches

LLAMA = "llama3_70b_pretrain_64gpu_gb300_fp8mx -pp 1 --num_layers 2"
BF16 = f"{LLAMA} mixed_precision.fp8=null"
INTERLEAVED = "llama3_70b_pretrain_64gpu_gb300_fp8mx -pp 2 -vp 2 --num_layers 4"
FSDP = "llama3_70b_pretrain_64gpu_gb300_bf16 --num_layers 2 -ol 1"
STATIC_MOE = "deepseek_v3_pretrain_4gpu_vrnvl72_fp8mx_proxy --num_layers 2"


@functools.cache
def run(words):
    cfg = resolved(words).config
    cfg = with_microbatches(cfg, 2 * cfg.model.pipeline_model_parallel_size)
    return run_in_rehearsal(cfg, 0, journal.record, steps_to_settle(cfg))


def only(calls, *labels):
    return [call for call in calls if call in labels]


def count(tally, op):
    return sum(calls for collective, calls in tally.collective_calls.items() if op in collective.op)


def test_start_up_order():
    order = ["groups", "seed", "userbuffers", "model", "bf16 wrapper", "ddp", "optimizer"]
    assert only(run(f"{LLAMA} -tp 2")["setup"], *order) == order


def test_every_step_zeroes_scales_finalizes_and_updates():
    for step in run(BF16)["steps"]:
        assert step[:2] == ["zero buffers", "zero optimizer"]
        assert "scale loss" in step
        assert only(step, "finish reduce", "update") == ["finish reduce", "update"]


def test_gradients_are_reduced_once_a_step_however_many_microbatches():
    step = run(BF16)["steps"][-1]
    assert step.index("no sync") < step.index("forward")
    assert count(run(BF16)["tallies"][-1], "reduce_scatter") > 0


def test_the_interleaved_schedule_starts_reductions_and_from_step_two_gathers():
    first, second = run(INTERLEAVED)["steps"]
    assert "no sync" in first and "start reduce" in first
    assert "start gather" not in first
    assert second.index("start gather") < second.index("forward")


def test_the_gather_hook_is_off_until_the_first_update():
    recorded = run(BF16)
    assert recorded["setup"][-1] == "hook off"
    assert recorded["keywords"]["hook off"] == {"param_sync": "False"}
    assert recorded["steps"][0][-2:] == ["update", "hook on"]
    assert [count(tally, "gather") > 0 for tally in recorded["tallies"]] == [False, True]


def test_the_last_update_is_gathered_at_the_end():
    assert only(run(LLAMA)["end"], "prepare gather", "hook off", "start gather") == [
        "prepare gather",
        "hook off",
        "start gather",
    ]


@pytest.mark.parametrize(("words", "kind"), [(LLAMA, "MXFP8Tensor"), (LLAMA.replace("fp8mx", "nvfp4"), "NVFP4Tensor")])
def test_gathered_weights_are_kept_quantized(words, kind):
    assert kind in run(words)["weights"]


def test_mxfp8_weights_are_staged_after_zeroing_once_gathers_overlap():
    first, second = run(LLAMA)["steps"]
    assert "stage mxfp8" not in first
    assert second[:3] == ["zero buffers", "zero optimizer", "stage mxfp8"]


def test_userbuffers_fit_the_activations_and_the_bf16_edge_layers():
    edges = "mixed_precision.first_last_layers_bf16=true mixed_precision.num_layers_at_end_in_bf16=1"
    plain, edged = (run(f"{LLAMA} -tp 2{more}")["keywords"]["userbuffers"] for more in ("", f" -cp 2 {edges}"))
    assert (plain["shape"], edged["shape"], plain["tp_size"]) == ("[8192, 8192]", "[4096, 8192]", "2")
    assert ["NONE" in found["quantization_modes"] for found in (plain, edged)] == [False, True]


def test_transformer_engine_graphs():
    recorded = run(f"{BF16} --cuda_graph_impl transformer_engine")
    assert recorded["keywords"]["seed"]["te_rng_tracker"] == "True"
    assert not recorded["on default stream"]
    duties = ("hook off", "capture", "hook on", "manual hooks")
    assert [only(step, *duties) for step in recorded["steps"]] == [["hook on"], [], [], list(duties), []]
    assert recorded["tallies"][-1].events["graph replays"] > 0
    assert "delete graphs" in recorded["end"]


def test_a_full_iteration_graph_replaces_the_schedule_and_reads_nothing_on_the_host():
    recorded = run(f"{BF16} --cuda_graph_impl full_iteration")
    assert ["forward" in step for step in recorded["steps"]] == [True, True, True, True, False]
    assert [read.phase for read in recorded["tallies"][-1].host_reads.elements()] == ["loop"]
    assert count(recorded["tallies"][-1], "gather") > 0


def test_a_token_budget_is_checked_after_each_step_and_combined_1f1b_is_planned():
    recorded = run(STATIC_MOE)
    assert all(only(step, "check overflow", "update") == ["check overflow", "update"] for step in recorded["steps"])
    assert "plan" in recorded["steps"][0] and "forward" not in recorded["steps"][0]


def test_the_optimizer_can_be_a_graph_too():
    graphed = "optimizer.optimizer_cuda_graph=true optimizer.store_param_remainders=false"
    recorded = run(f"{BF16} --cuda_graph_impl full_iteration {graphed}")
    assert ["update" in step for step in recorded["steps"]] == [True, True, True, True, False]


def test_fsdp_registers_its_buffers_after_step_one_and_keeps_its_own_hooks():
    recorded = run(FSDP)
    assert recorded["wrapper"].startswith("FullyShardedDataParallel")
    assert [only(step, "update alone", "register", "hook on") for step in recorded["steps"]] == [
        ["update alone", "register"],
        ["update alone"],
    ]
    assert recorded["tallies"][-1].events["bytes offloaded"] > 0


def test_fsdp_2_finalizes_gradients_around_the_schedule():
    recorded = run(f"{FSDP} ddp.megatron_fsdp_version=2 --nccl_ub false".replace("-ol 1", "-ol 0"))
    assert all("finalize fsdp 2" in step for step in recorded["steps"])
    assert "REDUCE_OUTER" in recorded["keywords"]["finalize fsdp 2"]["mode"]


def test_a_backward_pass_opens_autograds_context_before_the_model_is_built():
    assert only(run(BF16)["setup"], "backward", "model") == ["backward", "model"]


def test_deterministic_runs_pin_tritons_kernels():
    assert [run(words)["autotuning"] for words in (BF16, f"{BF16} --deterministic")] == [None, "pinned"]


def test_graphs_go_before_the_dispatchers_buffers_and_ranks_wait_for_each_other():
    order = ["free graph", "barrier", "free dispatcher"]
    assert only(run(STATIC_MOE)["end"], *order)[:3] == order
