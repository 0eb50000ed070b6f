"""Precisions by name: those of the recipes, and Megatron-Bridge's."""

from typing import Literal, get_args

from perf_recipes.errors import ConfigError

Precision = Literal["bf16", "fp8cs", "fp8mx", "fp8sc", "fp8ds", "nvfp4"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
SECTION = "mixed_precision"
FORMAT_KEYS = tuple(f"{SECTION}.{name}" for name in ("bf16", "fp8", "fp8_recipe", "fp4"))
"""The keys that say which precision it is. A name's other settings give way where the config cannot have them."""


def _edges(first: int, last: int) -> dict[str, object]:
    return {"first_last_layers_bf16": True, "num_layers_at_start_in_bf16": first, "num_layers_at_end_in_bf16": last}


# Each of Megatron-Bridge's names: the precision, and how its settings differ from a recipe's.
_BRIDGE: dict[str, tuple[Precision, dict[str, object]]] = {
    "bf16_mixed": ("bf16", {}),
    "bf16_with_fp8_current_scaling_mixed": ("fp8cs", _edges(1, 1)),
    "bf16_with_fp8_delayed_scaling_mixed": ("fp8ds", {"fp8_amax_history_len": 1024, "fp8_amax_compute_algo": "max"}),
    "bf16_with_fp8_subchannel_scaling_mixed": ("fp8sc", {"fp8_param_gather": False}),
    "bf16_with_mxfp8_mixed": ("fp8mx", {}),
    "bf16_with_nvfp4_mixed": ("nvfp4", {}),
    "nemotron_h_bf16_with_fp8_current_scaling_mixed": ("fp8cs", _edges(2, 2)),
    "nanov2_bf16_with_fp8_current_scaling_mixed": ("fp8sc", _edges(2, 2)),
    "nemotron_3_super_bf16_with_nvfp4_mixed": ("nvfp4", _edges(0, 14)),
}


def precision_fields(precision: Precision) -> dict[str, object]:
    """The `mixed_precision` fields of a recipe. Quantized weights are kept and gathered in their quantized form."""
    # Current scaling gives gradients E5M2's range; the block formats get range from their scales and keep E4M3.
    fp8 = {"fp8cs": "hybrid", "fp8mx": "e4m3", "fp8sc": "hybrid", "fp8ds": "hybrid"}.get(precision)
    edge_layers = int(precision == "fp8cs")  # They count once first_last_layers_bf16 is turned on.
    return {
        "fp8": fp8,
        "fp8_recipe": {"fp8mx": "mxfp8", "fp8sc": "blockwise", "fp8ds": "delayed"}.get(precision, "tensorwise"),
        "fp8_param_gather": fp8 is not None,
        "reuse_grad_buf_for_mxfp8_param_ag": precision == "fp8mx",
        "fp4": "e2m1" if precision == "nvfp4" else None,
        "fp4_param_gather": precision == "nvfp4",
        "num_layers_at_start_in_bf16": edge_layers,
        "num_layers_at_end_in_bf16": edge_layers,
    }


def named_precision(name: object) -> dict[str, object]:
    """What `mixed_precision=NAME` sets, by dotted key. It leaves nothing of the precision that it replaces."""
    text = str(name).lower().replace("-", "_")
    precision = next((one for one in PRECISIONS if one == text.replace("_", "")), None)
    if precision or text == "fp32":
        fields = precision_fields(precision or "bf16")
    elif text in _BRIDGE:
        precision, differences = _BRIDGE[text]
        fields = precision_fields(precision) | {"grad_reduce_in_fp32": True} | differences
    else:
        known = ", ".join([*(one.replace("fp8", "fp8_") for one in PRECISIONS), "fp32", *_BRIDGE])
        cause = "FP16 is not supported" if text.startswith("fp16") else f"Unknown precision {name!r:.80}"
        raise ConfigError(f"{cause}. {SECTION} takes a MixedPrecisionConfig, or one of {known}.", [SECTION])
    plain = {"bf16": text != "fp32", "first_last_layers_bf16": False, "fp8_dot_product_attention": False}
    settings = {f"{SECTION}.{field}": value for field, value in (plain | fields).items()}
    return settings | {"model.quant_recipe": None, "model.fp8_output_proj": False}
