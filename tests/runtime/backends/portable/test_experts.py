"""The oracle is Megatron-Core's own loop over experts, which `moe_grouped_gemm=False` selects."""

import itertools

import numpy as np
import pytest
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import apply_factories, apply_factory_merges
from support import same_weights, tiny
from support.initial_weights import initial_weights
from support.runs import on_ranks, trainer

FAMILIES = pytest.mark.parametrize("family", [tiny.deepseek, tiny.hybrid])


def config(family, **model):
    cfg = family()
    cfg.model.update(**model)
    cfg.train.update(train_iters=2, global_batch_size=4)
    return cfg


def checkpoint_entries(started):
    return started.model[0].module.sharded_state_dict(metadata={"dp_cp_group": started.groups.dp_cp})


def stored_pieces(cfg):
    with trainer(cfg) as started:
        entries = checkpoint_entries(started)
    apply_factories(entries)
    return sorted((piece.key, piece.global_shape, piece.global_offset) for piece in nested_values(entries))


@FAMILIES
def test_checkpoints_hold_the_same_pieces_as_megatrons_experts(family):
    assert stored_pieces(config(family)) == stored_pieces(config(family, moe_grouped_gemm=False))


def test_stored_pieces_merge_back_into_the_weight():
    with trainer(config(tiny.deepseek)) as started:
        name = "decoder.layers.1.mlp.experts.linear_fc1.weight"
        factory = checkpoint_entries(started)[name]
    loaded = apply_factory_merges({name: [piece.data for piece in factory.build()]}, {name: factory})
    assert loaded[name].equal(factory.data)


@FAMILIES
@pytest.mark.parametrize("recompute", [{}, {"recompute_granularity": "selective", "recompute_modules": ["moe_act"]}])
def test_training_matches_megatrons_experts(family, recompute):
    expected = same_weights.train(None, config(family, moe_grouped_gemm=False))
    for ours, theirs in zip(same_weights.train(None, config(family, **recompute)), expected, strict=True):
        assert (ours.loss, ours.grad_norm) == pytest.approx((theirs.loss, theirs.grad_norm), rel=1e-5)


@pytest.mark.parametrize("split", ["expert_model_parallel_size", "expert_tensor_parallel_size"])
def test_ranks_start_with_different_shards_and_equal_replicas(split):
    cfg = config(tiny.deepseek, tensor_model_parallel_size=2, sequence_parallel=True, **{split: 2})
    ranks = on_ranks(2, initial_weights, cfg)
    experts = [expert for rank in ranks for expert in rank["decoder.layers.1.mlp.experts.linear_fc1.weight"]]
    assert not any(np.array_equal(*pair) for pair in itertools.combinations(experts, 2))
    assert np.std(experts) == pytest.approx(cfg.model.init_method_std, rel=0.1)
    assert np.array_equal(*(rank["decoder.layers.1.self_attention.linear_q_down_proj.weight"] for rank in ranks))
