"""Models on the Hugging Face Hub."""

from pathlib import Path

from perf_recipes.errors import ConfigError


def is_id(source: str) -> bool:
    """Whether `source` names a model on the Hub, rather than a path."""
    return not (Path(source).expanduser().exists() or source.startswith((".", "/", "~")) or source.count("/") > 1)


def why_not(error: Exception, revision: str | None) -> str:
    """The cause of a failed download, and what to do about it."""
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return "it is gated. Accept its licence on the Hub, and set HF_TOKEN"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"it has no revision {revision}. Check --hf-revision"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return "there is no such folder, or model on the Hub. Check the name; a private model needs HF_TOKEN"
    if isinstance(error, errors.LocalEntryNotFoundError):
        return "it is not in the cache, and the Hub is offline or out of reach. Give a folder"
    return f"the download failed ({str(error).strip().partition(chr(10))[0]}). Give a folder"


def download(repository: str, name: str, revision: str | None, flag: str) -> Path | None:
    """None if the model has no such file. The library reads the token, cache and offline mode from the environment."""
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise ConfigError(
            f"{flag} needs huggingface-hub for a model's id. Install it, or give a folder.", [flag]
        ) from None
    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    except Exception as error:  # Which class a network fault has depends on the library's version.
        if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
            return None
        cause = why_not(error, revision)
        raise ConfigError(
            f"{flag} {repository}: {cause}{f' with its {name}' * cause.endswith('folder')}.", [flag]
        ) from None
