"""Indexed data against Megatron-Core's unmodified datasets, and against files whose ids say where they lie."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from support import indexed, tiny
from support.runs import on_ranks

from perf_recipes import ConfigError
from perf_recipes.data.index_file import IndexedFiles
from perf_recipes.data.splits import documents
from perf_recipes.runtime import indexed_data
from perf_recipes.runtime.data import open_samples

CODE = 30_000  # The first id of the second file.


@pytest.fixture
def files(tmp_path):
    return [indexed.counting(tmp_path / "web", 0, 400), indexed.counting(tmp_path / "code", CODE, 200, seed=1)]


def config(paths, steps=6, **dataset):
    cfg = tiny.llama()
    cfg.model.vocab_size = 60_000
    cfg.train.update(train_iters=steps, eval_iters=2)
    cfg.dataset.update(kind="indexed", paths=paths, split="80,15,5", **dataset)
    return cfg


@pytest.mark.parametrize(("count", "weights"), [(1, None), (2, None), (2, [0.7, 0.3])])
def test_the_first_pass_is_megatrons(files, tmp_path, count, weights):
    cfg = config(files[:count], weights=weights)
    theirs = GPTDatasetConfig(
        random_seed=cfg.rng.seed,
        sequence_length=16,
        blend=(files[:count], weights),
        split="80,15,5",
        path_to_cache=str(tmp_path / "theirs"),
        tokenizer=SimpleNamespace(vocab_size=60_000, eod=0, unique_identifiers={}),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
    )
    train, valid, _ = BlendedMegatronDatasetBuilder(GPTDataset, [48, 16, 2], lambda: True, theirs).build()
    for split, dataset, steps in (("train", train, 6), ("valid", valid, 2)):
        ours = indexed.tokens(cfg, range(1, steps + 1), split).reshape(-1, 16)
        assert np.array_equal(ours, [dataset[number]["tokens"] for number in range(8 * steps)])


@pytest.mark.parametrize("weights", [None, [1.0, 3.0]])
def test_a_longer_run_continues_the_same_order_over_many_passes(files, weights):
    longer = indexed.tokens(config(files, 400, weights=weights), range(1, 401))
    assert np.array_equal(indexed.tokens(config(files, 150, weights=weights), range(1, 151)), longer[:150])
    assert np.array_equal(indexed.tokens(config(files, 400, weights=weights), [333, 7]), longer[[332, 6]])
    assert (longer >= CODE).mean() == pytest.approx(0.75 if weights else 1 / 3, abs=0.001 if weights else 0.03)


def test_each_pass_takes_every_sample_once_and_none_that_is_held_out(files):
    cfg, pair = config(files[:1]), IndexedFiles.open(files[0])
    end_of_train, held_out = (pair.tokens(documents("80,15,5", split, 400)) for split in ("train", "valid"))
    samples, count = open_samples(cfg), (end_of_train - 1) // 16
    passes = np.array([samples[number][:-1] for number in range(3 * count)]).reshape(3, -1)
    assert len(set(passes[0])) == 16 * count
    assert set(passes[0]) == set(passes[1]) == set(passes[2]) <= set(range(end_of_train))
    assert len({tuple(order) for order in passes}) == 3
    assert set(indexed.tokens(cfg, [1, 2], "valid").flat) <= set(range(end_of_train, end_of_train + held_out))


def test_a_damaged_or_stale_cache_is_not_believed(files, tmp_path):
    cfg = config(files, path_to_cache=str(tmp_path / "cache"))
    before = indexed.tokens(cfg, [1, 2])
    arrays = {path: path.read_bytes() for path in (tmp_path / "cache").glob("*/*.npy")}
    assert len(arrays) == 2 * (1 + 3) + 2
    for path, whole in arrays.items():
        path.write_bytes(whole[:-1])
    assert np.array_equal(indexed.tokens(cfg, [1, 2]), before)
    assert {path: path.read_bytes() for path in arrays} == arrays
    indexed.counting(files[0], 0, 400, seed=5)
    fresh = indexed.tokens(config(files, path_to_cache=str(tmp_path / "other")), [1, 2])
    assert np.array_equal(indexed.tokens(cfg, [1, 2]), fresh)
    assert not np.array_equal(fresh, before)


def test_a_folder_that_cannot_be_written_costs_one_warning(files, tmp_path, capsys):
    expected = indexed.tokens(config(files, path_to_cache=str(tmp_path / "cache")), [1, 2])
    (tmp_path / ".perf-recipes-cache").touch()  # Unlike permissions, this stops root too.
    assert np.array_equal(indexed.tokens(config(files), [1, 2]), expected)
    assert capsys.readouterr().err.count("Set --index_mapping_dir to a writable directory") == 1


def test_ranks_share_a_cache_or_do_without(files, tmp_path):
    cfg = config(files, weights=[1.0, 1.0])
    shared, own, none = str(tmp_path / "shared"), str(tmp_path / "own"), f"{files[0]}.bin/cache"
    caches = [(shared, shared), (shared, own), (none, none)]
    results = on_ranks(2, indexed.on_rank, cfg, caches, tmp_path / "store")
    whole = indexed.tokens(cfg, [1, 2])
    for rank, result in enumerate(results):
        assert all(np.array_equal(tokens, whole[:, rank::2]) for tokens, _ in result)
    assert [[saved for _, saved in result] for result in results] == [[10, 0, 0], [0, 10, 0]]


@pytest.mark.parametrize("bad", [60_000, -3])
def test_an_id_outside_the_vocabulary_never_reaches_the_model(tmp_path, monkeypatch, bad):
    prefix = indexed.write(tmp_path / "a", [[1] * 50, [1] * 9 + [bad], [1] * 50, [1] * 50, [1] * 50], np.int32)
    with pytest.raises(ConfigError, match=f"contains token id {bad}, which is outside model.vocab_size=60000"):
        open_samples(config([prefix]))
    monkeypatch.setattr(indexed_data, "_BLOCK_TOKENS", 4)  # as if the file were too large to scan whole
    monkeypatch.setattr(indexed_data, "_SCANNED_BLOCKS", 2)
    samples = open_samples(config([prefix]))
    with pytest.raises(ConfigError, match=f"{Path(prefix)} contains token id {bad}"):
        [samples[number] for number in range(9)]
