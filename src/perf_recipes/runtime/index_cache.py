"""Arrays that are slow to work out, kept on disk so that ranks share one copy and later runs start at once."""

import hashlib
import shutil
import sys
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

Arrays = Sequence[npt.NDArray[Any]]
_VERSION = 1


class IndexCache:
    """A folder of entries, each of which appears only when whole. It is never needed: a miss is worked out again."""

    def __init__(self, folder: Path, *, quiet: bool) -> None:
        self._folder, self._quiet = folder, quiet

    def get(self, key: object, count: int, build: Callable[[], Arrays]) -> Arrays:
        """The `count` arrays that `build` gives. The text of `key` must cover all that they depend on."""
        entry = self._folder / f"v{_VERSION}-{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}"
        if (stored := _read(entry, count)) is not None:
            return stored
        arrays = build()
        partial = entry.with_suffix(f".{uuid.uuid4().hex}.partial")
        try:
            partial.mkdir(parents=True)
            for number, array in enumerate(arrays):
                np.save(partial / f"{number}.npy", array, allow_pickle=False)
            if _read(entry, count) is None:  # Another job may have been quicker.
                shutil.rmtree(entry, ignore_errors=True)
                partial.rename(entry)
        except OSError as error:
            if not self._quiet and not entry.exists():
                self._quiet = True
                print(
                    f"warning: The sample index cannot be cached in {self._folder} ({error.strerror or error}), so "
                    "every rank builds it in memory. Set --index_mapping_dir to a writable directory.",
                    file=sys.stderr,
                )
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return _read(entry, count) or arrays


def _read(entry: Path, count: int) -> Arrays | None:
    try:
        return [np.load(entry / f"{number}.npy", mmap_mode="r", allow_pickle=False) for number in range(count)]
    except (OSError, ValueError, EOFError):
        return None
