"""Configs as versioned YAML. PyYAML is imported on use, because it takes longer to load than all the recipes."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from perf_recipes.config.container import ENV_PREFIX, ConfigContainer, canonical_setting
from perf_recipes.config.idioms import SHORTHANDS
from perf_recipes.credentials import is_secret, masked
from perf_recipes.errors import ConfigError

FORMAT_VERSION = 1
# No default is right for these, so a file that lacks one was cut short or is not a whole config.
_REQUIRED = ("target.num_gpus", "model.num_layers", "model.hidden_size", "train.global_batch_size")
ADDED_KEYS = {"dataset.mock_tokens": "uniform", "model.should_pad_vocab": True}
"""Keys that the first release lacked and that change a run's numbers, with what a file without them means."""
_MODEL_KEYS_OF_A_SAVED_FILE = 115  # nine tenths of those that the first release wrote
_EDITED = "edited_from"
"""What a config that is not yet resolved had inherited for each key that its user assigned."""
_LAST_KEY = "rerun_state_machine.check_for_nan_in_loss"
"""In the first release's files, which begin with their version, only variables follow it."""


def to_yaml(cfg: ConfigContainer) -> str:
    """The text that `save_config` writes: each fact once, under its own section, and no secret."""
    from perf_recipes.files import yaml_files

    document = cfg.to_dict()
    document["env_vars"] = {name: masked(value, ENV_PREFIX + name) for name, value in cfg.env_vars.items()}
    document[_EDITED] = {key: masked(edit.was, key) for key, edit in cfg._edits().items() if not edit.follows}
    document = {name: values for name, values in document.items() if values}
    return yaml_files.to_text(document | {"version": FORMAT_VERSION})  # last, so that a file that is cut has none


def save_config(cfg: ConfigContainer, path: str | os.PathLike[str]) -> None:
    """Write YAML that `load_config` reads back equal."""
    Path(path).write_text(to_yaml(cfg), encoding="utf-8")


def load_config(path: str | os.PathLike[str]) -> ConfigContainer:
    """Read a saved config, checking every key and value."""
    from perf_recipes.files import yaml_files

    if not isinstance(document := yaml_files.read(Path(path)), dict):
        raise ConfigError(f"{path} contains no config sections. Give a config.yaml that a run wrote.")
    if _was_cut(document):
        lost = dict.fromkeys(key.partition(".")[0] for key in ConfigContainer().flat(aliases=False))
        lacks = ", ".join([*(section for section in lost if section not in document), "its last lines"])
        raise ConfigError(f"{path} was cut short: it lacks {lacks}. Copy it again.")
    version = document.pop("version", None)
    if str(version) != str(FORMAT_VERSION):
        found = "has no version line" if version is None else f"has format version {version}"
        raise ConfigError(
            f"{path} {found}, and this perf-recipes reads version {FORMAT_VERSION}. "
            "Give the whole of a config.yaml that a run wrote, and upgrade perf-recipes if a newer one wrote it."
            + " To lay a partial file over a recipe, use --config-file."
            * (version is None)
        )
    try:
        return from_sections(document)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}", error.keys) from None


def _was_saved(document: dict[Any, Any]) -> bool:
    """A file that is written by hand leaves out most of the model's keys."""
    return isinstance(model := document.get("model"), dict) and len(model) >= _MODEL_KEYS_OF_A_SAVED_FILE


def _was_cut(document: dict[Any, Any]) -> bool:
    if not _was_saved(document):
        return False
    section, _, name = _LAST_KEY.partition(".")
    return not (isinstance(last := document.get(section), dict) and name in last) and list(document)[-1] != "version"


def from_sections(document: dict[Any, Any]) -> ConfigContainer:
    """The config that a whole document describes."""
    cfg, edited = ConfigContainer(), document.pop(_EDITED, None) or {}
    if not isinstance(edited, dict):
        raise ConfigError(f"{_EDITED} must be a section, with its keys indented beneath it.", [_EDITED])
    spelt: dict[str, str] = {}
    for section, values in document.items():
        if not isinstance(values, dict | None):
            raise ConfigError(f"{section} must be a section, with its keys indented beneath it.", [str(section)])
        for name, written in (values or {}).items():
            key = f"{section}.{name}"
            if key.startswith(ENV_PREFIX) and is_secret(key, written) and _was_saved(document):
                cfg.env_vars[str(name)] = str(written)  # the first release knew fewer secrets, and its files must open
                continue
            home, value = canonical_setting(key, written)
            if home in spelt and cfg.get(home) != value:
                raise ConfigError(f"{spelt[home]} and {key} are one setting, and disagree. Keep one.", [home, key])
            cfg.set(home, value)
            spelt[home] = key
    if missing := [key for key in _REQUIRED if key not in spelt]:
        raise ConfigError(f"{', '.join(missing)} must be given. The file may have been cut short.", missing)
    for key in ADDED_KEYS.keys() - spelt.keys():
        cfg.set(key, ADDED_KEYS[key])
    cfg._inherit_all(resolved=True)
    for key, was in edited.items():
        home, was = canonical_setting(str(key), was)
        now = cfg.get(home)
        cfg._store(home, was, is_users=False)
        cfg._store(home, now, is_users=True)
    return cfg


def partial_settings(source: Mapping[str, Any] | str | os.PathLike[str]) -> list[tuple[str, Any]]:
    """The checked keys and values of a mapping or a YAML file that holds only some of them."""
    if not isinstance(source, Mapping):
        from perf_recipes.files import yaml_files

        if not isinstance(document := yaml_files.read(Path(source)) or {}, dict):
            raise ConfigError(f"{source} contains no config sections. Write each as `train:`, with its keys beneath.")
        try:
            return partial_settings({key: one for key, one in document.items() if key not in ("version", _EDITED)})
        except ConfigError as error:
            raise ConfigError(f"{source}: {error}", error.keys) from None
    settings: list[tuple[str, Any]] = []
    for section, values in source.items():
        if isinstance(values, Mapping) and "." not in str(section):
            settings += [(f"{section}.{name}", value) for name, value in values.items()]
        elif values is not None or "." in str(section) or section == "comm_overlap":
            settings.append((str(section), values))
    settings.sort(key=lambda setting: setting[0] not in SHORTHANDS)  # a precision's name comes before its details
    trial, spelt = ConfigContainer(), dict[str, str]()
    for key, value in settings:
        if key not in SHORTHANDS:
            home, stored = canonical_setting(key, value)
            if spelt.setdefault(home, key) != key and trial.get(home) != stored:
                raise ConfigError(f"{spelt[home]} and {key} are one setting, and disagree. Keep one.", [home, key])
        trial.set(key, value)
    return settings
