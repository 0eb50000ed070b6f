"""Reading a checkpoint without running code from it."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from megatron.core.safe_globals import patch_dcp_metadata_loading
from torch.distributed.checkpoint.filesystem import FileSystemReader

_FORCE = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"


def reader(path: Path) -> FileSystemReader:
    """Its metadata goes through Megatron-Core's restricted unpickler, and torch reads tensors as weights only."""
    patch_dcp_metadata_loading()
    return FileSystemReader(path)


@contextlib.contextmanager
def plain_objects_only() -> Iterator[None]:
    """Torch unpickles a checkpoint's other objects without restriction, unless this variable overrules it."""
    before = os.environ.get(_FORCE)
    os.environ[_FORCE] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_FORCE]
        else:
            os.environ[_FORCE] = before
