"""Megatron-FSDP's shards, under the keys and offsets that a run without it would save.

Megatron-Core's own format for it, `fsdp_dtensor`, has other keys, and only Megatron-FSDP can load it. But each rank
holds whole rows of a parameter, and the common format can store any range of rows. So each rank writes and reads its
own, and nothing is gathered.
"""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core.dist_checkpointing.dict_utils import extract_matching_values, nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.utils import unwrap_model

from perf_recipes.errors import TrainingError
from perf_recipes.runtime.checkpoints.optimizer_state import state_key, state_names

Entries = dict[str, Any]


@dataclasses.dataclass(frozen=True, slots=True)
class _Shard:
    """This rank's rows of one parameter.

    Attributes:
        main: The main weight, a DTensor, which the optimizer updates and the model's weight is cast from.
        pieces: For each range of its flattened local tensor, where that belongs in the checkpoint.
    """

    main: Any
    pieces: list[tuple[slice, Any]]

    def entries(self, values: torch.Tensor, state: str | None = None) -> list[Any]:
        """Views of `values`, as the model's weight or as that `state` of the optimizer."""
        return [
            dataclasses.replace(
                piece,
                key=state_key(state, piece.key) if state else piece.key,
                data=values.view(-1)[where].view(piece.local_shape),
                dtype=values.dtype,
            )
            for where, piece in self.pieces
        ]

    def on_host(self, dtype: torch.dtype) -> torch.Tensor:
        return torch.zeros(_local(self.main).shape, dtype=dtype)


class FsdpState:
    """One rank's view of a model that Megatron-FSDP 1 wraps, and of its optimizer. There is one chunk: no pipeline.

    Attributes:
        module: The model itself.
        others: Its sharded state dict without the parameters: buffers and extra state, which every rank holds whole.
    """

    def __init__(self, chunk: Any, sharded_state_dict: Callable[[Any], Entries]) -> None:
        self._fsdp = chunk.module
        self.module = unwrap_model(self._fsdp.module)
        mains = [main for _, main in chunk.param_and_grad_buffer.optimizer_named_parameters]
        blanks = [torch.empty(main.orig_param.shape, dtype=main.orig_param.dtype, device="meta") for main in mains]
        with _replaced(self._fsdp, mains, blanks):
            entries = sharded_state_dict(self.module)
        storages = set(map(_storage, blanks))
        weights, self.others = extract_matching_values(
            entries, lambda v: isinstance(v, ShardedTensor | ShardedTensorFactory) and _storage(v.data) in storages
        )
        pieces: dict[int, list[Any]] = defaultdict(list)
        for entry in nested_values(weights):
            pieces[_storage(entry.data)] += (
                [entry] if isinstance(entry, ShardedTensor) else nested_values(entry.build())
            )
        self._shards = [
            _shard(chunk.param_and_grad_buffer, main, pieces[_storage(blank)])
            for main, blank in zip(mains, blanks, strict=True)
            if _local(main).numel()
        ]
        self._room: dict[tuple[int, str | None], torch.Tensor] = {}

    def to_save(self, optimizer: Any) -> Entries:
        """Copies on the host of this rank's rows: the model's weights, and the optimizer's state in FP32."""
        entries = []
        for shard in self._shards:
            weight = _local(shard.main).detach().to("cpu", copy=True)
            entries += shard.entries(weight.to(shard.main.orig_param.dtype)) + shard.entries(weight.float(), "param")
            for name in state_names(optimizer)[1:]:
                moment = _moment(optimizer.optimizer, shard.main, name)
                entries += shard.entries(moment.to("cpu", torch.float32, copy=True), name)
        return {str(number): entry for number, entry in enumerate(entries)}

    def to_load(self, optimizer: Any = None) -> Entries:
        """Room on the host for this rank's rows of the optimizer's state or, without one, of the model's weights."""
        entries = []
        for number, shard in enumerate(self._shards):
            for name in state_names(optimizer) if optimizer else [None]:
                self._room[number, name] = shard.on_host(torch.float32 if name else shard.main.orig_param.dtype)
                entries += shard.entries(self._room[number, name], name)
        return {str(number): entry for number, entry in enumerate(entries)}

    @torch.no_grad()
    def restore(self, optimizer: Any = None, updates: int = 0) -> None:
        """Take what was loaded into `to_load(optimizer)`. Every rank must call it."""
        for (number, name), values in self._room.items():
            main = self._shards[number].main
            if name in (None, "param"):
                _local(main).copy_(values)
            else:
                _set_moment(optimizer.optimizer, main, name, values.to(main.device))
        self._room.clear()
        if optimizer:
            _set_step(optimizer.optimizer, updates)
        self._fsdp.install_optimized_model_weights()  # these two are how the optimizer ends a step
        self._fsdp.start_param_sync()

    def current_weights(self) -> Entries:
        """`to_load()`, for a source that lacks some weights: the room holds their present values."""
        entries = self.to_load()
        for (number, _), values in self._room.items():
            values.copy_(_local(self._shards[number].main).detach())
        return entries


@contextlib.contextmanager
def _replaced(fsdp: Any, mains: list[Any], blanks: list[torch.Tensor]) -> Iterator[None]:
    """Put a blank of the whole shape in each parameter's place, so that the modules describe an unsharded model."""
    blank_of = {id(one): blank for main, blank in zip(mains, blanks, strict=True) for one in (main, main.orig_param)}
    before = [(module, dict(module._parameters)) for module in fsdp.modules()]
    was_distributed, fsdp.is_param_fsdp_distributed = fsdp.is_param_fsdp_distributed, True  # or a hook puts in DTensors
    try:
        for module, parameters in before:
            module._parameters.update({name: blank_of[id(one)] for name, one in parameters.items() if one is not None})
        yield
    finally:
        fsdp.is_param_fsdp_distributed = was_distributed
        for module, parameters in before:
            module._parameters.update(parameters)


def _storage(tensor: torch.Tensor) -> int:
    """The same for a tensor and its views."""
    return int(tensor.untyped_storage()._cdata)


def _local(tensor: Any) -> torch.Tensor:
    local: torch.Tensor = getattr(tensor, "_local_tensor", tensor)
    return local


def _held(buffers: Any, parameter: Any) -> tuple[int, int, int]:
    """The range of the flattened parameter that this rank updates, and its place among the ranks with that range."""
    group, ranks = buffers.parameter_groups[buffers.param_to_param_group[parameter]], buffers.dist_index
    if group.sharding_strategy == "no_shard":
        return 0, parameter.numel(), ranks.get_dp_group(group.is_expert_param).rank()
    buffer = group.main_weight_buffer or group.model_weight_buffer
    start, stop = buffer.locate_item_shard_in_global_item(buffer.param_idx[parameter])
    copied = ranks.use_hybrid_fsdp and buffers.ddp_config.outer_dp_sharding_strategy == "no_shard"
    return start, stop, ranks.get_outer_fsdp_group(group.is_expert_param).rank() if copied else 0


def _shard(buffers: Any, main: Any, whole_pieces: list[Any]) -> _Shard:
    """Cut the pieces of a whole parameter, which are views of its blank, down to this rank's rows."""
    start, stop, replica = _held(buffers, main.orig_param)
    pieces, covered = [], set()
    for piece in whole_pieces:
        at, row = piece.data.storage_offset(), piece.data.shape[1:].numel()
        first, last = max(start, at), min(stop, at + piece.data.numel())
        if first >= last or not piece.data.is_contiguous() or (first - at) % row or (last - at) % row:
            continue
        offset = list(piece.global_offset)
        offset[piece.prepend_axis_num] += (first - at) // row
        rows = dataclasses.replace(
            piece,
            data=None,
            local_shape=((last - first) // row, *piece.local_shape[1:]),
            global_offset=tuple(offset),
            axis_fragmentations=None,
            replica_id=(*piece.replica_id[:2], replica),
        )
        pieces.append((slice(first - start, last - start), rows))
        covered.add(range(first, last))
    if sum(map(len, covered)) != _local(main).numel():
        raise TrainingError(
            f"{buffers.param_to_name[main.orig_param]} is not stored by rows, so it cannot be saved or loaded under "
            "Megatron-FSDP. Set --use_megatron_fsdp false."
        )
    return _Shard(main, pieces)


def _moment(inner: Any, main: Any, name: str) -> torch.Tensor:
    """Transformer Engine's Adam may hold it scaled, in fewer bits. There is none before the first update."""
    if name not in inner.state.get(main, ()):
        return torch.zeros(_local(main).shape)
    scaled = hasattr(inner, "get_unscaled_state")
    return _local(inner.get_unscaled_state(main, name) if scaled else inner.state[main][name]).detach()


def _set_moment(inner: Any, main: Any, name: str, values: torch.Tensor) -> None:
    if hasattr(inner, "set_scaled_state"):
        inner.set_scaled_state(main, name, values)
    else:
        inner.state[main][name] = torch.zeros_like(main)
        _local(inner.state[main][name]).copy_(values)


def _set_step(inner: Any, updates: int) -> None:
    """Torch's Adam counts steps by parameter, and Transformer Engine's by group: on the GPU, if it is graphed."""
    if isinstance(inner, torch.optim.Adam | torch.optim.AdamW):
        for main, state in inner.state.items():
            state["step"] = torch.tensor(float(updates), device=main.device)
    else:
        for group in inner.param_groups:
            group["step"] = torch.tensor([updates], dtype=torch.int, device="cuda") if inner.capturable else updates
