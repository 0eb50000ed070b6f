"""The optimizer's state, one parameter at a time, under the keys of Megatron-Core's fully reshardable format.

Megatron-Core's own writer for that format gathers the whole state on every data-parallel rank's host, 12 bytes for
each parameter, and its loader restores the step count for one Adam implementation only. Here each parameter's state
goes to one rank, and is stored in FP32 whichever optimizer holds it, so that any layout and backend can load it.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory, get_checkpoint_parameter_id
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from megatron.core.utils import unwrap_model

from perf_recipes.runtime.optimizer import has_one_owner, optimizer_parts

Tensors = dict[str, torch.Tensor]


class OptimizerState:
    """A view of one rank's optimizer. `weights` is the model's sharded state dict, whose sharding the state takes."""

    def __init__(self, optimizer: Any, chunks: list[Any], weights: dict[str, Any]) -> None:
        self._parts = [part for part in optimizer_parts(optimizer) if not part.is_stub_optimizer]
        self._chunks = chunks
        self._sharding = {
            get_checkpoint_parameter_id(entry.data): entry
            for entry in nested_values(weights)
            if isinstance(entry, ShardedTensor | ShardedTensorFactory)
        }
        for chunk, entries in zip(unwrap_model(chunks), weights.values(), strict=True):
            self._sharding |= _fused_projections(chunk, entries)

    def to_save(self) -> dict[int, Any]:
        """Copies on the host of the parameters' state that this rank is to write. Every rank must call it."""
        shards: dict[int, Any] = {}
        taken: dict[Any, list[int]] = {}
        for number, (part, parameter, held) in enumerate(self._slots()):
            state = _read(part, parameter, held) if held else {}
            if not isinstance(part, DistributedOptimizer):
                copies = {name: values.to("cpu", copy=True) for name, values in state.items()}
                shards[number] = self._sharded(parameter, copies, 0 if has_one_owner(parameter) else None)
                continue
            group = part.data_parallel_group
            loads = taken.setdefault(group, [0] * group.size())
            writer = loads.index(min(loads))
            loads[writer] += parameter.numel()
            whole = {name: _gather(state.get(name), held, parameter, group, writer) for name in state_names(part)}
            if group.rank() == writer:
                shards[number] = self._sharded(parameter, whole, part.distributed_optimizer_instance_id)
        return shards

    def to_load(self) -> dict[int, Any]:
        """Room for the state of each parameter that this rank holds a part of."""
        return {
            number: self._sharded(parameter, {name: torch.zeros(parameter.shape) for name in state_names(part)}, None)
            for number, (part, parameter, held) in enumerate(self._slots())
            if held
        }

    def restore(self, loaded: dict[int, Tensors], updates: int) -> None:
        """Take what was loaded into `to_load()`. The model's weights must be in place."""
        self._allocate(updates)
        for number, (part, parameter, held) in enumerate(self._slots()):
            if held:
                _write(part, parameter, held, {k: v.reshape(-1)[held] for k, v in loaded[number].items()})
        for part in self._parts:
            if to_devices := getattr(part.optimizer, "_sync_hdo_state_to_sub_optimizers", None):
                to_devices()  # an optimizer that is offloaded to the host keeps copies

    def _slots(self) -> Iterator[tuple[Any, Any, slice | None]]:
        """Each parameter with its optimizer, and the range of it that this rank updates."""
        for part in self._parts:
            if isinstance(part, DistributedOptimizer):
                for parameter in (parameter for buffer in part.buffers for parameter in buffer.param_index_map):
                    if parameter in part.model_param_gbuf_map:
                        held = part._get_model_param_range_map(parameter)["param"]
                        yield part, parameter, slice(held.start, held.end)
                    else:
                        yield part, parameter, None
            else:
                updated = set(map(id, part.get_parameters()))
                for parameter in (parameter for chunk in self._chunks for parameter in chunk.parameters()):
                    if id(_main(parameter)) in updated:
                        yield part, parameter, slice(0, parameter.numel())

    def _sharded(self, parameter: Any, state: Tensors, replica: int | None) -> dict[str, Any]:
        entry = self._sharding[id(parameter)]
        changes: dict[str, Any] = {"dtype": torch.float32} if isinstance(entry, ShardedTensor) else {}
        if replica is not None:  # in place of the data-parallel rank, since only one of those holds it
            changes["replica_id"] = (*entry.replica_id[:2], replica)
        return {
            name: dataclasses.replace(
                entry, key=state_key(name, entry.key), data=values.reshape(entry.data.shape), **changes
            )
            for name, values in state.items()
        }

    def _allocate(self, updates: int) -> None:
        """Optimizers make their state at their first step. Torch's counts steps by parameter, and NVIDIA's by group."""
        for part in self._parts:
            inner = part.optimizer
            is_adam = "exp_avg" in state_names(part)
            if isinstance(inner, torch.optim.Adam | torch.optim.AdamW) or not is_adam:
                for main in part.get_parameters():
                    inner.state[main] = {name: torch.zeros_like(main) for name in state_names(part)[1:]}
                    if is_adam:
                        inner.state[main]["step"] = torch.tensor(float(updates), device=main.device)
            elif isinstance(part, DistributedOptimizer):
                skeleton = part.state_dict()
                for group in skeleton["optimizer"]["param_groups"]:
                    group["step"] = updates
                part.load_state_dict(skeleton)
            else:
                part.init_state_fn(inner, part.config)
                for group in inner.param_groups:
                    group["step"] = updates


def _fused_projections(chunk: Any, entries: dict[str, Any]) -> Iterator[tuple[int, Any]]:
    """Under `mla_down_proj_fusion` one parameter is stored as two weights, and neither entry names the parameter."""

    def split(parts: list[Any], key: str, whole: torch.Tensor, replica_id: Any, _: object) -> list[Any]:
        prefix = key.removesuffix(parts[0].key)
        return [
            dataclasses.replace(part, key=prefix + part.key, data=rows, dtype=rows.dtype, replica_id=replica_id)
            for part, rows in zip(parts, torch.split(whole, [part.local_shape[0] for part in parts]), strict=True)
        ]

    for name, module in chunk.named_modules():
        if fused := getattr(module, "linear_qkv_down_proj", None):
            parts = [entries[f"{name}.linear_{kind}_down_proj.weight"] for kind in ("q", "kv")]
            build = functools.partial(split, parts)
            yield (
                id(fused.weight),
                ShardedTensorFactory(parts[0].key, fused.weight, build, torch.cat, parts[0].replica_id),
            )


def state_key(name: str, weight_key: str) -> str:
    return f"optimizer.state.{name}.{weight_key}"


def state_names(part: Any) -> tuple[str, ...]:
    """The main weight, then the moments."""
    if part.config.optimizer == "sgd":
        return ("param", "momentum_buffer") if part.config.sgd_momentum else ("param",)
    if hasattr(part.optimizer, "orthogonalize"):  # Muon. The Adam beside it has the same config.
        return "param", "momentum_buffer"
    return "param", "exp_avg", "exp_avg_sq"


def _main(parameter: Any) -> Any:
    return getattr(parameter, "main_param", parameter)


def _held(part: Any, parameter: Any) -> Tensors:
    if isinstance(part, DistributedOptimizer):
        state: Tensors = part._get_main_param_and_optimizer_states(parameter)
        return state
    return {"param": _main(parameter), **part.optimizer.state[_main(parameter)]}


def _read(part: Any, parameter: Any, held: slice) -> Tensors:
    state = _held(part, parameter)
    if state["param"].dtype == torch.int16:
        state["param"] = join_remainder(parameter.detach().reshape(-1)[held], state["param"])
    return {name: state[name].detach().reshape(-1).float() for name in state_names(part)}


@torch.no_grad()
def _write(part: Any, parameter: Any, held: slice, values: Tensors) -> None:
    state = _held(part, parameter)
    values = {name: value.to(state[name].device, copy=True) for name, value in values.items()}
    if state["param"].dtype == torch.int16:
        values["param"] = remainder(parameter.detach().reshape(-1)[held], values["param"])
    if isinstance(part, DistributedOptimizer):
        part._set_main_param_and_optimizer_states(parameter, values)
    else:
        for name, value in values.items():
            state[name].copy_(value.view_as(state[name]))


def _gather(piece: torch.Tensor | None, held: slice | None, parameter: Any, group: Any, writer: int) -> torch.Tensor:
    """The whole of one state tensor, on the writer's host. Ranks' pieces are summed as integers, to keep every bit."""
    whole = torch.zeros(parameter.numel(), device=parameter.device)
    if piece is not None:
        whole[held] = piece
    if group.size() > 1:
        dist.reduce(whole.view(torch.int32), dist.get_global_rank(group, writer), group=group)
    return whole.cpu() if group.rank() == writer else torch.empty(0)


def join_remainder(weight: torch.Tensor, low_bits: torch.Tensor) -> torch.Tensor:
    """Transformer Engine keeps an FP32 master weight as the signed difference of its bits from the BF16 weight's."""
    return (weight.float().view(torch.int32) + low_bits).view(torch.float32)


def remainder(weight: torch.Tensor, master: torch.Tensor) -> torch.Tensor:
    """The reverse. A tie that torch rounded to even is one out of range, and costs the master its last bit."""
    return (master.view(torch.int32) - weight.float().view(torch.int32)).clamp(-(2**15), 2**15 - 1).to(torch.int16)
