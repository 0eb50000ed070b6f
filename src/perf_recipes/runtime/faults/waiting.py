"""Whether a rank is waiting for others, seen from another of its threads."""

import json
import linecache
import sys
from pathlib import Path
from types import FrameType

import torch


def frame_of(thread: int) -> FrameType | None:
    return sys._current_frames().get(thread)


def is_in_wait(frame: FrameType) -> bool:
    """Over gloo, torch and Megatron-Core end every collective and transfer with its work's `wait`."""
    file = frame.f_code.co_filename
    return not file.endswith("threading.py") and ".wait(" in linecache.getline(file, frame.f_lineno or 0)


def has_unfinished_collective() -> bool:
    """Over NCCL the host runs on and blocks anywhere, so the flight recorder is asked instead."""
    dump = getattr(torch._C._distributed_c10d, "_dump_nccl_trace_json", None)
    groups = json.loads(dump(False, True)).get("pg_status", {}) if dump else {}
    return any(int(g["last_enqueued_collective"]) > int(g["last_completed_collective"]) for g in groups.values())


def place(frame: FrameType) -> str:
    return f"{frame.f_code.co_name} ({Path(frame.f_code.co_filename).name}:{frame.f_lineno})"
