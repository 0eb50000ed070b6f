"""torchrun's error file, from which it builds the summary that ends a failed job's output."""

import contextlib
import json
import os
import time
from pathlib import Path

DISK_FULL = (
    "The run directory cannot be written: the disk is full. Its checkpoints are intact. Free some space, then run "
    "the same command again."
)


def record_error(error: Exception) -> None:
    """In the form that `torch.distributed.elastic`'s `record` writes, less a traceback that would hide the sentence."""
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        details = {"py_callstack": str(error), "timestamp": str(int(time.time()))}
        with contextlib.suppress(OSError):
            Path(path).write_text(json.dumps({"message": {"message": str(error), "extraInfo": details}}), "utf-8")
