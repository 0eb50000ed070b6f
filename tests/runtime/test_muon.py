"""Muon's update against a plain one, its layouts against one process, and its checkpoints against an unbroken run."""

import functools
import shutil

import numpy as np
import pytest
import torch
from support import clipping, muon, same_weights, tiny
from support.commands import metrics
from support.jobs import assert_identical, finish, tensors
from support.runs import on_ranks

from perf_recipes.runtime.checkpoints import store
from perf_recipes.runtime.ranks import Ranks

TP = {"model.tensor_model_parallel_size": 2, "model.sequence_parallel": True}
ETP = TP | {"model.expert_tensor_parallel_size": 2}
EP = {"model.expert_model_parallel_size": 2}
NO_OVERLAP = {"comm_overlap.overlap_param_gather": False}
BF16 = {"mixed_precision.bf16": True}
sweep = pytest.mark.sweep


def config(settings=None, ranks=1, family="kimi"):
    cfg = tiny.with_muon(tiny.FAMILIES[family]())
    cfg.target.num_gpus = ranks
    for key, value in (settings or {}).items():
        cfg.set(key, value)
    return cfg


def steady(cfg, **optimizer):
    cfg.scheduler.lr_decay_style = "constant"
    cfg.optimizer.update(**{"clip_grad": 1e9, "muon_coefficient_type": "simple"} | optimizer)
    return cfg


def assert_plain_updates(cfg, first, history):
    """What moved each weight is compared, since the weight itself would hide an error. Adam has the rest."""
    for name, start in first.items():
        gradients = [gradient[name] for gradient, _ in history]
        if start.ndim == 2 and "decoder" in name:
            wanted = muon.plain_update(cfg, start, gradients)
        else:
            weight = torch.tensor(start, requires_grad=True)
            decay = cfg.scheduler.start_weight_decay * (start.ndim > 1)
            adam = torch.optim.AdamW([weight], cfg.optimizer.lr, (0.9, 0.95), cfg.optimizer.adam_eps, decay)
            for gradient in gradients:
                weight.grad = torch.tensor(gradient)
                adam.step()
            wanted = weight.detach().numpy()
        assert np.linalg.norm(history[-1][1][name] - wanted) < 1e-3 * np.linalg.norm(wanted - start), name


@pytest.mark.parametrize(
    "optimizer", [{}, {"muon_nesterov": False, "muon_coefficient_type": "deepseekv4", "muon_num_ns_steps": 10}]
)
def test_the_update_is_that_of_a_plain_muon_beside_adam(optimizer):
    cfg = steady(config(), **optimizer)
    first, history = muon.steps(Ranks(), cfg)
    assert any("local_experts" in name for name in first)
    assert_plain_updates(cfg, first, history)


def test_blockwise_tensor_parallelism_orthogonalizes_each_ranks_own_part():
    """So its update depends on the layout, and one process is no oracle for it."""
    cfg = steady(config(TP | {"model.moe_layer_freq": [0] * 4}, ranks=2), muon_tp_mode="blockwise")
    for first, history in on_ranks(2, muon.steps, cfg):
        assert_plain_updates(cfg, first, history)


@functools.cache
def one_process(family):
    unsharded = NO_OVERLAP | {"optimizer.use_distributed_optimizer": False, "logger.log_params_norm": True}
    return same_weights.train(Ranks(), config(unsharded, family=family))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("kimi", NO_OVERLAP),
        ("kimi", ETP),
        *(
            pytest.param(*case, marks=sweep)
            for case in (
                ("kimi", {}),
                ("kimi", {"optimizer.layer_wise_param_layout": "padded"}),
                ("kimi", NO_OVERLAP | {"optimizer.use_distributed_optimizer": False}),
                ("kimi", ETP | {"optimizer.muon_tp_mode": "distributed"}),
                ("kimi", {"model.pipeline_model_parallel_size": 2, "model.pipeline_model_parallel_layout": "E|ttttL"}),
                ("llama", TP),
                ("hybrid", EP),
                ("hybrid", TP),
                ("qwen-next", TP),
            )
        ),
    ],
    ids=str,
)
def test_two_ranks_match_one_process_whose_muon_is_not_sharded(family, settings):
    cfg = config(settings | {"logger.log_params_norm": True}, 2, family)
    for records in on_ranks(2, same_weights.train, cfg):
        for got, wanted in zip(records, one_process(family), strict=True):
            figures = [(one.loss, one.grad_norm, one.statistics["params norm"]) for one in (got, wanted)]
            assert figures[0] == pytest.approx(figures[1], rel=1e-4)


def six_steps(settings):
    cfg = config(settings)
    cfg.train.train_iters = cfg.scheduler.lr_decay_iters = 6
    cfg.checkpoint.save_interval = 3
    return cfg


def from_step_three(run, folder):
    third = store.path_for(run / "checkpoints", 3)
    shutil.copytree(third, folder / "checkpoints" / third.name)
    return folder


@pytest.mark.parametrize("settings", [NO_OVERLAP | EP, pytest.param({}, marks=sweep)], ids=["ep", "overlapped"])
def test_a_resumed_run_is_bit_identical(settings, tmp_path):
    cfg = six_steps(BF16 | settings)
    finish(cfg, whole := tmp_path / "whole", ranks=2)
    cut = from_step_three(whole, tmp_path / "cut")
    assert "resumed after step 3" in finish(cfg, cut, "optimizer.optimizer=dist_muon", ranks=2)
    assert [row["loss"] for row in metrics(cut)] == [row["loss"] for row in metrics(whole)[3:]]
    assert_identical(cut, whole)
    saved = tensors(whole)
    assert saved["optimizer.state.momentum_buffer.decoder.layers.1.mlp.experts.experts.linear_fc1.weight"].any()
    assert saved["optimizer.state.exp_avg_sq.output_layer.weight"].any()


@sweep
@pytest.mark.parametrize(("ranks", "settings"), [(1, {}), (4, ETP)], ids=["one", "four"])
def test_a_checkpoint_goes_on_with_another_number_of_ranks(ranks, settings, tmp_path):
    finish(six_steps({}), two := tmp_path / "two", ranks=2)
    finish(six_steps(settings), other := from_step_three(two, tmp_path / "other"), ranks=ranks)
    for row, wanted in zip(metrics(other), metrics(two)[3:], strict=True):
        assert (row["loss"], row["grad_norm"]) == pytest.approx((wanted["loss"], wanted["grad_norm"]), rel=1e-4)


def test_qk_clipping_reaches_the_main_weights_of_each_owner():
    """With no learning rate only clipping changes a weight, and an owner that missed it would undo it."""
    clipped = {"model.qk_clip": True, "model.qk_clip_threshold": 0.05, "model.log_max_attention_logit": True}
    frozen = {"optimizer.lr": 0.0, "optimizer.min_lr": 0.0, "model.num_layers": 1, "model.moe_layer_freq": [0]}
    for records, _ in on_ranks(2, clipping.steps, config(BF16 | clipped | frozen, ranks=2), 3):
        first, *later = (one.statistics["max attention logit"] for one in records)
        assert first > 0.1 > max(later)
