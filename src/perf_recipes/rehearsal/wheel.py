"""Transformer Engine's Python layer, kept in a cache.

It is not installed beside Megatron-Core, whose import fails when it finds Transformer Engine without its kernels.
"""

import os
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from perf_recipes.errors import ConfigError

DEFAULT_VERSION = "2.20.2"
_ENGINE = "transformer-engine"


def release(version: str) -> str:
    """A version as PyPI names it: 2.16 is 2.16.0."""
    if not re.fullmatch(r"[0-9]+\.[0-9]+(\.[0-9]+(\.post[0-9]+)?)?", version):
        raise ConfigError(f"--te {version} is not a version of Transformer Engine. Try {DEFAULT_VERSION}.", ["--te"])
    return version if version.count(".") > 1 else f"{version}.0"


def cache_folder(version: str) -> Path:
    """Where a version is, or would be, unpacked."""
    return _folder(_ENGINE, release(version))


def fetch(version: str) -> Path:
    """The folder that holds that version of Transformer Engine."""
    return unpacked(_ENGINE, release(version), "transformer_engine/pytorch/__init__.py")


def unpacked(name: str, version: str, member: str) -> Path:
    """The folder of a wheel that has the file `member`. It appears whole or not at all, and needs a network once."""
    folder = _folder(name, version)
    if (folder / member).is_file():
        return folder
    print(f"Fetching the Python code of {name} {version} into {folder} (first use only).", file=sys.stderr, flush=True)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".fetching-") as scratch:
            contents = Path(scratch, "unpacked")
            with zipfile.ZipFile(_download(f"{name}=={version}", Path(scratch), folder)) as wheel:
                wheel.extractall(contents)
            contents.rename(folder)
    except (OSError, zipfile.BadZipFile) as error:
        if not (folder / member).is_file():  # or another process was quicker
            raise ConfigError(
                f"{name} {version} could not be unpacked into {folder}: {error}. Delete that directory if it exists, "
                "or set PERF_RECIPES_CACHE to a writable directory."
            ) from None
    return folder


def _folder(name: str, version: str) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("PERF_RECIPES_CACHE") or home / "perf-recipes").absolute() / f"{name}-{version}"


def _download(requirement: str, into: Path, folder: Path) -> Path:
    """pip does it, so that the user's index, proxy and certificates apply."""
    options = ["--no-deps", "--only-binary=:all:", "--disable-pip-version-check", "--no-input", "--retries=1", "-q"]
    command = [sys.executable, "-m", "pip", "download", *options, f"--dest={into}", requirement]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    wheel = next(into.glob("*.whl"), None)
    if done.returncode or wheel is None:
        reason = (done.stderr.strip().splitlines() or ["no reason given"])[-1].removeprefix("ERROR: ")
        raise ConfigError(
            f"pip could not download {requirement}: {reason}. Check the version and the network, or download that "
            f"wheel elsewhere and unzip it into {folder}.",
            ["--te"],
        )
    return wheel
