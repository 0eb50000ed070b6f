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


def release(version: str) -> str:
    """A version as PyPI names it: 2.16 is 2.16.0."""
    if not re.fullmatch(r"[0-9]+\.[0-9]+(\.[0-9]+(\.post[0-9]+)?)?", version):
        raise ConfigError(f"--te {version} is not a version of Transformer Engine. Try {DEFAULT_VERSION}.", ["--te"])
    return version if version.count(".") > 1 else f"{version}.0"


def cache_folder(version: str) -> Path:
    """Where a version is, or would be, unpacked."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    root = Path(os.environ.get("PERF_RECIPES_CACHE") or home / "perf-recipes")
    return root.absolute() / f"transformer-engine-{release(version)}"


def fetch(version: str) -> Path:
    """The folder that holds the version. It appears whole or not at all, and only its first use needs a network."""
    folder, version = cache_folder(version), release(version)
    if _is_complete(folder):
        return folder
    print(f"Fetching Transformer Engine {version}'s Python layer into {folder}, once.", file=sys.stderr, flush=True)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".fetching-") as scratch:
            unpacked = Path(scratch, "unpacked")
            with zipfile.ZipFile(_download(version, Path(scratch), folder)) as wheel:
                wheel.extractall(unpacked)
            unpacked.rename(folder)
    except (OSError, zipfile.BadZipFile) as error:
        if not _is_complete(folder):  # or another process was quicker
            raise ConfigError(
                f"Transformer Engine {version} could not be unpacked into {folder}: {error}. Delete that folder if it "
                "exists, or set PERF_RECIPES_CACHE to one that you can write."
            ) from None
    return folder


def _is_complete(folder: Path) -> bool:
    return (folder / "transformer_engine" / "pytorch" / "__init__.py").is_file()


def _download(version: str, into: Path, folder: Path) -> Path:
    """pip does it, so that the user's index, proxy and certificates apply."""
    options = ["--no-deps", "--only-binary=:all:", "--disable-pip-version-check", "--no-input", "--retries=1", "-q"]
    command = [sys.executable, "-m", "pip", "download", *options, f"--dest={into}", f"transformer-engine=={version}"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    wheel = next(into.glob("*.whl"), None)
    if done.returncode or wheel is None:
        reason = (done.stderr.strip().splitlines() or ["no reason given"])[-1].removeprefix("ERROR: ")
        raise ConfigError(
            f"pip could not download transformer-engine=={version}: {reason}. Check the version and the network, or "
            f"download that wheel elsewhere and unzip it into {folder}.",
            ["--te"],
        )
    return wheel
