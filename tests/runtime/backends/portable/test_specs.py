"""A model option takes effect or is refused by name. It is never passed over."""

import pytest
from support import same_weights, tiny
from support.runs import trainer

from perf_recipes.runtime.megatron_config import transformer_config
from perf_recipes.runtime.trainer import Trainer


def changed(family, settings):
    cfg = family()
    cfg.model.update(**settings)
    cfg.train.update(train_iters=1, global_batch_size=2)
    return cfg


def first_step(cfg):
    (record,) = same_weights.train(None, cfg)
    return record.loss, record.grad_norm


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (tiny.llama, {"window_size": [4, 4]}),
        (tiny.llama, {"attn_logit_softcapping": 30.0}),
        (tiny.deepseek, {"q_lora_rank": None}),
        (tiny.hybrid, {"use_mamba_mem_eff_path": False}),
    ],
)
def test_refused(family, settings):
    with trainer(tiny.llama()) as started, pytest.raises(NotImplementedError, match=f"model.{next(iter(settings))}"):
        cfg = changed(family, settings)
        Trainer(cfg, transformer_config(cfg, transformer_impl="local"), started.backend, started.groups)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (tiny.llama, {"qk_layernorm": True}),
        (tiny.llama, {"add_bias_linear": True}),
        (tiny.llama, {"normalization": "LayerNorm"}),
        (tiny.llama, {"layernorm_zero_centered_gamma": True}),
        (tiny.llama, {"activation_func": "gelu"}),
        (tiny.llama, {"attention_dropout": 0.5}),
        (tiny.deepseek, {"activation_func_clamp_value": 0.1}),
        (tiny.deepseek, {"q_lora_rank": None, "qk_layernorm": False}),
    ],
)
def test_changes_the_model(family, settings):
    loss, norm = first_step(changed(family, settings))
    assert 5 < loss < 7
    assert norm != pytest.approx(first_step(changed(family, {}))[1], rel=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"moe_token_dispatcher_type": "allgather"},
        {"moe_shared_expert_overlap": True},
        {"recompute_granularity": "selective", "recompute_modules": ["core_attn", "layernorm", "mlp", "moe"]},
        {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1},
    ],
)
def test_leaves_the_numbers_alone(settings):
    expected = first_step(changed(tiny.deepseek, {}))
    assert first_step(changed(tiny.deepseek, settings)) == pytest.approx(expected, rel=1e-5)
