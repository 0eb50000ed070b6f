"""The recipe for a Hugging Face model, when the command line names none."""

import math

from perf_recipes import catalog
from perf_recipes.config import ConfigContainer, parameter_count
from perf_recipes.config.hf_architectures import family_of
from perf_recipes.resolve.hf_model import read_architecture


def suitable_recipe(source: str, revision: str | None, gpu: str, precision: str, num_gpus: int | None) -> str:
    """Of the catalogue's models with the same kinds of layer, the one nearest in size, and its nearest recipe."""
    family, values = read_architecture(source, revision)
    models = {recipe.model for recipe in catalog.list_recipes()}
    recipes = [catalog.closest_recipe(model, gpu, precision, num_gpus) for model in sorted(models)]
    alike = {name: cfg for name in recipes if family_of(cfg := catalog.load_recipe(name)) == family}

    def distance(cfg: ConfigContainer) -> float:
        """A layout for a larger model wastes some speed, and one for a smaller model does not fit."""
        (other := cfg.copy()).model.update(**values)
        surplus = math.log(parameter_count(cfg) / parameter_count(other))
        return max(surplus, -4 * surplus)

    return min(alike, key=lambda name: (round(distance(alike[name]), 2), f"_{gpu}_{precision}" not in name, name))
