"""`ConfigContainer`, the one value that a recipe returns, and access to it by dotted key."""

import copy
import functools
import re
from collections.abc import Set
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal, Self

from perf_recipes.config import sections
from perf_recipes.config.model import ModelConfig
from perf_recipes.config.section import Section
from perf_recipes.config.spellings import ALIASES, DTYPE_KEYS, REFUSED
from perf_recipes.config.standing import OURS
from perf_recipes.config.values import conform, copied
from perf_recipes.credentials import is_secret
from perf_recipes.errors import ConfigError, UnknownKeyError

ENV_PREFIX = "env_vars."


class _Tracked:
    """Remembers which keys were assigned, so that a value set in a hook counts as typed even if it changes nothing."""

    __slots__ = ("_assigned",)
    _assigned: set[str]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        object.__setattr__(self, "_assigned", set())
        return self


@dataclass(slots=True, kw_only=True)
class ConfigContainer(_Tracked):
    """Everything that decides a run, as plain data.

    A fact is stored once. Its other spellings (`dataset.seq_length` for `model.seq_length`) work as keys and as
    attributes, and lead to the same field.
    """

    target: sections.TargetConfig = field(default_factory=sections.TargetConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    train: sections.TrainingConfig = field(default_factory=sections.TrainingConfig)
    optimizer: sections.OptimizerConfig = field(default_factory=sections.OptimizerConfig)
    scheduler: sections.SchedulerConfig = field(default_factory=sections.SchedulerConfig)
    ddp: sections.DistributedDataParallelConfig = field(default_factory=sections.DistributedDataParallelConfig)
    mixed_precision: sections.MixedPrecisionConfig = field(default_factory=sections.MixedPrecisionConfig)
    comm_overlap: sections.CommOverlapConfig = field(default_factory=sections.CommOverlapConfig)
    dataset: sections.DatasetConfig = field(default_factory=sections.DatasetConfig)
    tokenizer: sections.TokenizerConfig = field(default_factory=sections.TokenizerConfig)
    logger: sections.LoggerConfig = field(default_factory=sections.LoggerConfig)
    checkpoint: sections.CheckpointConfig = field(default_factory=sections.CheckpointConfig)
    profiling: sections.ProfilingConfig = field(default_factory=sections.ProfilingConfig)
    rng: sections.RNGConfig = field(default_factory=sections.RNGConfig)
    dist: sections.DistributedInitConfig = field(default_factory=sections.DistributedInitConfig)
    rerun_state_machine: sections.RerunStateMachineConfig = field(default_factory=sections.RerunStateMachineConfig)
    env_vars: dict[str, int | str] = field(default_factory=dict)
    """A recipe lists only the variables that no rule derives. After resolving, this is the whole environment."""

    def get(self, key: str) -> Any:
        """The value of a dotted key, in any spelling. An environment variable that is not set gives None."""
        home = canonical_key(key)
        section, _, name = home.partition(".")
        if key in DTYPE_KEYS:
            return "bfloat16" if self.mixed_precision.bf16 else "float32"
        if section == "env_vars":
            return self.env_vars.get(name)
        if home in _DECLARED:
            return getattr(getattr(self, section), name)
        values = getattr(self, section)._undeclared
        return values[name] if name in values else copy.copy(_megatron_fields()[home][1])

    def set(self, key: str, value: object) -> None:
        """Set a dotted key, in any spelling, checking the type. None removes an environment variable."""
        home, value = canonical_setting(key, value)
        section, _, name = home.partition(".")
        if home in _DECLARED:
            setattr(getattr(self, section), name, value)
        elif not home.startswith(ENV_PREFIX):
            getattr(self, section)._undeclared[name] = value
        elif value is None:
            self.env_vars.pop(name, None)
        else:
            self.env_vars[name] = value
        self._assigned.add(home)

    def flat(self, aliases: bool = True) -> dict[str, Any]:
        """A snapshot of every value by dotted key: under all its spellings, or without `aliases` under one."""
        values: dict[str, Any] = {}
        for name in _SECTIONS:
            section = getattr(self, name)
            values |= {f"{name}.{key}": getattr(section, key) for key in _field_types(type(section))}
            values |= {f"{name}.{key}": value for key, value in getattr(section, "_undeclared", {}).items()}
        values |= {ENV_PREFIX + name: value for name, value in self.env_vars.items()}
        if aliases:
            values |= {alias: self.get(alias) for alias in ALIASES}
        return copied(values)

    def copy(self) -> "ConfigContainer":
        """An equal config that shares nothing with this one."""
        return copy.deepcopy(self)

    def _take_assigned(self) -> Set[str]:
        """The keys assigned since the last call."""
        assigned = frozenset(self._assigned)
        self._assigned.clear()
        return assigned

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, ({spec.name: getattr(self, spec.name) for spec in fields(self)},)

    if not TYPE_CHECKING:

        def __setattr__(self, name, value):
            if name == "env_vars":
                value = conform(name, value, dict[str, int | str])
            elif name not in _SECTIONS:
                raise UnknownKeyError(f"There is no section {name!r}. Choose from {', '.join(_SECTIONS)}.", [name])
            elif not isinstance(value, _SECTIONS[name]):
                raise ConfigError(f"{name} must be a {_SECTIONS[name].__name__}, not {value!r}.", [name])
            else:
                if value._container() is not None and value._container() is not self:
                    value = copy.deepcopy(value)  # A section belongs to one container, where its aliases lead.
                object.__setattr__(value, "_owner", self)
            object.__setattr__(self, name, value)


def _rebuild(values: dict[str, Any]) -> ConfigContainer:
    return ConfigContainer(**values)


def _field_types(section: type[Section]) -> dict[str, Any]:
    return {name: spec.type for name, spec in section.__dataclass_fields__.items() if not name.startswith("_")}


_SECTIONS: dict[str, Any] = {spec.name: spec.type for spec in fields(ConfigContainer) if spec.name != "env_vars"}
_DECLARED = {f"{name}.{key}": kind for name, cls in _SECTIONS.items() for key, kind in _field_types(cls).items()}


@functools.cache
def _megatron_fields() -> dict[str, tuple[Any, Any]]:
    from perf_recipes.config.megatron_fields import FIELDS  # Recipes seldom need the table.

    return FIELDS | {key: (annotation, FIELDS[key][1]) for key, annotation in OURS.items()}


@functools.cache
def canonical_key(key: str) -> str:
    """The one key under which `key`'s value is stored. Refuses an unknown key, suggesting the nearest."""
    if key in ALIASES:
        return ALIASES[key]
    if key in REFUSED:
        raise UnknownKeyError(f"{key} would have no effect: {REFUSED[key]}.", [key])
    if key in _DECLARED or re.fullmatch(r"env_vars\.[A-Za-z_]\w*", key, re.ASCII) or key in _megatron_fields():
        return key
    raise UnknownKeyError(f"Unknown key {key}. {_suggestion(key)}", [key])


def canonical_setting(key: str, value: object) -> tuple[str, Any]:
    """The key and the checked value that setting `key` to `value` stores."""
    home = canonical_key(key)
    if key in DTYPE_KEYS:
        return home, conform(key, value, Literal["bfloat16", "float32"]) == "bfloat16"
    if home.startswith(ENV_PREFIX):
        if is_secret(name := home.removeprefix(ENV_PREFIX), value):
            message = f"{key} looks like a secret, and a config is logged and saved. Export {name} instead."
            raise ConfigError(message, [key])
        return home, conform(key, value, int | str | None)
    if home == "model.cuda_graph_modules" and not isinstance(value, list):  # As Megatron-Core reads it.
        value = [] if value in (None, "full") else str(value).split(",")
    return home, conform(key, value, annotation_of(home))


def annotation_of(key: str) -> Any:
    """The type of the values that a canonical key takes."""
    return _DECLARED[key] if key in _DECLARED else _megatron_fields()[key][0]


def known_keys() -> list[str]:
    """Every key that can be set, in every spelling, but for environment variables."""
    return [name for name in dict.fromkeys([*_DECLARED, *ALIASES, *_megatron_fields()]) if name not in REFUSED]


def _suggestion(key: str) -> str:
    import difflib

    known = known_keys()
    same_name = [name for name in known if name.partition(".")[2] == key.rpartition(".")[2]]
    nearest = same_name or difflib.get_close_matches(key, known, n=1, cutoff=0.7)
    if nearest:
        return f"Did you mean {nearest[0]}?"
    return f"A key is SECTION.NAME, where the sections are {', '.join(_SECTIONS)} and env_vars."
