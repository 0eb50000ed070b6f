"""Keys of Megatron-Core that need a part of the loop: QK clipping, muP, and the logged statistics."""

import json

import numpy as np
import pytest
import torch
from support import clipping, tiny
from support.command_lines import LLAMA, resolved
from support.commands import metrics
from support.runs import on_ranks, trainer

from perf_recipes import ConfigError
from perf_recipes.cli import main
from perf_recipes.runtime import RunStopped, train
from perf_recipes.runtime.backends.portable.attention import largest_logits
from perf_recipes.runtime.ranks import Ranks

LARGEST = "max attention logit"


@pytest.mark.parametrize("window", [None, 3])
def test_the_largest_logits_are_those_of_a_plain_loop(window):
    generator = torch.Generator().manual_seed(0)
    query, key = torch.randn(260, 2, 4, 8, generator=generator), torch.randn(260, 2, 2, 8, generator=generator)
    wanted = [
        max(
            float((query[row, :, head] * key[max(row + 1 - (window or 260), 0) : row + 1, :, head // 2]).sum(-1).max())
            for row in range(260)
        )
        for head in range(4)
    ]
    assert largest_logits(query, key, 0.5, window).tolist() == pytest.approx([0.5 * one for one in wanted], rel=1e-5)


def frozen(cfg, **model):
    """Only clipping changes a weight."""
    cfg.optimizer.update(lr=0.0, min_lr=0.0)
    cfg.model.update(num_layers=1, log_max_attention_logit=True, **model)
    return cfg


@pytest.mark.parametrize("alpha", [0.5, 0.25])
def test_clipping_scales_queries_and_keys_so_that_the_largest_logit_is_the_threshold(alpha):
    (first,), before = clipping.steps(Ranks(), frozen(tiny.llama()), 1)
    threshold = first.statistics[LARGEST] / 4
    cfg = frozen(tiny.llama(), qk_clip=True, qk_clip_threshold=threshold, qk_clip_alpha=alpha)
    _, after = clipping.steps(Ranks(), cfg, 1)
    (name,) = [name for name in before if name.endswith("linear_qkv.weight")]
    scales = (after[name] / before[name]).reshape(2, 4, -1).mean(-1)  # by group: two query heads, a key and a value
    assert scales[scales[:, 0].argmin()].tolist() == pytest.approx(
        [0.25**alpha, 0.25**alpha, 0.25 ** (1 - alpha), 1], rel=1e-5
    )


@pytest.mark.parametrize("family", ["llama", "deepseek"])
def test_clipping_reaches_main_weights_that_are_sharded(family):
    """A shard that kept its old values would undo the clipping at the next update."""

    def config(ranks, sharded):
        cfg = frozen(tiny.FAMILIES[family](), qk_clip=True, qk_clip_threshold=0.05, moe_layer_freq=[0])
        cfg.model.mtp_num_layers, cfg.mixed_precision.bf16, cfg.target.num_gpus = 0, True, ranks
        cfg.optimizer.use_distributed_optimizer = cfg.comm_overlap.overlap_param_gather = sharded
        cfg.train.train_iters = 3
        return cfg

    wanted, weights = clipping.steps(Ranks(), config(1, sharded=False), 3)
    assert wanted[0].statistics[LARGEST] > 0.1 > wanted[1].statistics[LARGEST]
    for got, sharded in on_ranks(2, clipping.steps, config(2, sharded=True), 3):
        assert [one.statistics for one in got] == [pytest.approx(one.statistics, rel=2e-2) for one in wanted]
        for name in weights:
            np.testing.assert_allclose(sharded[name], weights[name], rtol=2e-2)


def test_mup_divides_the_rate_and_epsilon_of_hidden_matrices_by_the_width():
    cfg = tiny.llama()
    cfg.model.update(use_mup=True, mup_base_hidden_size=8)
    cfg.optimizer.use_distributed_optimizer = cfg.comm_overlap.overlap_param_gather = False
    with trainer(cfg) as started:
        groups = {id(weight): group for group in started.optimizer.param_groups for weight in group["params"]}
        for name, weight in started.model[0].named_parameters():
            divisor = 4 if "decoder" in name and weight.dim() == 2 else 1
            group = groups[id(weight)]
            assert (name, group["lr"], group["eps"]) == (
                name,
                pytest.approx(3e-3 / divisor),
                cfg.optimizer.adam_eps / divisor,
            )


def test_the_zeros_in_the_gradient_are_counted():
    cfg = tiny.llama()
    cfg.optimizer.log_num_zeros_in_grad = True
    with trainer(cfg) as started:
        record = started.step()
        zeros = sum(int((weight.main_grad == 0).sum()) for weight in started.model[0].parameters())
    assert record.statistics == {"num zeros": zeros} and zeros > 0


def test_a_run_logs_them_and_resumes_bit_for_bit(tmp_path, capsys):
    line = (
        f"{LLAMA} --proxy local -ms 4 --num_layers 1 -sl 32 model.qk_clip=true model.qk_clip_threshold=0.05 "
        "model.use_mup=true model.mup_base_hidden_size=32 optimizer.log_num_zeros_in_grad=true train.eval_interval=1 "
        "train.eval_iters=1"
    )
    whole = train(resolved(line), tmp_path / "whole")
    assert " | num zeros: " in (out := capsys.readouterr().out) and f" | {LARGEST}: " in out
    assert metrics(tmp_path / "whole")[-1]["statistics"] == whole[-1].statistics
    with pytest.raises(RunStopped):
        train(resolved(f"{line} train.exit_interval=2"), tmp_path / "cut")
    resumed = train(resolved(line), tmp_path / "cut")
    assert [(one.loss, one.statistics) for one in resumed] == [(one.loss, one.statistics) for one in whole[2:]]
    capsys.readouterr()
    main(["report", str(tmp_path / "whole"), "--json"])
    assert json.loads(capsys.readouterr().out)["result"] == "PASSED"


def test_a_run_that_megatron_core_refuses_ends_as_bad_input(tmp_path):
    with pytest.raises(ConfigError, match=r"which sets model\.no_rope_freq: no_rope_freq=3 should be divisible"):
        train(resolved(f"{LLAMA} --proxy local model.no_rope_freq=3"), tmp_path)
