"""Megatron-Bridge's ways to write a value, and its keys that stand for several of ours."""

import os
import re
from collections.abc import Callable, Mapping, Sequence

from perf_recipes.config.precisions import FORMAT_KEYS, SECTION, named_precision
from perf_recipes.config.values import conform, show
from perf_recipes.errors import ConfigError

LAYOUT_SYMBOLS = {"embedding": "E", "decoder": "t", "mtp": "m", "loss": "L"}
_ZERO_IS_NEVER = ("checkpoint.save_interval", "train.eval_interval")
_NO_OVERLAP = {
    "comm_overlap.tp_comm_overlap": False,
    "comm_overlap.tp_comm_overlap_cfg": None,
    "comm_overlap.overlap_moe_expert_parallel_comm": False,
    "comm_overlap.delay_wgrad_compute": False,
}
_NUMBER = re.compile(r"-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def plain_value(key: str, value: object) -> object:
    """`value` as the canonical `key` stores it."""
    if key == "model.cuda_graph_modules" and not isinstance(value, list | tuple):  # As Megatron-Core reads it.
        return [] if value in (None, "full") else str(getattr(value, "name", value)).split(",")
    if key == "model.pipeline_model_parallel_layout" and isinstance(value, list | tuple):
        return "|".join(_stage(key, stage) for stage in value)
    if key in _ZERO_IS_NEVER and type(value) is int and value == 0:
        return None
    if key == "checkpoint.ckpt_format" and value == "fsdp_dtensor":  # Megatron-FSDP runs write the one format too.
        return "torch_dist"
    return value


def _stage(key: str, layers: object) -> str:
    if not isinstance(layers, list | tuple) or not all(str(layer) in LAYOUT_SYMBOLS for layer in layers):
        raise ConfigError(
            f"A stage of {key} must be a list of {', '.join(LAYOUT_SYMBOLS)}, not {show(layers):.80}.", [key]
        )
    return "".join(LAYOUT_SYMBOLS[layer] for layer in layers)


def split_blend(words: Sequence[object], name: str) -> tuple[list[object], list[float] | None]:
    """The paths and weights of a blend as Megatron writes it: `0.7 web 0.3 code`, or the paths alone."""
    is_weight = [bool(_NUMBER.fullmatch(str(word))) for word in words]
    if not any(is_weight):
        return list(words), None
    if is_weight != [True, False] * (len(words) // 2):
        raise ConfigError(
            f"{name} takes a weight before every path, or before none: 0.7 web 0.3 code. "
            "Write a path that is a number as ./NAME.",
            ["dataset.paths", "dataset.weights"],
        )
    return list(words[1::2]), [float(str(word)) for word in words[::2]]


def _indexed(paths: object, weights: object) -> dict[str, object]:
    return {"dataset.kind": "indexed" if paths else "mock", "dataset.paths": paths, "dataset.weights": weights}


def _data_path(value: object) -> dict[str, object]:
    words = value.split() if isinstance(value, str) else [value] if isinstance(value, os.PathLike) else value or []
    if not isinstance(words, list | tuple):
        raise ConfigError("dataset.data_path must be a prefix, or a list like [0.7,web,0.3,code].", ["dataset.paths"])
    return _indexed(*split_blend(words, "dataset.data_path"))


def _blend(value: object) -> dict[str, object]:
    if value is None:
        return _indexed([], None)
    if not (isinstance(value, list | tuple) and len(value) == 2 and isinstance(value[0], list | tuple)):
        raise ConfigError(
            "dataset.blend must be the prefixes and their weights: [[web,code],[0.7,0.3]], or [[web],null].",
            ["dataset.paths"],
        )
    return _indexed(*value)


def _variables(value: object) -> dict[str, object]:
    if not isinstance(value, Mapping):
        raise ConfigError("env_vars must be a mapping like {NAME:1}. Set one with env_vars.NAME=1.", ["env_vars"])
    return {
        f"env_vars.{name}": str(one).lower() if isinstance(one, bool | float) else one for name, one in value.items()
    }


def _no_overlap(value: object) -> dict[str, object]:
    if value is not None:
        raise ConfigError(f"comm_overlap must be a CommOverlapConfig or null, not {value!r:.80}.", ["comm_overlap"])
    return dict(_NO_OVERLAP)


def _padded_layout(value: object) -> dict[str, object]:
    padded = conform("optimizer.use_layer_wise_param_layout", value, bool)
    return {"optimizer.layer_wise_param_layout": "padded" if padded else "compact"}


SHORTHANDS: dict[str, Callable[[object], dict[str, object]]] = {
    SECTION: named_precision,
    "comm_overlap": _no_overlap,
    "env_vars": _variables,
    "dataset.data_path": _data_path,
    "dataset.blend": _blend,
    "optimizer.use_layer_wise_param_layout": _padded_layout,
}


def settings_of(key: str, value: object) -> list[tuple[str, object, str | None]]:
    """Each key and value that `key=value` sets, with a reason where it only follows from the rest."""
    if key not in SHORTHANDS:
        return [(key, value, None)]
    why = f"follows {key}={value}" if key == SECTION else None
    return [(name, one, None if name in FORMAT_KEYS else why) for name, one in SHORTHANDS[key](value).items()]
