"""A model's files, from a folder or from the Hub."""

import json
from pathlib import Path
from typing import Any

from perf_recipes.errors import ConfigError


def fetch(source: str, patterns: list[str], revision: str | None = None) -> Path:
    """The folder `source`, or the one in the Hub's cache that holds that model's files which match `patterns`."""
    path = Path(source).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise ConfigError("it is a file. Give the folder that holds it.")
    if source.startswith((".", "/", "~")) or source.count("/") > 1:
        raise ConfigError("there is no such folder. Check the path.")
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(source, revision=revision, allow_patterns=patterns))
    except errors.GatedRepoError:
        cause = "it is gated. Accept its licence on the Hub, and set HF_TOKEN"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        cause = "there is no such folder, or model on the Hub. Check the name; a private model needs HF_TOKEN"
    except errors.LocalEntryNotFoundError:
        cause = "there is no such folder, it is not in the cache, and the Hub is offline or out of reach. Give a folder"
    except Exception as error:  # Which class a network fault has depends on the library's version.
        cause = f"the download failed ({str(error).strip().partition(chr(10))[0]}). Give a folder"
    raise ConfigError(f"{cause}.")


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file."""
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise ConfigError(
            f"its {path.name} cannot be read ({error.strerror}). Give a folder in Transformers' format."
        ) from None
    except ValueError:
        document = None
    if not isinstance(document, dict):
        raise ConfigError(f"its {path.name} is not a JSON object. Fetch it again.")
    return document
