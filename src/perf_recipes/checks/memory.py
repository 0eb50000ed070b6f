"""What plainly cannot fit: weights, gradients and optimizer state that are larger than the GPU."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from perf_recipes.checks.findings import Problem, error, setting
from perf_recipes.config import GPUS, ConfigContainer
from perf_recipes.config.arithmetic import expert_grid_size, model_parallel_size
from perf_recipes.memory import STATE_SHARE, state_gib
from perf_recipes.resolve.shape import EP, PP, TP

_GPUS = "target.num_gpus"


def problems(cfg: ConfigContainer) -> Iterator[Problem]:
    """For a config whose grids and pipeline are sound."""
    if cfg.target.gpu is None or cfg.target.proxy == "local":
        return
    needed, present = state_gib(cfg), GPUS[cfg.target.gpu].memory_gib
    if needed <= present:
        return
    keys = (TP, PP, *([EP] if cfg.model.num_moe_experts else []), _GPUS)
    message = (
        f"Weights, gradients and optimizer state take at least {needed:,.0f} GiB on each GPU, and {cfg.target.gpu} "
        f"has {present:.0f} ({', '.join(setting(cfg, key) for key in keys)})."
    )
    layout, size = _smallest_layout(cfg, present * STATE_SHARE)
    words = " ".join(f"{key}={value}" for key, value in layout.items())
    advice = f"Try {words}, where they take about {size:.0f} GiB." if layout else "Shrink the model."
    yield error("static-memory", keys, f"{message} {advice}", layout)


def _smallest_layout(cfg: ConfigContainer, room: float) -> tuple[dict[str, object], float]:
    """On the fewest GPUs, the least splitting that leaves `room`. Tensor parallelism stays inside a node."""
    trial, model = cfg.copy(), cfg.model
    trial.model.update(pipeline_model_parallel_layout=None, virtual_pipeline_model_parallel_size=None)
    trial.model.hybrid_layer_pattern = model.hybrid_layer_pattern and model.hybrid_layer_pattern.replace("|", "")
    groups = math.gcd(model.num_query_groups, model.mamba_num_groups if model.is_hybrid_model else 0)
    sizes = itertools.product(
        [size for size in (1, 2, 4, 8) if groups % size == 0 and size <= cfg.target.gpus_per_node],
        [size for size in (1, 2, 4, 8, 16, 32) if size <= model.num_layers],
        [size for size in dict.fromkeys((cfg.get(EP), 8, 32, 64)) if (model.num_moe_experts or 1) % size == 0],
    )
    layouts = sorted(sizes, key=lambda layout: (layout[2] != cfg.get(EP), layout[0] * layout[1], layout[1]))
    for doubling, layout in itertools.product(range(11), layouts):
        values: dict[str, Any] = dict(zip((TP, PP, EP), layout, strict=True)) | {_GPUS: cfg.target.num_gpus << doubling}
        for key, value in values.items():
            trial.set(key, value)
        tiles = values[_GPUS] % math.lcm(model_parallel_size(trial), expert_grid_size(trial)) == 0
        if tiles and (size := state_gib(trial)) <= room:
            return {key: value for key, value in values.items() if value != cfg.get(key)}, size
    return {}, 0
