"""The shortest rehearsal: Megatron-Core's config objects are built as the run would build them, and nothing else."""

import traceback
import warnings
from dataclasses import dataclass, field
from typing import Any

from perf_recipes.config import ConfigContainer
from perf_recipes.config.megatron import foreign_settings
from perf_recipes.errors import ConfigError
from perf_recipes.rehearsal.processes import RehearsalError, run_in_rehearsal
from perf_recipes.runtime import machine
from perf_recipes.runtime.preflight import MEGATRON, is_supported_megatron


@dataclass(slots=True)
class Answer:
    """What Megatron-Core makes of the keys that are not ours.

    Attributes:
        error: What it raised, if it did.
        blamed: The keys whose defaults end that. Empty if it raises without any of them.
        replaced: The values that it put in the place of some.
        warnings: Those that it gives only with them.
    """

    error: str | None = None
    blamed: list[str] = field(default_factory=list)
    replaced: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def ask(cfg: ConfigContainer) -> Answer:
    """Ask as the target GPU or, for the portable backend, as this machine. A `ConfigError` says why it cannot."""
    found = machine.version_of("megatron-core")
    if not is_supported_megatron(found):
        state = f"Version {found} is installed, and the job runs {MEGATRON}" if found else "It is not installed"
        raise ConfigError(f"{state}: install this package with its [rehearse] extra.")
    try:
        answer: Answer = run_in_rehearsal(cfg, 0, _answer)
    except RehearsalError as error:
        raise ConfigError(f"Asking it failed: {error}") from error
    return answer


def _answer(cfg: ConfigContainer, backend: Any, _ledger: object) -> Answer:
    defaults = foreign_settings(cfg)

    def built_without(keys: list[str]) -> Answer:
        trial = cfg.copy()
        for key in keys:
            trial.set(key, defaults[key])
        return _built(trial, backend)

    answer, plain = built_without([]), built_without(list(defaults))
    answer.warnings = [text for text in answer.warnings if text not in plain.warnings]
    if answer.error and not plain.error:
        answer.blamed = list(defaults)
        for key in defaults:
            if not built_without(rest := [other for other in answer.blamed if other != key]).error:
                answer.blamed = rest
    return answer


def _built(cfg: ConfigContainer, backend: Any) -> Answer:
    from perf_recipes.runtime import megatron_config  # loads torch, so only in the rehearsal's process

    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            objects = megatron_config.validated(cfg, **backend.model_settings())
    except Exception as error:  # whatever it is, the run would stop on it
        return Answer(" ".join(str(error).split()) or _failed_line(error))
    replaced = {}
    for key in foreign_settings(cfg):
        section, _, name = key.partition(".")
        value = getattr(objects[section], name, None)
        if isinstance(value, int | float) and isinstance(cfg.get(key), int | float) and value != cfg.get(key):
            replaced[key] = value
    return Answer(replaced=replaced, warnings=list(dict.fromkeys(" ".join(str(one.message).split()) for one in caught)))


def _failed_line(error: Exception) -> str:
    """An assertion with no message is told by its source."""
    return str(traceback.extract_tb(error.__traceback__)[-1].line)
