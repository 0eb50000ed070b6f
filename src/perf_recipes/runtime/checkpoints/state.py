"""What a checkpoint holds of a trainer: weights, optimizer state and random number generators."""

import io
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
from perf_recipes.runtime.checkpoints.optimizer_state import OptimizerState
from perf_recipes.runtime.checkpoints.reader import plain_objects_only, reader
from perf_recipes.runtime.checkpoints.store import Manifest
from perf_recipes.runtime.trainer import Trainer


def layout(trainer: Trainer) -> str:
    """Equal for two runs only if each rank draws the same random numbers in both."""
    sizes = " ".join(f"{name}={getattr(trainer.groups, name).size()}" for name in ("tp", "cp", "pp", "ep", "expt_tp"))
    return f"{trainer.backend.device.type} ranks={dist.get_world_size()} {sizes}"


def weights(trainer: Trainer) -> dict[str, Any]:
    """The model's sharded state. Transformer Engine's extra state holds something only under delayed scaling."""
    metadata = {"dp_cp_group": trainer.groups.dp_cp, "singleton_local_shards": False}
    state = {
        f"model{index}": chunk.sharded_state_dict(metadata=metadata)
        for index, chunk in enumerate(unwrap_model(trainer.model))
    }
    precision = trainer.cfg.mixed_precision
    if precision.fp8 and precision.fp8_recipe == "delayed":
        return state
    return {name: {k: v for k, v in entries.items() if "_extra_state" not in k} for name, entries in state.items()}


def to_save(trainer: Trainer) -> dict[str, Any]:
    """Every rank must call it, while each holds the updated weights."""
    state = weights(trainer)
    optimizer = OptimizerState(trainer.optimizer, trainer.model, state).to_save()
    return {**state, "optimizer": optimizer, "rng": _for_this_rank(_generators(trainer.backend.device))}


def load(trainer: Trainer, path: Path, manifest: Manifest) -> None:
    """Give a new trainer the checkpoint's weights, optimizer state and random number generators."""
    state = weights(trainer)
    optimizer = OptimizerState(trainer.optimizer, trainer.model, state)
    state["optimizer"] = optimizer.to_load()
    if manifest.layout == layout(trainer):
        state["rng"] = _for_this_rank(None)
    loaded = _load_with_weights(trainer, state, path)
    optimizer.restore(loaded.get("optimizer", {}), manifest.updates)
    if "rng" in loaded:
        _set_generators(loaded["rng"], trainer.backend.device)


def load_weights(trainer: Trainer, path: Path) -> None:
    """Take the model alone."""
    _load_with_weights(trainer, weights(trainer), path)


def _load_with_weights(trainer: Trainer, state: dict[str, Any], path: Path) -> dict[str, Any]:
    stored = reader(path).read_metadata().state_dict_metadata
    # Scaling histories are absent when the checkpoint's run had another precision.
    state, _ = extract_matching_values(state, lambda v: not isinstance(v, ShardedObject) or v.unique_key in stored)
    with plain_objects_only():
        loaded: dict[str, Any] = dist_checkpointing.load(state, str(path), validate_access_integrity=False)
    for index, chunk in enumerate(unwrap_model(trainer.model)):
        entries = loaded.get(f"model{index}", {})
        for extra in nested_values({key: value for key, value in entries.items() if "_extra_state" in key}):
            if torch.is_tensor(extra) and extra.numel():  # Transformer Engine will unpickle it without restriction
                SafeUnpickler(io.BytesIO(extra.cpu().numpy().tobytes())).load()
        outcome = chunk.load_state_dict(entries, strict=False)
        if unmatched := [key for key in (*outcome.missing_keys, *outcome.unexpected_keys) if "_extra_state" not in key]:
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
