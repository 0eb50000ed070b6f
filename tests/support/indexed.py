"""Indexed datasets written by Megatron-Core's own writer, and reading them on several ranks."""

import os
from types import SimpleNamespace

import numpy as np
import torch
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

from perf_recipes.runtime.data import StepData


def write(prefix, documents, dtype=np.uint16):
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype)
    for document in documents:
        builder.add_document(torch.tensor(list(document), dtype=torch.int64), [len(document)])
    builder.finalize(f"{prefix}.idx")
    return str(prefix)


def counting(prefix, first, documents, seed=0):
    """Documents of 1 to 40 tokens that count up from `first`, so that an id says where it came from."""
    ends = first + np.cumsum(np.random.default_rng(seed).integers(1, 41, documents))
    return write(prefix, map(range, [first, *ends[:-1]], ends))


def tokens(cfg, steps, split="train", rank=0, size=1):
    """The rank's samples in each of `steps`, as an array by step, microbatch, sample and position."""
    groups = SimpleNamespace(
        dp_gtp_remat=SimpleNamespace(rank=lambda: rank, size=lambda: size),
        cp=SimpleNamespace(rank=lambda: 0, size=lambda: 1),
    )
    data = StepData(cfg, groups, torch.device("cpu"), split)
    with data._reader:  # Wait for the read ahead, since a test may go on to overwrite the mapped files.
        return np.array([[batch["tokens"].numpy() for batch in data.load(step)] for step in steps])


def on_rank(ranks, cfg, caches, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=ranks.rank, world_size=ranks.world_size)
    built, saving = [], np.save
    np.save = lambda path, *args, **options: (built.append(os.fspath(path)), saving(path, *args, **options))
    results = []
    for cache in caches:
        cfg.dataset.path_to_cache = cache[ranks.rank]
        built.clear()
        results.append((tokens(cfg, [1, 2], rank=ranks.rank, size=ranks.world_size), len(built)))
    return results
