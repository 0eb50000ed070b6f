"""Finding recipes: by name, by model and GPU, in a saved YAML file, or in the user's own Python file."""

import difflib
import inspect
import runpy
from collections.abc import Iterable
from pathlib import Path

from perf_recipes.config import GPUS, ConfigContainer, load_config
from perf_recipes.errors import ConfigError
from perf_recipes.recipe_index import function, modules
from perf_recipes.tuning import PRECISIONS, RecipeName

__all__ = ["list_recipes", "load_recipe"]

_GPU_SYNONYMS = {"vr200": "vrnvl72"}
# Where the full-scale recipe is not the largest: the larger ones only repeat it with a scaled batch.
_FULL_SCALE = {"llama3_8b": (8,), "nemotronh_56b": (64,), "qwen3_30b_a3b": (8, 16)}


def list_recipes(model: str | None = None, gpu: str | None = None, precision: str | None = None) -> list[RecipeName]:
    """Every recipe in the package, or those of a model or family (qwen3_30b_a3b, qwen3), a GPU and a precision."""
    found = sorted(map(RecipeName.parse, modules()), key=lambda r: (r.model, r.gpu, r.num_gpus, r.name))
    if model is not None:
        models = dict.fromkeys(recipe.model for recipe in found)
        wanted = model.lower().replace("-", "_")
        found = [r for r in found if f"{r.model}_".startswith(f"{wanted}_") or wanted in _family_names(r)]
        if not found:
            raise ConfigError(f"Unknown model {model}. Choose from {', '.join(models)}.", ["-m"])
    gpu, precision = gpu and gpu_name(gpu), precision and precision_name(precision)
    return [recipe for recipe in found if gpu in (None, recipe.gpu) and precision in (None, recipe.precision)]


def _family_names(recipe: RecipeName) -> tuple[str, ...]:
    package = modules()[recipe.name].split(".")[1]
    return (package, "nemotron") if package == "nemotronh" else (package,)


def has_recipe(name: str) -> bool:
    """Whether the catalogue has a recipe of this name."""
    return name in modules()


def is_saved_config(spec: str) -> bool:
    """Whether `spec` names a YAML file."""
    return spec.lower().endswith((".yaml", ".yml"))


def load_recipe(spec: str) -> ConfigContainer:
    """The config for a recipe's name (with or without `_config`), a saved YAML file, or `file.py:function`."""
    if is_saved_config(spec):
        return load_config(spec)
    if spec.endswith(".py") or ".py:" in spec:
        return _load_from_file(spec)
    name = spec.removesuffix("_config")
    if name not in modules():
        nearest = nearest_recipes(name)
        if name.endswith("_pretrain") and nearest:  # as Megatron-Bridge names its library recipes
            cause = (
                f"{spec} is not a performance recipe, and only those are here. The nearest are {', '.join(nearest)}."
            )
        else:
            cause = f"Unknown recipe {spec}." + (f" Did you mean {nearest[0]}?" if nearest else "")
        raise ConfigError(f"{cause} Give a recipe's name, a saved .yaml config, or file.py:function.", ["--recipe"])
    return function(name)()


def nearest_recipes(name: str) -> list[str]:
    """For a misspelt name the likeliest; for a model, the smallest plain recipe of the nearest one on a few GPUs."""
    model, _, rest = name.partition("_pretrain")
    if rest:
        return difflib.get_close_matches(name, modules(), n=1, cutoff=0.4)
    recipes = sorted(list_recipes(), key=lambda r: (bool(r.variant), r.precision != "bf16", r.num_gpus))
    closest = difflib.get_close_matches(model, dict.fromkeys(r.model for r in recipes), n=1, cutoff=0.4)
    on_each = {r.gpu: r.name for r in reversed(recipes) if r.model in closest}
    return [on_each[gpu] for gpu in GPUS if gpu in on_each][:3]


def _load_from_file(spec: str) -> ConfigContainer:
    """An exception in the user's own code keeps its traceback, which is what locates it."""
    path, _, name = spec.rpartition(":")
    if not path.endswith(".py") or not name:
        raise ConfigError(f"{spec} names no function. Write FILE.py:FUNCTION.", ["--recipe"])
    if not Path(path).is_file():
        raise ConfigError(f"There is no file {path}. Check the path.", ["--recipe"])
    namespace = runpy.run_path(path)
    build = namespace.get(name) or namespace.get(f"{name}_config")
    if not callable(build):
        defined = [key for key, value in namespace.items() if getattr(value, "__module__", "") == namespace["__name__"]]
        raise ConfigError(f"{path} has no function {name}. It defines: {', '.join(defined) or 'none'}.", ["--recipe"])
    try:
        inspect.signature(build).bind()
    except TypeError:
        raise ConfigError(
            f"{spec} has required arguments, but a recipe function must take none.", ["--recipe"]
        ) from None
    cfg = build()
    if not isinstance(cfg, ConfigContainer):
        raise ConfigError(f"{spec} returned {type(cfg).__name__}. It must return a ConfigContainer.", ["--recipe"])
    cfg.target.recipe = name.removesuffix("_config")
    return cfg


def gpu_name(text: str) -> str:
    """The GPU that `-g` names."""
    return _one_of("GPU", "-g", _GPU_SYNONYMS.get(text.lower(), text.lower()), GPUS)


def precision_name(text: str) -> str:
    """The precision that `-c` names, as recipe names spell it: fp8_mx is fp8mx."""
    return _one_of("precision", "-c", text.lower().replace("_", ""), PRECISIONS, typed=text)


def model_name(family: str | None, size: str | None, prefix: str | None) -> str:
    """The model that `-m FAMILY -s SIZE` or `[-m FAMILY] -mr PREFIX` names."""
    families = {recipe.model: modules()[recipe.name].split(".")[1] for recipe in list_recipes()}
    matches = [
        model
        for model, package in families.items()
        if (family is None or family in (package, model) or model.startswith(f"{family}_"))
        and (size is None or model.endswith(f"_{size}"))
        and prefix in (None, model)
    ]
    if len(matches) == 1:
        return matches[0]
    given = {flag: value for flag, value in {"-m": family, "-s": size, "-mr": prefix}.items() if value}
    typed = " ".join(f"{flag} {value}" for flag, value in given.items())
    problem = f"{typed} matches several models" if matches else f"Unknown model {typed}"
    raise ConfigError(f"{problem}. Give -mr with one of {', '.join(matches or families)}.", given)


def find_recipe(model: str, gpu: str, precision: str, variant: str | None = None, num_gpus: int | None = None) -> str:
    """The name of the recipe for exactly `num_gpus` if there is one, and otherwise of the full-scale recipe."""
    found = [recipe for recipe in list_recipes() if recipe.model == model]
    for flag, part, wanted in (("-g", "gpu", gpu), ("-c", "precision", precision), ("-cv", "variant", variant)):
        offered = sorted({getattr(recipe, part) or "none" for recipe in found})
        if wanted not in (getattr(recipe, part) for recipe in found):
            where = model if part == "gpu" else f"{model} on {gpu}"
            message = f"There is no recipe for {where} with {flag} {wanted or 'none'}. Choose from {', '.join(offered)}"
            if part != "variant":
                nearest = closest_recipe(model, gpu, precision, num_gpus)
                message += (
                    f", or retarget one, untuned: --recipe {nearest} -g {gpu} -c {precision.replace('fp8', 'fp8_')}"
                )
            raise ConfigError(f"{message}.", [flag])
        found = [recipe for recipe in found if getattr(recipe, part) == wanted]
    return max(found, key=lambda r: (r.num_gpus == num_gpus, r.num_gpus in _FULL_SCALE.get(model, ()), r.num_gpus)).name


def closest_recipe(model: str, gpu: str, precision: str, num_gpus: int | None) -> str:
    """The model's recipe that needs the least retargeting."""
    found = (recipe for recipe in list_recipes() if recipe.model == model)
    return min(found, key=lambda recipe: _distance(recipe, gpu, precision, num_gpus)).name


def _distance(recipe: RecipeName, gpu: str, precision: str, num_gpus: int | None) -> tuple[float, ...]:
    """A recipe that fits a GPU's memory is the likeliest to run on it."""
    surplus = GPUS[recipe.gpu].memory_gib - GPUS[gpu].memory_gib
    gpus = abs(recipe.num_gpus - (num_gpus or 0))
    return bool(recipe.variant), max(surplus, 0), abs(surplus), recipe.precision != precision, gpus


def _one_of(noun: str, flag: str, value: str, choices: Iterable[str], typed: str | None = None) -> str:
    if value not in choices:
        spelt = ", ".join(choice.replace("fp8", "fp8_") for choice in choices)
        raise ConfigError(f"Unknown {noun} {flag} {typed or value}. Choose from {spelt}.", [flag])
    return value
