"""A recipe on another GPU or in another precision than it was tuned for."""

from perf_recipes.config import GPUS
from perf_recipes.config.gpus import is_rack
from perf_recipes.config.precisions import FORMAT_KEYS, named_precision
from perf_recipes.resolve.needs import GENERATIONS, Need, needs
from perf_recipes.resolve.overrides import parse_override
from perf_recipes.resolve.resolution import Resolution
from perf_recipes.tuning import precision_of

_DISPATCHER = "model.moe_flex_dispatcher_backend"


def change_precision(resolution: Resolution, precision: str, why: str) -> None:
    """As if the recipe had been written in `precision`: a backend that lacks it can still switch it off."""
    for key, value in named_precision(precision).items():
        if key in FORMAT_KEYS:
            resolution.typed.pop(key, None)
        resolution.adapt(key, value, why)


def follow_gpu(resolution: Resolution) -> None:
    """Leave out the features that the GPU lacks. The precision decides what is learned, so it is never changed."""
    cfg, name = resolution.config, resolution.config.target.gpu
    if name is None or not is_retargeted(resolution):
        return
    if cfg.get(_DISPATCHER) == "deepep" and is_rack(name):
        resolution.adapt(_DISPATCHER, "hybridep", f"DeepEP expects nodes of 8 GPUs, and {name} is a rack")
    while any(_leave_out(resolution, need) for need in needs(cfg) if need.capability > GPUS[name].compute_capability):
        pass  # What takes a feature's place may be lacking too.


def _leave_out(resolution: Resolution, need: Need) -> bool:
    """Whether anything changed."""
    if need.key in FORMAT_KEYS or resolution.is_typed(need.key):
        return False
    why = f"{need.feature} requires {GENERATIONS[need.capability]} or later"
    return sum(resolution.adapt(*parse_override(word), why) for word in need.without.split()) > 0


def is_retargeted(resolution: Resolution) -> bool:
    """Whether the recipe was tuned for a GPU, and now has another, or another precision."""
    cfg, original = resolution.config, resolution.original
    if original.target.gpu is None or cfg.target.backend == "portable":
        return False
    return cfg.target.gpu != original.target.gpu or precision_of(cfg) != precision_of(original)
