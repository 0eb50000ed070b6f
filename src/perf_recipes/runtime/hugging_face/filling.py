"""From safetensors into one model chunk, led by the keys and offsets under which it would be saved."""

from collections import defaultdict
from typing import Any

import torch
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_inplace
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.utils import unwrap_model

from perf_recipes.errors import ConfigError
from perf_recipes.runtime.checkpoints.fsdp import FsdpState
from perf_recipes.runtime.hugging_face.links import Link, Weight, weight_at
from perf_recipes.runtime.hugging_face.tensor_files import TensorFiles

_NOT_IMPORTED = "mtp."


@torch.no_grad()
def fill(chunk: Any, files: TensorFiles, by_name: dict[str, list[Link]]) -> None:
    """Multi-token prediction layers are left as they are."""
    source = _Source(files, by_name)
    if not chunk.ddp_config.use_megatron_fsdp:
        _fill(model := unwrap_model(chunk), _entries(model), source)
        return
    fsdp = FsdpState(chunk, _entries)
    for shard in fsdp.current_weights().values():
        if not shard.key.startswith(_NOT_IMPORTED):
            shard.data.copy_(source.read(shard))
    _fill(fsdp.module, fsdp.others, source)
    fsdp.restore()


def _entries(model: Any) -> Any:
    return model.sharded_state_dict(metadata={"dp_cp_group": model.pg_collection.dp_cp})


def _fill(model: Any, entries: dict[str, Any], source: "_Source") -> None:
    """One parameter at a time passes through the host, whole, so that a quantized one gets the right scales."""
    state = {}
    for name, entry in entries.items():
        if not isinstance(entry, ShardedTensor | ShardedTensorFactory) or entry.key.startswith(_NOT_IMPORTED):
            continue
        if isinstance(entry, ShardedTensor):
            values = source.read(entry)
        else:
            blank = torch.empty(entry.data.shape, dtype=entry.data.dtype)
            pieces = entry.build_fn(entry.key, blank, entry.replica_id, entry.flattened_range)
            values = entry.merge_fn(dict_list_map_inplace(source.read, pieces))
        values = values.to(entry.data.device)
        state[name] = entry.data.detach().copy_(values) if values.shape == entry.data.shape else values
    # Most entries are the parameters themselves. Some fused and sharded modules hand out copies, and take them back.
    model.load_state_dict(state, strict=False)


class _Source:
    def __init__(self, files: TensorFiles, by_name: dict[str, list[Link]]) -> None:
        self._files, self._by_name = files, by_name
        self._by_weight: dict[Weight, list[Link]] = defaultdict(list)
        for links in by_name.values():
            for link in links:
                self._by_weight[link.weight].append(link)

    def read(self, shard: Any) -> torch.Tensor:
        """A shard's values. Rows that only pad it are zero."""
        weight, axes = weight_at(shard.key, shard.global_offset)
        if weight not in self._by_weight:
            raise ConfigError(
                f"the checkpoint has no tensor for {shard.key}. Remove the override that adds this weight."
            )
        first, *offsets = shard.global_offset[axes:]
        values = torch.zeros(shard.local_shape, dtype=shard.dtype)
        columns = [slice(at, at + size) for at, size in zip(offsets, values.shape[1:], strict=True)]
        for link in self._by_weight[weight]:
            self._check_shape(link, shard.global_shape[axes + 1 :])
            rows = torch.as_tensor(link.rows) - first
            (wanted,) = torch.where((rows >= 0) & (rows < len(values)))
            if not len(wanted):
                continue
            start, stop = int(wanted[0]), int(wanted[-1]) + 1
            if link.stacked:
                part = self._files.expert(link.name, weight.expert or 0)[start:stop]
            else:
                part = self._files.rows(link.name, link.at + start, link.at + stop)
            part = part.float() - link.plus if link.plus else part
            values[rows[wanted]] = part[:, *columns][wanted - start].to(values.dtype)
        return values

    def _check_shape(self, link: Link, columns: tuple[int, ...]) -> None:
        links = self._by_name[link.name]
        rows = links[-1].at + len(links[-1].rows)
        expected = (len(links), *columns, rows) if link.stacked else (rows, *columns)
        if (found := self._files.shapes[link.name]) != expected:
            raise ConfigError(
                f"{link.name} has the shape {list(found)}, but config.json implies {list(expected)}. Use weights that "
                "match that config.json."
            )
