import copy
import pickle

import pytest

from perf_recipes import ConfigContainer, ConfigError
from perf_recipes.config.spellings import ALIASES
from perf_recipes.llama.common import llama3_8b


def test_other_spellings_lead_to_one_field():
    cfg = llama3_8b()
    cfg.dataset.seq_length = 512
    cfg.set("ddp.overlap_grad_reduce", False)
    cfg.mixed_precision.params_dtype = "torch.float32"
    assert cfg.model.seq_length == cfg.flat()["dataset.seq_length"] == 512
    assert cfg.comm_overlap.overlap_grad_reduce is False
    assert (cfg.mixed_precision.bf16, cfg.optimizer.bf16, cfg.model.pipeline_dtype) == (False, False, "float32")


def test_every_alias_leads_to_a_stored_key_and_is_not_one():
    stored = ConfigContainer().flat(aliases=False)
    assert set(ALIASES.values()) <= set(stored)
    assert not set(ALIASES) & set(stored)


@pytest.mark.parametrize("duplicate", [ConfigContainer.copy, copy.deepcopy, lambda c: pickle.loads(pickle.dumps(c))])
def test_a_copy_shares_nothing(duplicate):
    cfg = llama3_8b()
    cfg.set("model.qk_clip", True)
    before, other = cfg.flat(), duplicate(cfg)
    assert other == cfg
    other.dataset.seq_length = 1
    other.model.cuda_graph_modules.append("attn")
    other.model.qk_clip = False
    assert other.model.seq_length == 1
    assert cfg.flat() == before


def test_a_borrowed_section_stays_with_its_owner():
    first, second = llama3_8b(), llama3_8b()
    second.dataset = first.dataset
    first.dataset.seq_length = 7
    assert (first.model.seq_length, second.model.seq_length) == (7, 8192)


def test_a_misspelt_attribute_is_an_error_with_the_nearest_name():
    cfg = llama3_8b()
    assert not hasattr(cfg.model, "hiden_size")
    with pytest.raises(AttributeError, match=r"Did you mean model\.hidden_size"):
        cfg.model.hiden_size = 1
    with pytest.raises(AttributeError, match="no section 'modle'"):
        cfg.modle = cfg.model


def test_megatrons_other_fields_have_its_defaults_until_set():
    cfg = llama3_8b()
    assert cfg.get("optimizer.sgd_momentum") == 0.9
    assert "optimizer.sgd_momentum" not in cfg.flat()
    cfg.optimizer.sgd_momentum = 0
    assert cfg.flat()["optimizer.sgd_momentum"] == 0.0


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model.hidden_size", True),
        ("model.hidden_size", 1.5),
        ("model.hidden_size", 0),
        ("model.num_layers", 10**9),
        ("model.sequence_parallel", 1),
        ("model.moe_layer_freq", [0, 2]),
        ("model.softmax_type", "other"),
        ("model.qk_clip", "yes"),
        ("optimizer.lr", float("nan")),
        ("optimizer.lr", float("inf")),
        ("model.params_dtype", "float16"),
        ("env_vars.NCCL_DEBUG", ["INFO"]),
    ],
)
def test_a_wrong_value_is_refused_and_changes_nothing(key, value):
    cfg = llama3_8b()
    with pytest.raises(ConfigError, match=f"{key} must be"):
        cfg.set(key, value)
    assert cfg == llama3_8b()
