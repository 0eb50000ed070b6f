"""`--hf-model`: a Hugging Face model's architecture, under a recipe's tuning."""

import functools
import json
from pathlib import Path
from typing import Any

from perf_recipes.config.hf_architectures import architecture, family_of
from perf_recipes.errors import ConfigError
from perf_recipes.resolve.resolution import Resolution

_FLAG = "--hf-model"
_REVISION = "model.hf_model_revision"


def take_architecture(resolution: Resolution, source: str) -> None:
    """Replace the recipe's architecture. It counts as inherited, so overrides and proxies change it in turn."""
    cfg = resolution.config
    revision = cfg.get(_REVISION) if resolution.is_typed(_REVISION) else None
    document = _read(_config_file(source, revision))
    try:
        family, values = architecture(document)
        if family != family_of(cfg):
            raise ConfigError(
                f"it is a {family} model, and the recipe is tuned for {family_of(cfg)}. Choose a {family} recipe."
            )
        for name, value in {**values, "hf_model_id": source, "hf_model_revision": revision}.items():
            resolution.adapt(f"model.{name}", value, f"from the config.json of {source}")
    except ConfigError as error:
        raise ConfigError(f"{_FLAG} {source}: {error}", [_FLAG, *error.keys]) from None


def _config_file(source: str, revision: str | None) -> Path:
    path = Path(source).expanduser()
    if not (path.exists() or source.startswith((".", "/", "~")) or source.count("/") > 1):
        return _download(source, revision)
    if revision is not None:
        raise ConfigError(f"{source} is on this machine, so it has no revision. Leave out --hf-revision.", [_REVISION])
    return path if path.is_file() else path / "config.json"


@functools.cache
def _download(repository: str, revision: str | None) -> Path:
    """The library reads the token, the cache folder and offline mode from the environment."""
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise ConfigError(
            f"{_FLAG} needs huggingface-hub for a model's id. Install it, or give a folder.", [_FLAG]
        ) from None
    try:
        return Path(hf_hub_download(repository, "config.json", revision=revision))
    except errors.GatedRepoError:
        cause = "it is gated. Accept its licence on the Hub, and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        cause = f"it has no revision {revision}. Check --hf-revision"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        cause = "there is no such folder, or model on the Hub. Check the name; a private model needs HF_TOKEN"
    except errors.LocalEntryNotFoundError:
        cause = "it is not in the cache, and the Hub is offline or out of reach. Give a folder with its config.json"
    except errors.EntryNotFoundError:
        cause = "it has no config.json. Give a model in Transformers' format"
    except Exception as error:  # Which class a network fault has depends on the library's version.
        cause = f"the download failed ({str(error).strip().partition(chr(10))[0]}). Give a folder with its config.json"
    raise ConfigError(f"{_FLAG} {repository}: {cause}.", [_FLAG])


def _read(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise ConfigError(
            f"Cannot read {path}: {error.strerror}. Give {_FLAG} a model's folder or id.", [_FLAG]
        ) from None
    except ValueError as error:
        raise ConfigError(f"{path} is not valid JSON: {error}.", [_FLAG]) from None
    if not isinstance(document, dict):
        raise ConfigError(f"{path} is not a model's config: it must be a JSON object.", [_FLAG])
    return document
