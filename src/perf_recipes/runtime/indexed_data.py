"""Megatron's `.bin` and `.idx` files, cut into samples and blended by Megatron-Core's own datasets.

Two things differ from Megatron-LM. It shuffles all of a run's passes over a file together, so a longer run has another
order; here it orders one pass, and later passes rearrange that one. And its cache is trusted by path and written in
place, so stale or half-written files are read; here the arrays go through `IndexCache`.
"""

import logging
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from megatron.core.datasets.blended_dataset import BlendedDataset
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

from perf_recipes.config import ConfigContainer
from perf_recipes.data.index_file import IndexedFiles
from perf_recipes.data.splits import Split
from perf_recipes.errors import ConfigError
from perf_recipes.runtime.index_cache import Arrays, IndexCache

_CACHE_FOLDER = ".perf-recipes-cache"
_BLOCK_TOKENS, _SCANNED_BLOCKS = 2**20, 256
_SPLITS = ("train", "valid", "test")


class IndexedTokens:
    """The first `count` samples of a split. Every rank must build it: the first goes ahead and fills the cache."""

    def __init__(self, cfg: ConfigContainer, split: Split, count: int) -> None:
        dataset = cfg.dataset
        is_first = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
        cache = IndexCache(
            Path(dataset.path_to_cache or Path(dataset.paths[0]).parent / _CACHE_FOLDER), quiet=not is_first
        )
        with _without_cache_warnings():
            parts = [_build_part(cfg, prefix, split, cache) for prefix in dataset.paths]
            for part in parts:  # After the barrier, so that every rank stops with the same words.
                part.require_in_vocabulary(part.extreme_ids)
            self._dataset = parts[0]
            if len(parts) > 1:
                weights = dataset.weights or [part.per_pass for part in parts]
                self._dataset = BlendedMegatronDatasetBuilder.build_generic_dataset(
                    _Blend, lambda: True, True, parts, weights, count, parts[0].config
                )

    def __getitem__(self, number: int) -> npt.NDArray[np.int64]:
        ids: npt.NDArray[np.int64] = self._dataset[number]["ids"]
        return ids


@dataclass(kw_only=True)
class _Config(GPTDatasetConfig):
    wanted: Split
    cache: IndexCache
    scanned_blocks: int

    @property
    def split_matrix(self) -> list[tuple[float, float] | None]:
        """The other splits are not built, so they may be empty."""
        return [ends if name == self.wanted else None for name, ends in zip(_SPLITS, super().split_matrix, strict=True)]


def _build_part(cfg: ConfigContainer, prefix: str, split: Split, cache: IndexCache) -> Any:
    config = _Config(
        random_seed=cfg.rng.seed,
        sequence_length=cfg.model.seq_length,
        blend=([prefix], None),
        split=cfg.dataset.split,
        path_to_cache="",  # With None it would choose a folder of its own.
        tokenizer=SimpleNamespace(vocab_size=cfg.model.vocab_size, unique_identifiers={}),  # Nothing is tokenized.
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
        wanted=split,
        cache=cache,
        scanned_blocks=max(_SCANNED_BLOCKS // len(cfg.dataset.paths), 1),
    )
    return BlendedMegatronDatasetBuilder(_Passes, [None] * 3, lambda: True, config).build()[_SPLITS.index(split)]


class _Passes(GPTDataset):
    """One file's samples, pass after pass."""

    def _build_document_sample_shuffle_indices(self) -> Arrays:
        config, paths = self.config, [Path(self.dataset_path + ending).resolve() for ending in (".bin", ".idx")]
        files = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
        (self.extreme_ids,) = config.cache.get((files, config.scanned_blocks), 1, self._scan)
        key = (files, config.split, config.wanted, config.random_seed, config.sequence_length)
        indices: Arrays = config.cache.get(key, 3, super()._build_document_sample_shuffle_indices)
        self.per_pass = len(indices[2])
        return indices

    def _scan(self) -> Arrays:
        files = IndexedFiles.open(self.dataset_path)
        blocks = (np.frombuffer(raw, files.typecode) for raw in files.blocks(self.config.scanned_blocks, _BLOCK_TOKENS))
        return [np.array([(block.min(), block.max()) for block in blocks], dtype=np.int64)]

    def require_in_vocabulary(self, ids: npt.NDArray[np.int64]) -> None:
        """On a GPU, an id beyond the embedding is an unexplained device assertion, or silently a row of zeros."""
        vocab_size, low, high = self.config.tokenizer.vocab_size, int(ids.min()), int(ids.max())
        if low < 0 or high >= vocab_size:
            raise ConfigError(
                f"The data at {self.dataset_path} contains token id {low if low < 0 else high}, which is outside "
                f"model.vocab_size={vocab_size}. Set --vocab_size to the vocabulary size of the tokenizer that "
                "produced the data.",
                ["model.vocab_size", "dataset.paths"],
            )

    def __len__(self) -> int:
        return sys.maxsize

    def __getitem__(self, number: int) -> dict[str, npt.NDArray[np.int64]]:
        this_pass, place = divmod(int(number), self.per_pass)
        if this_pass:  # The samples are shuffled already, so a stride through them is a new order that takes no memory.
            stride, start = map(
                int, np.random.default_rng([self.config.random_seed, this_pass]).integers(2**62, size=2)
            )
            while math.gcd(stride, self.per_pass) != 1:
                stride += 1
            place = (start + stride * place) % self.per_pass
        ids = self._query_document_sample_shuffle_indices(place)[0]
        self.require_in_vocabulary(ids)
        return {"ids": ids}


class _Blend(BlendedDataset):
    """Each sample comes from the file that is furthest behind its share, so a longer blend starts as a shorter one."""

    def _build_indices(self) -> Arrays:
        indices: Arrays = self.config.cache.get((list(self.weights), self.size), 2, super()._build_indices)
        return indices


@contextmanager
def _without_cache_warnings() -> Iterator[None]:
    """Megatron-Core warns that it cannot save the indices, which are saved here instead."""
    logger = logging.getLogger("megatron.core.datasets")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
