"""Dotted overrides, read by Hydra's grammar."""

from collections.abc import Sequence

from perf_recipes.config import ConfigContainer
from perf_recipes.config.container import ENV_PREFIX, canonical_key
from perf_recipes.config.idioms import SHORTHANDS
from perf_recipes.errors import ConfigError
from perf_recipes.resolve.environment import variable_value
from perf_recipes.resolve.resolution import Resolution, begin_stage

# Their values are full of characters that mean something to Hydra, so they are taken as typed unless quoted.
_NOTATIONS = (
    "model.pipeline_model_parallel_layout",
    "model.hybrid_layer_pattern",
    "model.mtp_hybrid_override_pattern",
    "dataset.split",
    "dataset.data_path",
)
_MOST_BRACKETS = 32


def apply_overrides(resolution: Resolution | ConfigContainer, overrides: Sequence[str]) -> Resolution:
    """Apply `key=value` overrides. A leading `+` is allowed, and `~key` sets null or unsets a variable."""
    resolution = begin_stage(resolution)
    for override in overrides:
        resolution.set_typed(*parse_override(override))
    resolution.mark()
    return resolution


def parse_override(override: str) -> tuple[str, object]:
    """The key and value of one override."""
    prefixed_key, equals, text = override.partition("=")
    key = prefixed_key.lstrip("+~")
    if not equals and not override.startswith("~"):
        raise ConfigError(f"{override} has no value. Write an override as SECTION.KEY=VALUE.", [key])
    home = key if key in SHORTHANDS else canonical_key(key)
    if override.startswith("~") or text == "null":
        return key, None
    if not text.startswith(("'", '"')):
        if home in _NOTATIONS and not text.startswith("["):
            return key, None if text == "None" else text.replace("\\", "")
        if home.startswith(ENV_PREFIX):  # A variable is text: true must not become True.
            return key, variable_value(text)
    return key, _hydra_value(override, key)


def _hydra_value(override: str, key: str) -> object:
    if max(override.count("["), override.count("{")) > _MOST_BRACKETS:
        raise ConfigError(f"{key} has over {_MOST_BRACKETS} brackets, more than any setting takes.", [key])
    from hydra.core.override_parser.overrides_parser import OverridesParser  # Slow to load, and often not needed.
    from hydra.errors import HydraException

    try:
        parsed = OverridesParser.create().parse_overrides([override])[0]
    except (HydraException, ValueError) as error:
        raise ConfigError(
            f"Cannot read {override:.300}: {str(error).splitlines()[0]:.300}. Write a list as [a,b], and put text "
            f"that has punctuation in quotes that reach the program: \"{key}='...'\".",
            [key],
        ) from None
    if parsed.is_sweep_override():
        raise ConfigError(f"{override} gives several values for one run. Give one, or a list as [a,b].", [key])
    return parsed.value()
