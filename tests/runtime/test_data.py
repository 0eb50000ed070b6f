from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import tiny
from support.runs import trainer

from perf_recipes.runtime.data import CountingTokens, StepData, SyntheticTokens, TextBytes


def groups(dp=(0, 1), cp=(0, 1)):
    def group(rank, size):
        return SimpleNamespace(rank=lambda: rank, size=lambda: size)

    return SimpleNamespace(dp_gtp_remat=group(*dp), cp=group(*cp))


@settings(max_examples=40, derandomize=True, deadline=None)
@given(parts=st.lists(st.binary(min_size=1, max_size=30), min_size=1, max_size=5), length=st.integers(1, 12))
def test_each_pass_over_text_takes_every_sequence_once(tmp_path_factory, parts, length):
    parts = [*parts, bytes(range(length))]  # enough for one sequence
    folder, text = tmp_path_factory.mktemp("text"), b"".join(parts)
    paths = [folder / str(index) for index in range(len(parts))]
    for path, part in zip(paths, parts, strict=True):
        path.write_bytes(part)
    expected = sorted(text[at : at + length + 1] for at in range(0, len(text) - length, length))
    samples = TextBytes([str(path) for path in paths], length, seed=1)
    for start in (len(expected), 0):
        assert sorted(samples[start + n].tobytes() for n in range(len(expected))) == expected


def test_passes_differ_in_order(tmp_path):
    (tmp_path / "a").write_bytes(bytes(range(201)))
    samples = TextBytes([str(tmp_path / "a")], 2, seed=1)
    assert [samples[n][0] for n in range(100)] != [samples[100 + n][0] for n in range(100)]


def test_synthetic_tokens_cover_the_vocabulary_and_repeat_by_number():
    samples = SyntheticTokens(vocab_size=7, seq_length=500, seed=3)
    assert set(samples[0]) == set(range(7))
    assert np.array_equal(samples[4], samples[4])
    assert not np.array_equal(samples[4], samples[5])


@pytest.mark.parametrize(("vocabulary", "length"), [(128256, 8192), (256, 128), (7, 1)])
def test_counting_tokens_are_stretches_of_megatrons_mock_documents(vocabulary, length):
    samples, end = CountingTokens(vocabulary, length, seed=3), vocabulary - 1
    tokens = np.stack([samples[number] for number in range(200)])
    assert tokens.shape == (200, length + 1) and np.array_equal(tokens[4], samples[4])
    this, following = tokens[:, :-1], tokens[:, 1:]
    assert ((following == (this + 1) % vocabulary) | (following == end) | ((this == end) & (following == 1))).all()
    assert len(set(tokens[:, 0])) > min(vocabulary, 200) / 2
    if vocabulary > 4096:  # documents have from 1 to 4,095 tokens
        assert tokens.size / (tokens == end).sum() == pytest.approx(2048, rel=0.1)


@pytest.mark.parametrize(("tokens", "learnt"), [("counting", True), ("uniform", False)])
def test_a_model_learns_the_default_synthetic_tokens(tokens, learnt):
    cfg = tiny.llama()
    assert cfg.dataset.mock_tokens == "counting"
    cfg.dataset.mock_tokens, cfg.model.num_layers, cfg.optimizer.lr = tokens, 1, 0.02
    cfg.train.update(train_iters=40, micro_batch_size=8)
    cfg.scheduler.lr_decay_iters = 40
    with trainer(cfg) as started:
        *_, last = started.steps()
    assert (last.loss < np.log(256) / 2) == learnt


def test_ranks_take_microbatches_in_turn_and_labels_are_the_next_tokens():
    cfg, cpu = tiny.llama(), torch.device("cpu")
    whole = StepData(cfg, groups(), cpu).load(2)
    for rank in range(2):
        for got, wanted in zip(StepData(cfg, groups(dp=(rank, 2)), cpu).load(2), whole[rank::2], strict=True):
            assert torch.equal(got["tokens"], wanted["tokens"])
            assert torch.equal(got["labels"][:, :-1], got["tokens"][:, 1:])
    assert not torch.equal(whole[0]["tokens"], StepData(cfg, groups(), cpu).load(1)[0]["tokens"])


def test_context_parallel_ranks_take_an_early_and_a_late_piece():
    cfg, cpu = tiny.llama(), torch.device("cpu")
    whole = StepData(cfg, groups(), cpu).load(1)[0]
    for rank, columns in enumerate([[0, 1, 2, 3, 12, 13, 14, 15], [4, 5, 6, 7, 8, 9, 10, 11]]):
        part = StepData(cfg, groups(cp=(rank, 2)), cpu).load(1)[0]
        assert all(torch.equal(part[key], whole[key][:, columns]) for key in whole)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(size=st.integers(5, 256), held_out=st.integers(1, 60))
def test_text_for_validation_is_never_trained_on(tmp_path_factory, size, held_out):
    path = tmp_path_factory.mktemp("text") / "a"
    path.write_bytes(bytes(range(size)))
    train, valid = (
        {int(samples[n][0]) for n in range(128)}
        for split in ("train", "valid")
        for samples in [TextBytes([str(path)], 2, 1, f"{100 - held_out},{held_out}", split)]
    )
    assert max(train) < min(valid)
    assert train | valid == set(range(0, size - 2, 2))
    assert abs(len(valid) - len(train | valid) * held_out / 100) < 1


def test_synthetic_validation_batches_are_their_own_and_repeat():
    cfg, cpu = tiny.llama(), torch.device("cpu")
    valid = StepData(cfg, groups(), cpu, "valid")
    assert torch.equal(valid.load(1)[0]["tokens"], valid.load(1)[0]["tokens"])
    assert not torch.equal(valid.load(1)[0]["tokens"], StepData(cfg, groups(), cpu).load(1)[0]["tokens"])
