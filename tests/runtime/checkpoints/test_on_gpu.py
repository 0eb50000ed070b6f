"""Saving and resuming on one GPU, on whichever backends it can run."""

import time

import pytest
import torch
from support import tiny
from support.command_lines import resolved
from support.runs import trainer

from perf_recipes.runtime import RunStopped, train
from perf_recipes.runtime.faults import stragglers, waiting
from perf_recipes.runtime.machine import installed

pytestmark = pytest.mark.device


@pytest.mark.parametrize("backend", ["portable", "nvidia"])
@pytest.mark.parametrize("recipe", ["llama3_8b_pretrain_8gpu_h100_bf16", "qwen3_30b_a3b_pretrain_16gpu_h100_bf16"])
def test_a_resumed_run_follows_an_unbroken_one(recipe, backend, tmp_path):
    if backend == "nvidia" and not installed("transformer_engine"):
        pytest.skip("needs Transformer Engine")
    line = (
        f"{recipe} --proxy local --backend {backend} -ms 8 --mode pretrain train.eval_iters=1 model.hidden_dropout=0.1"
    )
    if backend == "nvidia":  # so that it needs neither Apex nor DeepEP
        line += " model.gradient_accumulation_fusion=false model.moe_flex_dispatcher_backend=null"
    whole = train(resolved(line), tmp_path / "whole")
    with pytest.raises(RunStopped):
        train(resolved(f"{line} train.exit_interval=5"), tmp_path / "cut")
    resumed = train(resolved(line), tmp_path / "cut")
    for got, wanted in zip(resumed, whole[5:], strict=True):  # attention's backward pass is not deterministic
        assert got.loss == pytest.approx(wanted.loss, rel=1e-4)
        assert got.grad_norm == pytest.approx(wanted.grad_norm, rel=2e-3)


def test_the_probe_and_the_flight_recorder_answer():
    with trainer(tiny.llama(), "cuda") as started:
        started.step()
        assert stragglers.probe_s(torch.device("cuda", 0)) > 0
        deadline = time.monotonic() + 30  # NCCL's own thread notes completions a little later
        while waiting.has_unfinished_collective():
            assert time.monotonic() < deadline
            time.sleep(0.1)
