"""Keys that are not ours, put to Megatron-Core's own config objects. Those are built in another process."""

from collections.abc import Iterator

from perf_recipes.config import ConfigContainer
from perf_recipes.config.megatron import foreign_settings
from perf_recipes.config.values import show
from perf_recipes.errors import ConfigError
from perf_recipes.findings import UNCHECKED, Problem, Rule, setting

MEGATRON_CORE = Rule("megatron-core", "impossible")
MEGATRON_CORE_REPLACES = Rule("megatron-core-replaces", "policy")
MEGATRON_CORE_WARNS = Rule("megatron-core-warns", "policy")


def problems(cfg: ConfigContainer) -> Iterator[Problem]:
    """With none of them set, nothing is started or loaded."""
    if not (defaults := foreign_settings(cfg)):
        return
    from perf_recipes.rehearsal.config_objects import ask

    try:
        answer = ask(cfg)
    except ConfigError as error:
        given = ", ".join(setting(cfg, key) for key in defaults)
        yield UNCHECKED.warning(tuple(defaults), f"Not checked: {given}. Only Megatron-Core can check that. {error}")
        return
    if answer.error:
        keys = answer.blamed or list(defaults)
        given, reset = " and ".join(setting(cfg, key) for key in keys), {key: defaults[key] for key in answer.blamed}
        advice = " ".join(f"{key}={show(value)}" for key, value in reset.items())
        message = f"Megatron-Core refuses {given if reset else 'this config'}: {answer.error.rstrip('.')}."
        yield MEGATRON_CORE.error(tuple(keys), message + f" Try {advice}." * bool(reset), reset)
    for key, value in answer.replaced.items():
        message = (
            f"{setting(cfg, key)} would have no effect: Megatron-Core replaces it with {show(value)} here. Remove it."
        )
        yield MEGATRON_CORE_REPLACES.error((key,), message, {key: defaults[key]})
    for text in answer.warnings:
        named = [key for key in defaults if key.partition(".")[2] in text] or list(defaults)
        message = f"Megatron-Core warns of {' and '.join(setting(cfg, key) for key in named)}: {text}"
        yield MEGATRON_CORE_WARNS.warning(tuple(named), message)
