"""Reading a checkpoint without running code from it."""

import contextlib
from pathlib import Path

from megatron.core.safe_globals import patch_dcp_metadata_loading
from torch.distributed.checkpoint.filesystem import FileSystemReader

from perf_recipes.runtime.environment import exported

_FORCE = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"


def reader(path: Path) -> FileSystemReader:
    """Its metadata goes through Megatron-Core's restricted unpickler, and torch reads tensors as weights only."""
    patch_dcp_metadata_loading()
    return FileSystemReader(path)


def plain_objects_only() -> contextlib.AbstractContextManager[None]:
    """Torch unpickles a checkpoint's other objects without restriction, unless this variable overrules it."""
    return exported({_FORCE: 1})
