"""In a rehearsal process: everything that a loop has built and set, as text by name."""

import enum
import functools
import gc
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from megatron.core import config as megatron_flags
from megatron.core import tensor_parallel, tuning
from megatron.core.quantization.quant_config import RecipeConfig
from megatron.core.transformer.pipeline_parallel_layer_layout import PipelineParallelLayerLayout
from megatron.core.utils import get_model_config, unwrap_model

from perf_recipes.runtime.optimizer import optimizer_parts

_PLAIN = (bool, int, float, str, type(None), torch.dtype, enum.Enum)


def text(value: Any) -> str:
    """Equal for equal settings, whichever process made them."""
    if isinstance(value, enum.Enum):
        return value.name if not isinstance(value.value, str) else value.value
    if isinstance(value, float):
        return f"{value:.9g}"
    if isinstance(value, _PLAIN):
        return str(value)
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(text, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(sorted(f"{key}: {text(item)}" for key, item in value.items())) + "}"
    if isinstance(value, functools.partial):
        plain = {key: item for key, item in value.keywords.items() if isinstance(item, _PLAIN)}
        return text(value.func) + (text(plain) if plain else "")
    if isinstance(value, PipelineParallelLayerLayout):  # less the string or list that it was read from
        return text(value.layout)
    if isinstance(value, RecipeConfig):  # less its globs: each module shows what they chose for it
        return text(value.configs)
    if hasattr(value, "__name__"):
        return value.__name__
    if type(value).__module__.startswith("megatron.core.") and not callable(value):
        return type(value).__name__ + text(vars(value))
    return type(value).__name__


def of_run(chunks: list[Any], optimizer: Any, schedule: Any, environment: dict[str, str]) -> dict[str, str]:
    """`environment` is the process's before the loop began."""
    facts = {
        **{f"model.{key}": value for key, value in vars(get_model_config(chunks[0])).items()},
        **{f"ddp.{key}": value for key, value in vars(chunks[0].ddp_config).items()},
        **{f"optimizer.{key}": value for key, value in vars(optimizer.config).items()},
        **{f"env_vars.{name}": value for name, value in os.environ.items() if value != environment.get(name)},
        **dict(_parameter_groups(optimizer)),
        **dict(_schedule(schedule)),
        **dict(_modules(chunks)),
        "process.seed": torch.initial_seed(),
        "process.rng_tracker": type(tensor_parallel.get_cuda_rng_tracker()),
        "process.deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
        "process.float32_matmul_precision": torch.get_float32_matmul_precision(),
        "process.triton_autotuning": getattr(tuning.active_policy(), "mode", None),
        "process.megatron_experimental": megatron_flags.is_experimental_enabled(),
        "process.automatic_gc": gc.isenabled(),
    }
    return {key: text(value) for key, value in facts.items()}


def _parameter_groups(optimizer: Any) -> Iterator[tuple[str, Any]]:
    for part, one in enumerate(optimizer_parts(optimizer)):
        yield f"parameter_groups.{part}", [type(one), type(one.optimizer)]
        for index, group in enumerate(one.param_groups):
            sizes = {"params": len(group["params"]), "numel": sum(weight.numel() for weight in group["params"])}
            yield from ((f"parameter_groups.{part}.{index}.{key}", value) for key, value in (group | sizes).items())


def _schedule(schedule: Any) -> Iterator[tuple[str, Any]]:
    """Its lengths are left to the caller, since one loop counts steps and the other samples."""
    for key in ("init_lr", "max_lr", "min_lr", "lr_decay_style", "start_wd", "end_wd", "wd_incr_style"):
        yield f"scheduler.{key}", getattr(schedule, key)
    if schedule.lr_decay_style == "WSD":
        yield "scheduler.lr_wsd_decay_style", schedule.lr_wsd_decay_style


def schedule_lengths(schedule: Any, per_step: int) -> dict[str, str]:
    """In steps."""
    keys = ["lr_warmup_steps", "lr_decay_steps"] + ["wsd_decay_steps"] * (schedule.lr_decay_style == "WSD")
    return {f"scheduler.{key}": text(getattr(schedule, key) / per_step) for key in keys}


def _modules(chunks: list[Any]) -> Iterator[tuple[str, Any]]:
    """Each module's class, plain attributes and tensors. Numbered siblings share a name, and list their values."""
    found: defaultdict[str, list[str]] = defaultdict(list)
    for chunk in chunks:
        found["modules.wrapper"].append(type(chunk).__name__)
        for path, module in unwrap_model(chunk).named_modules():
            path = re.sub(r"\d+(?=\.|$)", "N", path) if ".layers." in f".{path}" else path or "model"
            found[f"modules.{path}"].append(type(module).__name__)
            for key, value in vars(module).items():
                if (isinstance(value, _PLAIN) and not key.startswith("_")) or key == "te_quant_params":
                    found[f"modules.{path}.{key}"].append(text(value))
            for key, weight in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                described = f"{type(weight).__name__} {weight.dtype} {tuple(weight.shape)}"
                found[f"parameters.{path}.{key.rstrip('0123456789')}"].append(described)
    for key, values in found.items():
        yield key, f"{len(values)} x {values[0]}" if len(set(values)) == 1 else values
