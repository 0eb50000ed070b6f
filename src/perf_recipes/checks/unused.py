"""Typed settings that this model has no use for, or that the parameter and FLOP counts do not know about."""

from collections.abc import Iterator

from perf_recipes.findings import Problem, setting, warning
from perf_recipes.model.layers import KINDS
from perf_recipes.model.spec import ModelSpec
from perf_recipes.resolve import Resolution


def problems(resolution: Resolution, spec: ModelSpec) -> Iterator[Problem]:
    """These are warnings, since one set of overrides is often given to several models."""
    cfg = resolution.config
    absent = [kind for kind in KINDS if not any(isinstance(layer, kind) for layer in spec.layers)]
    for key in filter(resolution.changed, resolution.typed):
        for kind in (kind for kind in absent if key.startswith("model.") and kind.owns(key.removeprefix("model."))):
            message = f"{setting(cfg, key)} has no effect, because the model has no {kind.title} layers. Leave it out."
            yield warning("unused-setting", (key,), message)
    recomputed = cfg.model.recompute_modules if cfg.model.recompute_modules is not None else ["core_attn"]
    key, asked = "model.recompute_modules", resolution.changed("model.recompute_modules", "model.recompute_granularity")
    fused = cfg.model.attention_backend not in ("unfused", "local")
    if asked and fused and cfg.model.recompute_granularity == "selective" and "core_attn" in recomputed:
        message = f"core_attn in {key} saves almost nothing: fused attention never stores its scores."
        yield warning("idle-recompute", (key,), f"{message} Recompute mlp, moe_act or layernorm instead.")
    for key in spec.unmodelled():
        message = f"Counts and predictions do not allow for {setting(cfg, key)}. Compare runs by step time."
        yield warning("uncounted", (key,), message)
