"""Configs as versioned YAML. OmegaConf is imported on use, because it takes longer to load than all the recipes."""

import codecs
import os
from pathlib import Path
from typing import Any

from perf_recipes.config.container import ConfigContainer, canonical_setting
from perf_recipes.errors import ConfigError

FORMAT_VERSION = 1
# No default is right for these, so a file that lacks one was cut short or is not a whole config.
_REQUIRED = ("target.num_gpus", "model.num_layers", "model.hidden_size", "train.global_batch_size")
ADDED_KEYS = {"dataset.mock_tokens": "uniform", "model.should_pad_vocab": True}
"""Keys that the first release lacked and that change a run's numbers, with what a file without them means."""


def to_yaml(cfg: ConfigContainer) -> str:
    """The text that `save_config` writes: each fact once, under its own section."""
    from omegaconf import OmegaConf

    document: dict[str, Any] = {"version": FORMAT_VERSION}
    for key, value in cfg.flat(aliases=False).items():
        section, _, name = key.partition(".")
        document.setdefault(section, {})[name] = value
    return OmegaConf.to_yaml(OmegaConf.create(document))


def save_config(cfg: ConfigContainer, path: str | os.PathLike[str]) -> None:
    """Write YAML that `load_config` reads back equal."""
    Path(path).write_text(to_yaml(cfg), encoding="utf-8")


def load_config(path: str | os.PathLike[str]) -> ConfigContainer:
    """Read a saved config, checking every key and value."""
    document = _read(Path(path))
    version = document.pop("version", None)
    if str(version) != str(FORMAT_VERSION):
        found = "has no version line" if version is None else f"has format version {version}"
        raise ConfigError(
            f"{path} {found}, and this perf-recipes reads version {FORMAT_VERSION}. "
            "Give a config.yaml that a run wrote, and upgrade perf-recipes if a newer one wrote it."
        )
    try:
        return _from_sections(document)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}", error.keys) from None


def _read(path: Path) -> dict[Any, Any]:
    import yaml  # type: ignore[import-untyped, unused-ignore]
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
        is_mapping = isinstance(yaml.compose(text, yaml.SafeLoader), yaml.MappingNode)
        document = OmegaConf.to_container(OmegaConf.create(text), resolve=False) if is_mapping else None
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (UnicodeError, yaml.YAMLError, OmegaConfBaseException) as error:
        hint = " It has no-break spaces: retype them." if b"\xc2\xa0" in raw else ""
        raise ConfigError(f"{path} is not valid YAML: {' '.join(str(error).split())}.{hint}") from None
    if not isinstance(document, dict):
        raise ConfigError(f"{path} holds no sections. Give a config.yaml that a run wrote.")
    return document


def _from_sections(document: dict[Any, Any]) -> ConfigContainer:
    cfg = ConfigContainer()
    spelt: dict[str, str] = {}
    for section, values in document.items():
        if not isinstance(values, dict | None):
            raise ConfigError(f"{section} must be a section, with its keys indented beneath it.", [str(section)])
        for name, written in (values or {}).items():
            key = f"{section}.{name}"
            home, value = canonical_setting(key, written)
            if home in spelt and cfg.get(home) != value:
                raise ConfigError(f"{spelt[home]} and {key} are one setting, and disagree. Keep one.", [home, key])
            cfg.set(home, value)
            spelt[home] = key
    if missing := [key for key in _REQUIRED if key not in spelt]:
        raise ConfigError(f"{', '.join(missing)} must be given. The file may have been cut short.", missing)
    for key in ADDED_KEYS.keys() - spelt.keys():
        cfg.set(key, ADDED_KEYS[key])
    return cfg
