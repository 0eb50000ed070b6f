"""A run that stops and resumes against one that never stopped."""

import shutil

import pytest
from support import tiny
from support.commands import metrics
from support.jobs import assert_identical, finish, tensors

from perf_recipes.runtime.checkpoints import store

STOP_AT_THREE = "train.exit_interval=3"


def six_steps(family, bf16=False, **model):
    cfg = tiny.FAMILIES[family]()
    cfg.train.train_iters = cfg.scheduler.lr_decay_iters = cfg.checkpoint.save_interval = 6
    cfg.scheduler.lr_warmup_iters = 2
    cfg.mixed_precision.bf16 = bf16
    cfg.model.update(**model)
    return cfg


def figures(run):
    return [
        {key: value for key, value in row.items() if key != "step_s" and "memory" not in key} for row in metrics(run)
    ]


@pytest.mark.parametrize(
    "cfg",
    [
        six_steps("llama", bf16=True, hidden_dropout=0.1, attention_dropout=0.1),
        six_steps("deepseek", bf16=True, expert_model_parallel_size=2, moe_router_force_load_balancing=True),
        six_steps("hybrid", tensor_model_parallel_size=2, sequence_parallel=True),
        pytest.param(six_steps("deepseek-v4", bf16=True, expert_model_parallel_size=2), marks=pytest.mark.sweep),
        pytest.param(six_steps("qwen-next", bf16=True, expert_model_parallel_size=2), marks=pytest.mark.sweep),
    ],
    ids=["llama", "deepseek", "hybrid", "deepseek-v4", "qwen-next"],
)
def test_a_resumed_run_is_bit_identical(cfg, tmp_path):
    cfg.train.update(eval_interval=2, eval_iters=1)
    finish(cfg, tmp_path / "whole", ranks=2)
    assert "stopped by train.exit_interval after step 3" in finish(
        cfg, tmp_path / "cut", STOP_AT_THREE, ranks=2, status=75
    )
    assert "resumed after step 3" in finish(cfg, tmp_path / "cut", ranks=2)
    assert figures(tmp_path / "cut") == figures(tmp_path / "whole")
    assert ["validation_loss" in row for row in metrics(tmp_path / "cut")] == [False, True] * 3
    assert_identical(tmp_path / "cut", tmp_path / "whole")


PLAIN_OPTIMIZER = [
    "optimizer.use_distributed_optimizer=false",
    "comm_overlap.overlap_param_gather=false",
]


@pytest.mark.sweep(but=["deepseek"])
@pytest.mark.parametrize(
    ("family", "pipeline"),
    [("deepseek", {"pipeline_model_parallel_layout": "Ettt|tmL"}), ("hybrid", {"hybrid_layer_pattern": "ME|*-"})],
)
def test_a_checkpoint_goes_on_under_any_layout(family, pipeline, tmp_path):
    saved = six_steps(family, tensor_model_parallel_size=2, sequence_parallel=True)
    saved.checkpoint.save_interval = 3
    finish(saved, tmp_path / "tp", ranks=2)
    third = store.path_for(tmp_path / "tp" / "checkpoints", 3)
    layouts = {
        "pp": (2, six_steps(family, pipeline_model_parallel_size=2, **pipeline), []),
        "ep": (2, six_steps(family, expert_model_parallel_size=2), []),
        "alone": (1, six_steps(family), PLAIN_OPTIMIZER if family == "hybrid" else []),
    }
    expected, final = metrics(tmp_path / "tp")[3:], tensors(tmp_path / "tp")
    for name, (ranks, cfg, words) in layouts.items():
        shutil.copytree(third, tmp_path / name / "checkpoints" / third.name)
        finish(cfg, tmp_path / name, *words, ranks=ranks)
        for row, wanted in zip(metrics(tmp_path / name), expected, strict=True):
            for key in ("step", "loss", "grad_norm", "learning_rate"):
                assert row[key] == pytest.approx(wanted[key], rel=1e-4), (name, row["step"], key)
        assert {k: v.shape for k, v in tensors(tmp_path / name).items()} == {k: v.shape for k, v in final.items()}


def test_pretrained_weights_start_a_new_run(tmp_path):
    cfg = six_steps("llama", bf16=True)
    cfg.train.update(eval_interval=6, eval_iters=1)
    finish(cfg, tmp_path / "first")
    cfg.optimizer.update(lr=1e-12, min_lr=0.0)  # so that the weights stay, if the optimizer's copies were refreshed
    finish(cfg, tmp_path / "second", "--pretrained_checkpoint", tmp_path / "first")
    first, second = metrics(tmp_path / "first"), metrics(tmp_path / "second")
    assert (second[0]["step"], second[-1]["validation_loss"]) == (1, first[-1]["validation_loss"])
    assert second[0]["loss"] != first[0]["loss"]
