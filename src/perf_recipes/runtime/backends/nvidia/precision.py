"""Exceptions to a run's quantized precision, module by module."""

from typing import Any

from megatron.core.quantization.quant_config import GlobMatcher, RecipeConfig

from perf_recipes.config import ConfigContainer

_RECIPES: dict[str, dict[str, str]] = {
    "bf16": {},  # no quantization recipe means the weights' own precision
    "mxfp8": {"fp8_quantization_recipe": "mxfp8"},
}


def quantization_recipe(cfg: ConfigContainer) -> Any:
    """`model.quant_recipe` as the object that Megatron-Core matches module paths against, or `None`."""
    if not cfg.model.quant_recipe:
        return None
    matchers = [GlobMatcher(glob, precision) for glob, precision in cfg.model.quant_recipe.items()]
    configs = {
        precision: {"transformer_engine_config_type": "TEQuantizationParams", "training_recipe": recipe}
        for precision, recipe in _RECIPES.items()
    }
    return RecipeConfig(matchers, configs)
