import copy
import gc
import math

import pytest
import torch
from support import same_weights, tiny
from support.runs import trainer

from perf_recipes.config import parameter_count
from perf_recipes.runtime.ranks import Ranks


def test_steps_equal_plain_adamw_on_the_same_model():
    """Accumulation, clipping, decay and the schedule, against a loop written with torch alone."""
    cfg = tiny.llama()
    cfg.optimizer.clip_grad = 0.5
    with trainer(cfg) as started:
        same_weights.set_weights(started)
        model = started.model[0].module
        named = dict(model.named_parameters())
        weights = {name: copy.deepcopy(parameter.detach()).requires_grad_() for name, parameter in named.items()}
        decayed = [
            {"params": [w for w in weights.values() if w.dim() > 1], "weight_decay": cfg.scheduler.start_weight_decay},
            {"params": [w for w in weights.values() if w.dim() == 1], "weight_decay": 0.0},
        ]
        adam = torch.optim.AdamW(decayed, betas=(0.9, 0.95), eps=cfg.optimizer.adam_eps)
        for step in range(3):
            started.model[0].zero_grad_buffer()
            whole = {key: torch.cat([b[key] for b in started.data.load(step + 1)]) for key in ("tokens", "labels")}
            with started.model[0].no_sync():
                loss = model(whole["tokens"], None, None, labels=whole["labels"]).mean()
                loss.backward()
            for name, weight in weights.items():
                weight.grad = named[name].main_grad.clone()
            norm = torch.nn.utils.clip_grad_norm_(weights.values(), 0.5)
            for group in adam.param_groups:
                group["lr"] = 3e-4 + 2.7e-3 * (1 + math.cos(math.pi * step / 3)) / 2
            adam.step()

            record = started.step()
            assert norm > 0.5
            assert (record.loss, record.grad_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
            for name, weight in weights.items():
                torch.testing.assert_close(named[name], weight, rtol=0, atol=3e-5, msg=name)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_model_has_the_parameters_that_the_config_counts(family):
    cfg = tiny.FAMILIES[family]()
    with trainer(cfg) as started:
        assert sum(parameter.numel() for parameter in started.model[0].parameters()) == parameter_count(cfg)


def test_the_same_seed_gives_the_same_run():
    def losses(seed):
        cfg = tiny.deepseek()
        cfg.rng.seed = seed
        with trainer(cfg) as started:
            return [record.loss for record in started.steps()]

    assert losses(1) == losses(1) != losses(2)


def test_adam_is_fused():
    with trainer(tiny.llama()) as started, torch.profiler.profile() as profile:
        started.step()
    assert "aten::_fused_adamw_" in {event.name for event in profile.events()}


def test_garbage_is_collected_on_the_named_steps_only():
    cfg = tiny.llama()
    cfg.train.update(manual_gc=True, manual_gc_interval=2, train_iters=5)
    collected = []

    def note(phase, info):
        if phase == "start":
            collected.append(started.steps_done)

    with trainer(cfg) as started:
        gc.callbacks.append(note)
        list(started.steps())
        gc.callbacks.remove(note)
    assert collected == [2, 4]
    assert gc.isenabled()


@pytest.mark.parametrize("setting", [("rerun_state_machine.check_for_nan_in_loss", True), ("target.mode", "pretrain")])
def test_the_nan_check_comes_before_the_update(setting):
    cfg = tiny.llama()
    cfg.set(*setting)
    with trainer(cfg) as started:
        first, *others = started.model[0].parameters()
        first.data.fill_(torch.nan)
        record = started.step()
        assert (record.finite, record.skipped) == (False, True)
        assert all(parameter.isfinite().all() for parameter in others)


@pytest.mark.device
@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-4), (True, 5e-2)], ids=["fp32", "bf16"])
def test_a_gpu_gives_the_losses_of_the_cpu(family, bf16, tolerance):
    cfg = tiny.FAMILIES[family]()
    expected = same_weights.train(Ranks(), cfg)
    cfg.mixed_precision.bf16 = bf16
    for got, wanted in zip(same_weights.train(Ranks(), cfg, "cuda"), expected, strict=True):
        assert (got.loss, got.grad_norm) == pytest.approx((wanted.loss, wanted.grad_norm), rel=tolerance)


@pytest.mark.parametrize("family", ["deepseek", "hybrid"])
def test_mtp_and_router_losses_do_not_pile_up_from_step_to_step(family):
    cfg = tiny.FAMILIES[family]()
    cfg.optimizer.update(lr=1e-9, min_lr=1e-9)
    first, *_, last = same_weights.train(Ranks(), cfg)
    assert len(first.other_losses) >= 2
    assert last.other_losses == pytest.approx(first.other_losses, rel=0.15)


def test_masked_positions_count_in_neither_the_loss_nor_the_mtp_loss():
    def first_step(scramble):
        with trainer(tiny.deepseek()) as started:
            for batch in started._microbatches:
                batch["loss_mask"][:, 8:] = 0
                if scramble:
                    batch["labels"][:, 8:] = 0
            record = started.step()
        return record.loss, record.other_losses["mtp_1 loss"]

    assert first_step(scramble=True) == first_step(scramble=False)
