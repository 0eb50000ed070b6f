"""Checkpoints under Megatron-FSDP, against unbroken runs and against runs without it."""

import shutil

import pytest
from support import tiny
from support.commands import metrics
from support.jobs import assert_identical, finish, tensors

from perf_recipes.config import load_config
from perf_recipes.runtime.checkpoints import store

TP = {"tensor_model_parallel_size": 2, "sequence_parallel": True}
EP = {"expert_model_parallel_size": 2}
sweep = pytest.mark.sweep


def four_steps(family, strategy="optim_grads_params", bf16=False, **model):
    """Without Megatron-FSDP if there is no `strategy`."""
    cfg = tiny.FAMILIES[family]()
    cfg.train.train_iters = cfg.scheduler.lr_decay_iters = 4
    cfg.checkpoint.save_interval = 2
    cfg.mixed_precision.bf16 = bf16
    cfg.model.update(**model)
    return tiny.with_fsdp(cfg, strategy) if strategy else cfg


def continued(source, cfg, out, *words, ranks):
    """The steps that `cfg` takes from the second checkpoint of the run in `source`."""
    second = store.path_for(source / store.FOLDER, 2)
    shutil.copytree(second, out / store.FOLDER / second.name)
    assert "resumed after step 2" in finish(cfg, out, *words, ranks=ranks)
    assert load_config(store.find(out) / store.CONFIG).ddp.use_megatron_fsdp == cfg.ddp.use_megatron_fsdp
    return figures(out)


def figures(run):
    keys = {"step", "loss", "grad_norm", "validation_loss"}
    return [{key: row[key] for key in row.keys() & keys} for row in metrics(run)]


def assert_continues(source, cfg, out, *words, ranks):
    assert continued(source, cfg, out, *words, ranks=ranks) == [pytest.approx(row, 1e-4) for row in figures(source)[2:]]
    assert {k: (v.shape, v.dtype) for k, v in tensors(out).items()} == {
        k: (v.shape, v.dtype) for k, v in tensors(source).items()
    }


@pytest.mark.parametrize(
    "cfg",
    [
        pytest.param(four_steps("llama", bf16=True, hidden_dropout=0.1), id="llama"),
        pytest.param(four_steps("deepseek", bf16=True, **EP), id="deepseek", marks=sweep),
        pytest.param(four_steps("hybrid"), id="hybrid", marks=sweep),
        pytest.param(four_steps("gpt-oss", bf16=True), id="gpt-oss", marks=sweep),
        *(
            pytest.param(four_steps("qwen", strategy, bf16=True), id=strategy, marks=sweep)
            for strategy in ("no_shard", "optim", "optim_grads")
        ),
    ],
)
def test_a_stopped_run_resumes_bit_for_bit(cfg, tmp_path):
    cfg.train.update(eval_interval=2, eval_iters=1)
    cfg.checkpoint.save_interval = 4
    finish(cfg, tmp_path / "whole", ranks=2)
    finish(cfg, tmp_path / "cut", "train.exit_interval=2", ranks=2, status=75)
    assert "resumed after step 2" in finish(cfg, tmp_path / "cut", ranks=2)
    assert figures(tmp_path / "cut") == figures(tmp_path / "whole")
    assert_identical(tmp_path / "cut", tmp_path / "whole")
    assert load_config(tmp_path / "cut" / store.CONFIG).ddp.use_megatron_fsdp


@pytest.mark.parametrize("name", ["SIGTERM", pytest.param("SIGUSR1", marks=sweep)])
def test_a_signal_saves_and_stops(name, tmp_path):
    cfg = four_steps("llama")
    cfg.checkpoint.save_interval = 4
    assert f"stopped by {name} after step 1" in finish(cfg, tmp_path / "run", ranks=2, fault=f"{name} 1 1", status=75)
    assert store.read_manifest(store.find(tmp_path / "run")).step == 1


@pytest.mark.parametrize("family", ["hybrid", *(pytest.param(name, marks=sweep) for name in ("deepseek", "gpt-oss"))])
def test_a_run_goes_on_without_fsdp_and_under_other_layouts(family, tmp_path):
    finish(four_steps(family), source := tmp_path / "source", ranks=2)
    assert_continues(source, four_steps(family, None), tmp_path / "plain", ranks=1)
    assert_continues(source, four_steps(family, **EP), tmp_path / "ep", ranks=2)


@pytest.mark.parametrize("strategy", ["optim_grads", *(pytest.param(s, marks=sweep) for s in ("no_shard", "optim"))])
def test_a_run_without_fsdp_goes_on_with_it(strategy, tmp_path):
    finish(four_steps("deepseek", None), source := tmp_path / "source")
    assert_continues(source, four_steps("deepseek", strategy), tmp_path / "fsdp", ranks=2)


@sweep
@pytest.mark.parametrize("family", ["llama", "deepseek", "hybrid"])
def test_four_ranks_with_tensor_parallelism_exchange_checkpoints_with_two(family, tmp_path):
    finish(four_steps(family, **TP), source := tmp_path / "source", ranks=4)
    assert_continues(source, four_steps(family), tmp_path / "two", ranks=2)
    assert_continues(
        tmp_path / "source", four_steps(family, **TP, **EP if family != "llama" else {}), tmp_path / "four", ranks=4
    )


@sweep
def test_the_vocabulary_may_be_padded_otherwise(tmp_path):
    """To 320 rows under tensor parallelism, and to 288 without."""
    first, second = (four_steps("llama", vocab_size=280, should_pad_vocab=True, **split) for split in (TP, {}))
    finish(first, tmp_path / "first", ranks=2)
    second.optimizer.update(lr=1e-30, min_lr=0.0)  # so that the weights stay
    finish(second, tmp_path / "second", "--load_dir", tmp_path / "first", "-ms", "5", ranks=2)
    before, after = (tensors(tmp_path / run)["output_layer.weight"] for run in ("first", "second"))
    assert (len(before), len(after)) == (320, 288)
    assert after.equal(before[:288])


@sweep
@pytest.mark.parametrize(
    ("inner", "outer"), [("optim_grads_params", "no_shard"), ("optim_grads_params", "optim"), ("optim_grads", "optim")]
)
def test_hybrid_sharding(inner, outer, tmp_path):
    """The portable backend refuses it unless forced."""
    cfg = four_steps("qwen", inner)
    words = ["ddp.num_distributed_optimizer_instances=2", f"ddp.outer_dp_sharding_strategy={outer}", "--force"]
    finish(cfg, source := tmp_path / "source", *words, ranks=4)
    assert continued(source, cfg, tmp_path / "same", *words, ranks=4) == figures(source)[2:]
    assert_identical(tmp_path / "same", source)
    assert_continues(source, four_steps("qwen", None), tmp_path / "plain", ranks=1)


@pytest.mark.parametrize("strategy", ["optim_grads_params", pytest.param("optim", marks=sweep)])
def test_pretrained_weights_start_a_run(strategy, tmp_path):
    first, second = four_steps("llama", None, bf16=True), four_steps("llama", strategy, bf16=True)
    finish(first, tmp_path / "first")
    second.optimizer.update(lr=1e-30, min_lr=0.0)  # so that the weights stay
    finish(second, tmp_path / "second", "--pretrained_checkpoint", tmp_path / "first", ranks=2)
    finish(first, tmp_path / "plain", "--pretrained_checkpoint", tmp_path / "first", "-ms", "1", ranks=2)
    assert metrics(tmp_path / "second")[0]["loss"] == metrics(tmp_path / "plain")[0]["loss"]
    before, after = tensors(tmp_path / "first"), tensors(tmp_path / "second")
    assert [key for key in before if not key.startswith("optimizer.") and not before[key].equal(after[key])] == []
