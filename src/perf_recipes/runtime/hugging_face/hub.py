"""A model's files, from a folder or from the Hub."""

import json
from pathlib import Path
from typing import Any

from perf_recipes.data.hub import is_id, why_not
from perf_recipes.errors import ConfigError


def fetch(source: str, patterns: list[str], revision: str | None = None) -> Path:
    """The folder `source`, or the one in the Hub's cache that holds that model's files which match `patterns`."""
    path = Path(source).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise ConfigError("the path is a file. Use the directory that contains it.")
    if not is_id(source):
        raise ConfigError("there is no such directory. Check the path.")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(source, revision=revision, allow_patterns=patterns))
    except Exception as error:  # Which class a network fault has depends on the library's version.
        raise ConfigError(f"{why_not(error, revision)}.") from None


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file."""
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise ConfigError(
            f"its {path.name} cannot be read ({error.strerror}). Give a directory in Transformers' format."
        ) from None
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        raise ConfigError(f"its {path.name} is not a JSON object. Download it again.")
    return document
