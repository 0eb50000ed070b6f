"""Typed settings that this model has no use for, or that the parameter and FLOP counts do not know about."""

from collections.abc import Iterator

from perf_recipes.checks.findings import Problem, setting, warning
from perf_recipes.config.layers import decoder_symbols, mtp_symbols
from perf_recipes.resolve import Resolution

_UNCOUNTED = (
    "model.attention_output_gate",
    "model.experimental_attention_variant",
    "model.enable_mhc_connections",
)


def problems(resolution: Resolution) -> Iterator[Problem]:
    """These are warnings, since one set of overrides is often given to several models."""
    from perf_recipes.config.megatron_fields import LATENT_ATTENTION_ONLY

    cfg = resolution.config
    kinds = decoder_symbols(cfg) + mtp_symbols(cfg)
    for key in filter(resolution.changed, resolution.typed):
        latent = key in LATENT_ATTENTION_ONLY and key not in ("model.rotary_base", "model.rotary_percent")
        missing = {
            "latent attention": latent and not cfg.model.multi_latent_attention,
            "MoE layers": key.startswith("model.moe_") and key != "model.moe_layer_freq" and "E" not in kinds,
            "Mamba layers": key.startswith("model.mamba_") and "M" not in kinds,
        }
        for part in filter(missing.get, missing):
            message = f"{setting(cfg, key)} has no effect, because the model has no {part}. Leave it out."
            yield warning("unused-setting", (key,), message)
    recomputed = cfg.model.recompute_modules if cfg.model.recompute_modules is not None else ["core_attn"]
    key, asked = "model.recompute_modules", resolution.changed("model.recompute_modules", "model.recompute_granularity")
    fused = cfg.model.attention_backend not in ("unfused", "local")
    if asked and fused and cfg.model.recompute_granularity == "selective" and "core_attn" in recomputed:
        message = f"core_attn in {key} saves almost nothing: fused attention never stores its scores."
        yield warning("idle-recompute", (key,), f"{message} Recompute mlp, moe_act or layernorm instead.")
    for key in filter(cfg.get, _UNCOUNTED):
        message = f"The parameter and FLOP counts do not allow for {setting(cfg, key)}. Compare runs by step time."
        yield warning("uncounted", (key,), message)
