"""A model's files, from a folder or from the Hub."""

import contextlib
import json
from pathlib import Path
from typing import Any

from perf_recipes.config import ConfigContainer
from perf_recipes.data.hub import is_id, why_not
from perf_recipes.errors import ConfigError

_SECONDS_BEFORE_BAR = 3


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
    from huggingface_hub.utils.tqdm import tqdm

    class LateBar(tqdm):
        """Files that are in the cache take no time, and so show no bar."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": _SECONDS_BEFORE_BAR})  # type: ignore[no-untyped-call]

    try:
        return Path(snapshot_download(source, revision=revision, allow_patterns=patterns, tqdm_class=LateBar))
    except Exception as error:  # Which class a network fault has depends on the library's version.
        raise ConfigError(f"{why_not(error, revision)}.") from None


def at_hand(source: str, revision: str | None = None) -> Path | None:
    """The folder of a path, or of what the Hub's cache has of a model. It asks no server."""
    if not is_id(source):
        path = Path(source).expanduser()
        return path.parent if path.is_file() else path
    from huggingface_hub import try_to_load_from_cache

    with contextlib.suppress(ValueError):  # which is not a valid id
        for name in ("config.json", "tokenizer.json"):
            if isinstance(file := try_to_load_from_cache(source, name, revision=revision), str):
                return Path(file).parent
    return None


def revision_of(cfg: ConfigContainer, source: str) -> str | None:
    """`--hf-revision` is that of the architecture's model."""
    return cfg.model.hf_model_revision if source == cfg.model.hf_model_id else None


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
