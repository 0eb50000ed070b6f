"""A Hugging Face model's files, from a folder or from the Hub."""

import contextlib
import json
from pathlib import Path
from typing import Any

from perf_recipes.errors import ConfigError

_SECONDS_BEFORE_BAR = 3


def is_id(source: str) -> bool:
    """Whether `source` names a model on the Hub, rather than a path."""
    return not (Path(source).expanduser().exists() or source.startswith((".", "/", "~")) or source.count("/") > 1)


def _why_not(error: Exception, revision: str | None) -> str:
    """The cause of a failed download, and what to do about it."""
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return "the model is gated. Accept its licence on the Hub, and set HF_TOKEN"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"the model has no revision {revision}. Check --hf-revision"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return "no such directory or Hub model exists. Check the name; a private model needs HF_TOKEN"
    if isinstance(error, errors.LocalEntryNotFoundError):
        return "the model is not in the cache, and the Hub is offline or unreachable. Use a local directory"
    return f"the download failed ({str(error).strip().partition(chr(10))[0]}). Use a local directory"


def download(repository: str, name: str, revision: str | None, flag: str) -> Path | None:
    """None if the model has no such file. The library reads the token, cache and offline mode from the environment."""
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise ConfigError(
            f"{flag} needs huggingface-hub to download a model by ID. Install huggingface-hub, or use a local "
            "directory.",
            [flag],
        ) from None
    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    except Exception as error:  # Which class a network fault has depends on the library's version.
        if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
            return None
        cause = _why_not(error, revision)
        raise ConfigError(
            f"{flag} {repository}: {cause}{f' with its {name}' * cause.endswith('directory')}.", [flag]
        ) from None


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
        raise ConfigError(f"{_why_not(error, revision)}.") from None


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


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file."""
    cause = ""
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise ConfigError(
            f"its {path.name} cannot be read ({error.strerror}). Give a directory in Transformers' format."
        ) from None
    except (ValueError, RecursionError) as error:
        document, cause = None, f" ({error})"
    if not isinstance(document, dict):
        raise ConfigError(f"its {path.name} is not a JSON object{cause}. Correct it, or fetch a fresh copy.")
    return document
