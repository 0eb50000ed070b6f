"""YAML that Kubernetes reads as it was meant."""

import re
from collections.abc import Iterable
from typing import Any

import yaml  # type: ignore[import-untyped, unused-ignore]

from perf_recipes.errors import ConfigError

Manifest = dict[str, Any]

_PLAIN = re.compile(r"[A-Za-z/][\w./-]*(:[\w./-]+)?", re.ASCII)
_NOT_TEXT = {"y", "n", "yes", "no", "on", "off", "true", "false", "null"}  # PyYAML itself leaves y and n bare


def to_yaml(documents: Iterable[Manifest], comment: str = "") -> str:
    """The documents as one stream, under a comment. Keys whose value is `None` or an empty list are left out."""
    text = yaml.dump_all(map(_pruned, documents), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 30)
    return "".join(f"# {line}".rstrip() + "\n" for line in comment.splitlines()) + str(text)


def literal(text: str) -> str:
    """For a container's command, arguments or variables, in which the kubelet expands `$(NAME)` and halves `$$`."""
    return re.sub(r"\$(?=[$(])", "$$", text)


def _pruned(value: Any) -> Any:
    """A copy, so that nothing is shared and no alias is written."""
    if isinstance(value, dict):
        return {key: _pruned(item) for key, item in value.items() if item is not None and item != []}
    return [_pruned(item) for item in value] if isinstance(value, list | tuple) else value


def _text(dumper: Any, text: str) -> Any:
    if re.search("[\0\ud800-\udfff]", text):
        raise ConfigError(f"{text!a} is not valid UTF-8, so it cannot go in a manifest. Remove the invalid characters.")
    if _PLAIN.fullmatch(text) and text.lower() not in _NOT_TEXT:
        style = None
    else:
        style = "|" if "\n" in text and text.replace("\n", "").isprintable() and text[0] not in " \n" else '"'
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


class _Dumper(yaml.SafeDumper):
    pass


_Dumper.add_representer(str, _text)
