"""Whole weights out of a distributed checkpoint, one at a time and without a model or a process group."""

import dataclasses
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlan
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from perf_recipes.runtime.checkpoints.reader import reader
from perf_recipes.runtime.hugging_face.links import Weight, weight_at

_MODEL = ("embedding.", "decoder.", "output_layer.")


class StoredWeights:
    """The model's weights in one checkpoint, but for multi-token prediction's."""

    def __init__(self, checkpoint: Path) -> None:
        self._reader = reader(checkpoint)
        metadata = self._reader.read_metadata()
        self._reader.set_up_storage_reader(metadata, True)
        self._keys: dict[Weight, tuple[str, int, TensorStorageMetadata]] = {}
        self._chunks: dict[Weight, list[ChunkStorageMetadata]] = defaultdict(list)
        for key, stored in metadata.state_dict_metadata.items():
            if key.startswith(_MODEL) and isinstance(stored, TensorStorageMetadata):
                for chunk in stored.chunks:
                    weight, axes = weight_at(key, chunk.offsets)
                    self._keys[weight] = key, axes, stored
                    self._chunks[weight].append(chunk)

    @property
    def weights(self) -> set[Weight]:
        return set(self._keys)

    def read(self, weight: Weight) -> torch.Tensor:
        """The weight, joined from the shards of every rank that held a part."""
        (key, axes, stored), chunks = self._keys[weight], self._chunks[weight]
        shape = stored.size[axes:]
        whole = torch.zeros((1,) * axes + shape, dtype=stored.properties.dtype)
        region = ChunkStorageMetadata(torch.Size([*chunks[0].offsets[:axes], *[0] * len(shape)]), whole.shape)
        items = create_read_items_for_chunk_list(key, dataclasses.replace(stored, chunks=chunks), [region])
        self._reader.read_data(LoadPlan(items), _Into(whole)).wait()
        return whole.view(shape)


class _Into(DefaultLoadPlanner):
    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__()
        self._tensor = tensor

    def lookup_tensor(self, index: Any) -> torch.Tensor:
        return self._tensor
