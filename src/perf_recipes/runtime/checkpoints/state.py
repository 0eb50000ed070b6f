"""What a checkpoint holds of a trainer: weights, optimizer state and random number generators."""

import functools
import io
import warnings
from collections.abc import Container
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, tensor_parallel
from megatron.core.dist_checkpointing.dict_utils import extract_matching_values, nested_values
from megatron.core.dist_checkpointing.mapping import ShardedObject
from megatron.core.safe_globals import SafeUnpickler
from megatron.core.tensor_parallel.random import convert_cuda_rng_state
from megatron.core.utils import unwrap_model

from perf_recipes.errors import TrainingError
from perf_recipes.runtime.checkpoints.fsdp import FsdpState
from perf_recipes.runtime.checkpoints.optimizer_state import OptimizerState
from perf_recipes.runtime.checkpoints.reader import plain_objects_only, reader
from perf_recipes.runtime.checkpoints.store import Manifest
from perf_recipes.runtime.trainer import Trainer


def layout(trainer: Trainer) -> str:
    """Equal for two runs only if each rank draws the same random numbers in both."""
    sizes = " ".join(f"{name}={getattr(trainer.groups, name).size()}" for name in ("tp", "cp", "pp", "ep", "expt_tp"))
    return f"{trainer.backend.device.type} ranks={dist.get_world_size()} {sizes}"


def weights(trainer: Trainer) -> dict[str, Any]:
    """The sharded state of a model that Megatron-FSDP does not wrap."""
    return {f"model{index}": _entries(trainer, chunk) for index, chunk in enumerate(unwrap_model(trainer.model))}


def _entries(trainer: Trainer, module: Any) -> dict[str, Any]:
    """Transformer Engine's extra state holds something only under delayed scaling."""
    metadata = {"dp_cp_group": trainer.groups.dp_cp, "singleton_local_shards": False}
    precision = trainer.cfg.mixed_precision
    delayed = precision.fp8 and precision.fp8_recipe == "delayed" and trainer.cfg.target.backend != "portable"
    return {k: v for k, v in module.sharded_state_dict(metadata=metadata).items() if delayed or "_extra_state" not in k}


def _fsdp_state(trainer: Trainer) -> FsdpState | None:
    """None without Megatron-FSDP."""
    if not trainer.cfg.ddp.use_megatron_fsdp:
        return None
    return FsdpState(trainer.model[0], functools.partial(_entries, trainer))


def to_save(trainer: Trainer) -> dict[str, Any]:
    """Every rank must call it, while each holds the updated weights."""
    if fsdp := _fsdp_state(trainer):
        state = {"model0": fsdp.others, "shards": fsdp.to_save(trainer.optimizer)}
    else:
        state = weights(trainer)
        state["optimizer"] = OptimizerState(trainer.optimizer, trainer.model, state).to_save()
    return {**state, "rng": _for_this_rank(_generators(trainer.backend.device) | {"backend": trainer.duties.state()})}


def load(trainer: Trainer, path: Path, manifest: Manifest) -> None:
    """Give a new trainer the checkpoint's weights, optimizer state and random number generators."""
    rng = {"rng": _for_this_rank(None)} if manifest.layout == layout(trainer) else {}
    if fsdp := _fsdp_state(trainer):
        loaded = _load_shards(fsdp, {"shards": fsdp.to_load(trainer.optimizer), **rng}, path)
        fsdp.restore(trainer.optimizer, manifest.updates)
    else:
        state = weights(trainer)
        optimizer = OptimizerState(trainer.optimizer, trainer.model, state)
        loaded = _load_into(unwrap_model(trainer.model), {**state, "optimizer": optimizer.to_load(), **rng}, path)
        optimizer.restore(loaded.get("optimizer", {}), manifest.updates)
    if "rng" in loaded:
        _set_generators(loaded["rng"], trainer.backend.device)
        trainer.duties.restore(loaded["rng"].get("backend", {}))


def load_weights(trainer: Trainer, path: Path) -> None:
    """Take the model alone."""
    if fsdp := _fsdp_state(trainer):
        _load_shards(fsdp, {"shards": fsdp.to_load()}, path)
        fsdp.restore()
    else:
        _load_into(unwrap_model(trainer.model), weights(trainer), path)


def _load_shards(fsdp: FsdpState, state: dict[str, Any], path: Path) -> dict[str, Any]:
    return _load_into(
        [fsdp.module],
        {"model0": fsdp.others, **state},
        path,
        dict(fsdp.module.named_parameters(remove_duplicate=False)),
    )


def _load_into(modules: list[Any], state: dict[str, Any], path: Path, apart: Container[str] = ()) -> dict[str, Any]:
    """`apart` names the parameters that the modules' own entries in `state` leave out."""
    stored = reader(path).read_metadata().state_dict_metadata
    # Scaling histories are absent when the checkpoint's run had another precision.
    state, _ = extract_matching_values(state, lambda v: not isinstance(v, ShardedObject) or v.unique_key in stored)
    with plain_objects_only(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The argument order of load has been changed")  # torch, to Megatron-Core
        loaded: dict[str, Any] = dist_checkpointing.load(state, str(path), validate_access_integrity=False)
    for index, module in enumerate(modules):
        entries = loaded.get(f"model{index}", {})
        for extra in nested_values({key: value for key, value in entries.items() if "_extra_state" in key}):
            if torch.is_tensor(extra) and extra.numel():  # Transformer Engine will unpickle it without restriction
                SafeUnpickler(io.BytesIO(extra.cpu().numpy().tobytes())).load()
        outcome = module.load_state_dict(entries, strict=False)
        keys = (*outcome.missing_keys, *outcome.unexpected_keys)
        if unmatched := [key for key in keys if "_extra_state" not in key and key not in apart]:
            raise TrainingError(
                f"{path} does not match the model; missing or unexpected keys: {', '.join(unmatched[:5])}."
            )
    return loaded


def _for_this_rank(data: Any) -> Any:
    return ShardedObject("rng_state", data, (dist.get_world_size(),), (dist.get_rank(),))


def _generators(device: torch.device) -> dict[str, Any]:
    tracked = tensor_parallel.get_cuda_rng_tracker().get_states()
    return {
        "cpu": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        "tracked": {name: convert_cuda_rng_state(state).clone() for name, state in tracked.items()},
    }


def _set_generators(saved: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(saved["cpu"])
    if device.type == "cuda":
        torch.cuda.set_rng_state(saved["cuda"], device)
    for name, state in tensor_parallel.get_cuda_rng_tracker().get_states().items():
        if name in saved["tracked"]:  # in place, because CUDA graphs know a generator by its identity
            (state.set_state if isinstance(state, torch.Generator) else state.copy_)(saved["tracked"][name])
