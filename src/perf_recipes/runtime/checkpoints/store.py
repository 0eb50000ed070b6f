"""Checkpoints as folders: their names, their manifests, and how one becomes visible.

A save is written under a hidden name and renamed once every file is on disk, so `iter_*` is never a partial save.
"""

import hashlib
import json
import os
import re
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

from perf_recipes.config import ConfigContainer
from perf_recipes.errors import ConfigError

FORMAT_VERSION = 1
FOLDER, MANIFEST, CONFIG = "checkpoints", "manifest.json", "config.yaml"
_HIDDEN = ".partial-"


class DamagedError(Exception):
    """A checkpoint is not as it was written. The message says how."""


@dataclass(frozen=True, slots=True)
class Manifest:
    """What a checkpoint holds.

    Attributes:
        step: Steps done.
        updates: Steps that the optimizer did not skip, which is the position in the schedule.
        layout: The device and rank grid. Random number generators carry over only to the same one.
        files: Each file's size and SHA-256.
        samples: Samples read, which with the seed is the position in the data. None in a checkpoint that predates
            the field, whose global batch never changed.
    """

    step: int
    updates: int
    layout: str
    files: dict[str, tuple[int, str]]
    samples: int | None = None


def root(cfg: ConfigContainer, run_folder: Path) -> Path:
    """Where a run keeps its checkpoints."""
    return Path(cfg.checkpoint.save) if cfg.checkpoint.save else run_folder / FOLDER


def path_for(folder: Path, step: int) -> Path:
    return folder / f"iter_{step:07d}"


def hidden(path: Path) -> Path:
    """The name of a checkpoint while it is being written or deleted."""
    return path.with_name(_HIDDEN + path.name)


def listed(folder: Path) -> list[Path]:
    """The checkpoints in a folder, newest first."""
    found = [path for path in folder.glob("iter_*") if re.fullmatch(r"iter_[0-9]+", path.name)]
    return sorted(found, key=lambda path: int(path.name[5:]), reverse=True)


def under(path: Path) -> list[Path]:
    """The checkpoints that a user means by a run folder, a folder of checkpoints, or one checkpoint."""
    return [path] if (path / MANIFEST).exists() else listed(path) or listed(path / FOLDER)


def find(path: str | os.PathLike[str]) -> Path:
    """The newest checkpoint under `path`, verified. A damaged one is an error: nothing older is taken unasked."""
    if not (found := under(Path(path))):
        raise ConfigError(
            f"{path} contains no checkpoint. Give a run directory, or one of its {FOLDER}/iter_* directories."
        )
    try:
        verify(found[0], read_manifest(found[0]))
    except DamagedError as error:
        fix = f"Use the previous checkpoint, {found[1]}." if found[1:] else "Restore it from a backup."
        raise ConfigError(f"The checkpoint {found[0]} is damaged: {error}. {fix}") from None
    return found[0]


def fingerprint(file: Path) -> tuple[int, str]:
    with file.open("rb") as stream:
        return os.fstat(stream.fileno()).st_size, hashlib.file_digest(stream, "sha256").hexdigest()


def read_manifest(path: Path) -> Manifest:
    """Raises `DamagedError`, or `ConfigError` if it cannot be read or is of a later release."""
    try:
        fields = json.loads((path / MANIFEST).read_bytes())
        sealed = fields.pop("sha256", None) == _digest(fields)
        version = int(fields.pop("format_version"))
    except OSError as error:
        raise _unread(path, MANIFEST, error) from None
    except (ValueError, TypeError, AttributeError, KeyError, RecursionError):
        raise DamagedError(f"{MANIFEST} is corrupt") from None
    if version > FORMAT_VERSION:
        raise ConfigError(
            f"{path} has checkpoint format {version}, but this perf-recipes reads up to {FORMAT_VERSION}. Upgrade "
            "perf-recipes."
        )
    if not sealed:
        raise DamagedError(f"{MANIFEST} does not match its checksum")
    return Manifest(**{**fields, "files": {name: tuple(entry) for name, entry in fields["files"].items()}})


def verify(path: Path, manifest: Manifest, share: slice = slice(None)) -> None:
    """Read the files back, or a `share` of them, so that ranks can divide the work. Raises `DamagedError`."""
    for name in sorted(manifest.files)[share]:
        verify_file(path, name, manifest)


def verify_file(path: Path, name: str, manifest: Manifest) -> None:
    size, digest = manifest.files[name]
    try:
        found_size, found_digest = fingerprint(path / name)
    except OSError as error:
        raise _unread(path, name, error) from None
    if found_size != size:
        raise DamagedError(f"{name} has {found_size:,} bytes instead of {size:,}")
    if found_digest != digest:
        raise DamagedError(f"{name} does not match its checksum")


def _unread(path: Path, name: str, error: OSError) -> Exception:
    """Only a file that is gone is damage. Wrong permissions or failing storage say nothing of what was written."""
    if isinstance(error, FileNotFoundError):
        return DamagedError(f"{name} cannot be read ({error.strerror})")
    return ConfigError(
        f"{path / name} cannot be read ({error.strerror}). Fix the file's permissions or storage. Moving {path.name} "
        "elsewhere resumes from the previous checkpoint, if there is one, and loses the steps since."
    )


def publish(path: Path, manifest: Manifest) -> None:
    """Seal `hidden(path)` with its manifest, and give it its name."""
    partial = hidden(path)
    if unseen := sorted(manifest.files.keys() - {file.name for file in partial.iterdir()}):
        raise OSError(f"rank 0 cannot see {unseen[0]}, so the ranks do not share this file system")
    fields = {"format_version": FORMAT_VERSION, **asdict(manifest)}
    (partial / MANIFEST).write_text(json.dumps({**fields, "sha256": _digest(fields)}, indent=1), encoding="utf-8")
    for written in (*(file for file in partial.iterdir() if file.suffix != ".distcp"), partial):
        _sync(written)  # torch has synced the rest
    partial.rename(path)
    _sync(path.parent)


def prune(own: list[Path], keep: int) -> None:
    """Delete all but the first `keep`. Each is hidden first, so an interrupted deletion leaves no damaged one."""
    for path in own[keep:] if keep > 0 else ():
        shutil.rmtree(path.rename(hidden(path)))


def discard_partial(folder: Path) -> None:
    """Delete what an interrupted save or deletion left."""
    for path in folder.glob(f"{_HIDDEN}iter_*"):
        shutil.rmtree(path, ignore_errors=True)


def set_aside(path: Path) -> Path:
    """Rename a damaged checkpoint, so that its step can be saved again and nothing is deleted."""
    aside = path
    while aside.exists():
        aside = aside.with_name(aside.name + ".damaged")
    return path.rename(aside)


def _digest(fields: object) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
