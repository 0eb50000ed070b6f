"""YAML within limits, so that no file can hang a command or lose a setting. docs/overrides.md states them."""

import re
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped, unused-ignore]

from perf_recipes.errors import ConfigError

_MOST_BYTES, _DEEPEST, _MOST_VALUES = 4 << 20, 32, 100_000
_FLOAT, _TIME = "tag:yaml.org,2002:float", "tag:yaml.org,2002:timestamp"


class _Loader(yaml.SafeLoader):
    """To YAML 1.1, a date is an object and 1e-4 is text. Here it is the other way round."""


class _Dumper(yaml.SafeDumper):
    """Quotes the text that `_Loader` would take for a number."""


_Loader.add_constructor(_TIME, _Loader.construct_yaml_str)
for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver(_FLOAT, re.compile(r"[-+]?\d[\d_]*(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789"))


def to_text(document: dict[str, Any]) -> str:
    """What `read` reads back equal."""
    return str(yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True))


def read(path: Path, *, typed: bool = True) -> Any:
    """The file's one document. Unless `typed`, every value is text."""
    try:
        with path.open("rb") as file:
            raw = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(raw) > _MOST_BYTES:
        raise ConfigError(f"{path} is over {_MOST_BYTES >> 20} MiB, too large for a settings file. Check the path.")
    try:
        _check_size(raw, path)
        _check_repeats(yaml.compose(raw, yaml.BaseLoader), path)
        return yaml.load(raw, _Loader if typed else yaml.BaseLoader)
    except ConfigError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        hint = (
            " The file contains non-breaking spaces; replace them with ordinary spaces." if b"\xc2\xa0" in raw else ""
        )
        raise ConfigError(f"{path} is not valid YAML: {' '.join(str(error).split())[:400]}.{hint}") from None


def _check_size(raw: bytes, path: Path) -> None:
    """From the parser's events, before anything is built. An alias counts as all that it stands for."""
    total, opened, sizes = 0, list[tuple[str | None, int]](), dict[str | None, int]()
    deepest: dict[str | None, int] = {}
    for event in yaml.parse(raw, yaml.BaseLoader):
        where, depth = f"{path}, line {event.start_mark.line + 1}", len(opened)
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in opened):
                raise ConfigError(f"{where}: *{event.anchor} refers to itself. Write the value out.")
            total, depth = total + sizes.get(event.anchor, 1), depth + deepest.get(event.anchor, 0)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = total - before
        total += 1
        for level, (anchor, _) in enumerate(opened):
            deepest[anchor] = max(deepest.get(anchor, 0), depth - level)
        if depth > _DEEPEST:
            raise ConfigError(f"{where}: the YAML is nested more than {_DEEPEST} levels deep. Check its brackets.")
        if total > _MOST_VALUES:
            raise ConfigError(
                f"{where}: the file has over {_MOST_VALUES:,} values once its aliases are expanded, too many for a "
                "settings file."
            )


def _check_repeats(node: Any, path: Path) -> None:
    if isinstance(node, yaml.MappingNode):
        seen = set()
        for key, value in node.value:
            if (name := str(key.value)) in seen and name != "<<":
                where = f"a duplicate key, on line {key.start_mark.line + 1}"
                raise ConfigError(f"{path} sets {name[:80]} more than once ({where}). Keep one.")
            seen.add(name)
            _check_repeats(value, path)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _check_repeats(item, path)
