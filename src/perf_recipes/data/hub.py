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
        cause = why_not(error, revision)
        raise ConfigError(
            f"{flag} {repository}: {cause}{f' with its {name}' * cause.endswith('directory')}.", [flag]
        ) from None
