"""`ConfigContainer`, the one value that a recipe returns, and access to it by dotted key."""

import copy
import functools
import os
import re
from collections.abc import Mapping, Set
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal, Self

from perf_recipes.config import sections
from perf_recipes.config.edits import Edit, EditLog, by_user, observer
from perf_recipes.config.idioms import SHORTHANDS, plain_value, settings_of
from perf_recipes.config.model import ModelConfig
from perf_recipes.config.section import Section, ValidationConfig
from perf_recipes.config.spellings import ALIASES, DTYPE_KEYS, REFUSED
from perf_recipes.config.standing import OURS
from perf_recipes.config.values import conform, copied
from perf_recipes.credentials import holds_secret, is_secret
from perf_recipes.errors import ConfigError, UnknownKeyError

ENV_PREFIX = "env_vars."


class _Tracked:
    """Remembers what was assigned, so that a value counts as the user's even if it changes nothing."""

    __slots__ = ("_assigned", "_log", "_pending")
    _assigned: set[str]
    """Since the last stage of resolving."""
    _log: EditLog
    _pending: dict[str, Any]
    """What new sections were given, until it is assigned."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        object.__setattr__(self, "_assigned", set())
        object.__setattr__(self, "_log", EditLog())
        object.__setattr__(self, "_pending", {})
        return self


@dataclass(slots=True, kw_only=True)
class ConfigContainer(_Tracked):
    """Everything that decides a run, as plain data.

    A fact is stored once. Its other spellings (`dataset.seq_length` for `model.seq_length`) work as keys and as
    attributes, and lead to the same field. An assignment means what the same override means: whatever takes the
    config keeps the value, and makes the recipe's other values follow it, in a copy.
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

    @property
    def validation(self) -> ValidationConfig:
        """`eval_interval` and `eval_iters`, which `train` holds."""
        view = ValidationConfig()
        object.__setattr__(view, "_owner", self)
        return view

    def get(self, key: str) -> Any:
        """The value of a dotted key, in any spelling. An environment variable that is not set gives None."""
        if key in ("dataset.blend", "dataset.data_path"):
            paths, weights = self.dataset.paths, self.dataset.weights
            weighted = [word for pair in zip(weights or (), paths, strict=False) for word in pair]
            return None if not paths else (paths, weights) if key == "dataset.blend" else weighted or paths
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
        settings = [(*canonical_setting(name, one), why) for name, one, why in settings_of(key, value)]
        is_users = by_user()
        for home, stored, why in settings:
            self._store(home, stored, is_users, why)

    def _store(self, home: str, value: Any, is_users: bool, follows: str | None = None) -> None:
        section, _, name = home.partition(".")
        if is_users:
            self._log.edit(home, self.get(home), follows)
        elif section == "env_vars":
            self._log.inherit_variable(name, value)
        elif value != self.get(home):
            self._log.inherit(home, value)
        if home in _DECLARED:
            object.__setattr__(getattr(self, section), name, value)
        elif section != "env_vars":
            getattr(self, section)._undeclared[name] = value
        elif value is None:
            self.env_vars.pop(name, None)
        else:
            self.env_vars[name] = value
        self._assigned.add(home)
        if observe := observer.get():
            observe(home)

    def update(self, values: Mapping[str, Any] | str | os.PathLike[str]) -> None:
        """Assign the values of a mapping or a partial YAML file, nested by section or by dotted key. All or none."""
        from perf_recipes.config.storage import partial_settings

        for key, value in partial_settings(values):
            self.set(key, value)

    def flat(self, aliases: bool = True) -> dict[str, Any]:
        """A snapshot of every value by dotted key: under all its spellings, or without `aliases` under one."""
        values: dict[str, Any] = {}
        for name in _SECTIONS:
            section = getattr(self, name)
            values |= {f"{name}.{key}": getattr(section, key) for key in _FIELDS[name]}
            values |= {f"{name}.{key}": value for key, value in getattr(section, "_undeclared", {}).items()}
        values |= {ENV_PREFIX + name: value for name, value in self.env_vars.items()}
        if aliases:
            values |= {alias: self.get(alias) for alias in ALIASES}
        return copied(values)

    def copy(self) -> "ConfigContainer":
        """An equal config that shares nothing with this one."""
        return copy.deepcopy(self)

    def to_dict(self) -> dict[str, dict[str, Any]]:
        """A snapshot of every value, nested by section."""
        document: dict[str, dict[str, Any]] = {name: {} for name in (*_SECTIONS, "env_vars")}
        for key, value in self.flat(aliases=False).items():
            section, _, name = key.partition(".")
            document[section][name] = value
        return document

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "ConfigContainer":
        """The config that `to_dict` described."""
        from perf_recipes.config.storage import from_sections

        return from_sections(dict(values))

    def to_yaml(self, yaml_path: str | os.PathLike[str] | None = None) -> str:
        """The text of a saved config, which is also written to `yaml_path` if that is given."""
        from perf_recipes.config import storage

        if yaml_path is not None:
            storage.save_config(self, yaml_path)
        return storage.to_yaml(self)

    @classmethod
    def from_yaml(cls, yaml_path: str | os.PathLike[str]) -> "ConfigContainer":
        """A saved config."""
        from perf_recipes.config.storage import load_config

        return load_config(yaml_path)

    def print_yaml(self) -> None:
        """Print the text of a saved config."""
        print(self.to_yaml(), end="")

    def validate(self) -> None:
        """Raise `ConfigError` with every error that `perf_recipes.check` finds."""
        from perf_recipes.checks import check

        check(self).raise_errors()

    def _edits(self) -> dict[str, Edit]:
        """What the user assigned, or changed in place."""
        return self._log.found(self.get, self.env_vars)

    def _inherit_all(self, resolved: bool = False) -> None:
        """From here on, the values that it has are the recipe's."""
        object.__setattr__(self, "_log", EditLog())
        for name in _SECTIONS:
            self._inherit_section(name)
        self._log.inherit("env_vars", self.env_vars)
        self._log.resolved = resolved

    def _inherit_section(self, name: str) -> None:
        section = getattr(self, name)
        for key in _FIELDS[name]:
            self._log.inherit(f"{name}.{key}", getattr(section, key))
        for key, value in getattr(section, "_undeclared", {}).items():
            self._log.inherit(f"{name}.{key}", value)

    def _take_assigned(self) -> Set[str]:
        """The keys assigned since the last call."""
        assigned = frozenset(self._assigned)
        self._assigned.clear()
        return assigned

    def _replace_section(self, name: str, section: Section) -> None:
        """Its defaults are inherited, and what it was given is assigned. One from another config brings its edits."""
        owner, given = section._container(), {f"{name}.{key}": value for key, value in section._given.items()}
        if owner is self and getattr(self, name, None) is section:
            return
        if owner is not None:  # A section belongs to one container, where its aliases lead.
            given = {key: owner.get(key) for key in owner._edits() if key.startswith(f"{name}.")}
            section = copy.deepcopy(section)
        replaced = getattr(self, name, None) if given else None
        for key in given.keys() & _DECLARED.keys():  # These are assigned below, over what the config had inherited.
            field_name, earlier = key.partition(".")[2], self._edits().get(key) if replaced else None
            was = earlier.was if earlier else getattr(replaced or type(section)(), field_name)
            object.__setattr__(section, field_name, copy.deepcopy(was))
        object.__setattr__(section, "_owner", self)
        object.__setattr__(section, "_given", {})
        if (old := getattr(self, name, None)) is not None:
            object.__setattr__(old, "_owner", None)
        object.__setattr__(self, name, section)
        self._inherit_section(name)
        self._pending.update(given)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, ({spec.name: getattr(self, spec.name) for spec in fields(self)}, self._log)

    def __copy__(self) -> "ConfigContainer":
        return self.copy()

    if not TYPE_CHECKING:

        def __setattr__(self, name, value):
            if name == "env_vars":
                value = conform(name, value, dict[str, int | str])
                if not (hasattr(self, name) and by_user()):
                    self._log.inherit(name, value)
                object.__setattr__(self, name, value)
            elif name == "validation" and isinstance(value, ValidationConfig):
                self._pending.update({f"{name}.{key}": one for key, one in value._given.items()})
            elif name in _SECTIONS and isinstance(value, _SECTIONS[name]):
                self._replace_section(name, value)
            elif name in SHORTHANDS:
                self.set(name, value)
            elif name in _SECTIONS or name == "validation":
                kind = _SECTIONS.get(name, ValidationConfig)
                raise ConfigError(f"{name} must be a {kind.__name__}, not {value!r}.", [name])
            else:
                raise UnknownKeyError(f"There is no section {name!r}. Choose from {', '.join(_SECTIONS)}.", [name])
            # The constructor sets `env_vars` last, and until then a spelling may lead to a section that is missing.
            while self._pending and hasattr(self, "env_vars"):
                key = next(iter(self._pending))
                self.set(key, self._pending.pop(key))


def _rebuild(values: dict[str, Any], log: EditLog | None = None) -> ConfigContainer:
    if log is None:  # pickled by the first release
        return ConfigContainer(**values)
    cfg = ConfigContainer.__new__(ConfigContainer)
    for name, value in (values | {"_log": log}).items():
        object.__setattr__(cfg, name, value)
        if name in _SECTIONS:
            object.__setattr__(value, "_owner", cfg)
    return cfg


def _field_types(section: type[Section]) -> dict[str, Any]:
    return {name: spec.type for name, spec in section.__dataclass_fields__.items() if not name.startswith("_")}


_SECTIONS: dict[str, Any] = {spec.name: spec.type for spec in fields(ConfigContainer) if spec.name != "env_vars"}
_FIELDS = {name: _field_types(section) for name, section in _SECTIONS.items()}
_DECLARED = {f"{name}.{key}": kind for name, types in _FIELDS.items() for key, kind in types.items()}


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
    if home == "logger.mlflow_tracking_uri" and holds_secret(home, value):
        raise ConfigError(f"{key} holds a password, and a config is saved. Export MLFLOW_TRACKING_URI instead.", [key])
    return home, conform(key, plain_value(home, value), annotation_of(home))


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
    section, _, wanted = key.partition(".")
    names = [name.partition(".")[2] for name in known if name.startswith(f"{section}.")]
    # Within a section only the names are compared, or any two short keys would look alike.
    near = [f"{section}.{name}" for name in difflib.get_close_matches(wanted, names, n=1, cutoff=0.75)]
    nearest = same_name or (near if names else difflib.get_close_matches(key, known, n=1, cutoff=0.7))
    if nearest:
        return f"Did you mean {nearest[0]}?"
    if names:
        return f"`perf-recipes show RECIPE --json` lists the keys of {section}."
    return f"A key is SECTION.NAME, where the sections are {', '.join(_SECTIONS)} and env_vars."
