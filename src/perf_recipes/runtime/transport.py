"""Which network NCCL chooses on each node. This has never met a GPU.

NCCL says so only in its debug log. Sending a rank's log to a file would hide its warnings, and printing it would bury
them. So a process of its own asks the same library, with the same variables, for a communicator of one rank.
"""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from perf_recipes.runtime import machine
from perf_recipes.runtime.ranks import Ranks

UNKNOWN = "(not known)"
_PROGRAM = """import ctypes, sys
nccl, communicator = ctypes.CDLL(sys.argv[1]), ctypes.c_void_p()
if nccl.ncclCommInitAll(ctypes.byref(communicator), 1, ctypes.byref(ctypes.c_int(int(sys.argv[2])))) == 0:
    nccl.ncclCommDestroy(communicator)"""


def by_node(ranks: Ranks, device: torch.device) -> dict[str, list[str]]:
    """The nodes of each network, on the first rank. Every rank must call it."""
    own = (chosen_network(loaded_library(), device.index or 0), machine.node_name()) if ranks.local_rank == 0 else None
    everyone: list[tuple[str, str] | None] = [None] * ranks.world_size
    dist.all_gather_object(everyone, own)
    found: dict[str, list[str]] = {}
    for network, node in filter(None, everyone):
        found.setdefault(network, []).append(node)
    return found


def loaded_library() -> str | None:
    """The NCCL that torch has loaded, unless it is linked into torch itself."""
    found = re.search(r"/.*/libnccl\.so[.\d]*$", Path("/proc/self/maps").read_text("latin-1"), re.MULTILINE)
    return found[0] if found else None


def chosen_network(library: str | None, gpu: int) -> str:
    """Such as IB, Libfabric or Socket. Failing to find out never stops a run."""
    if library is None:
        return UNKNOWN
    with contextlib.suppress(OSError, subprocess.TimeoutExpired), tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "nccl.log")
        env = {name: value for name, value in os.environ.items() if name != "NCCL_COMM_ID"} | {"NCCL_RAS_ENABLE": "0"}
        env |= {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,NET", "NCCL_DEBUG_FILE": str(log)}
        subprocess.run(
            [sys.executable, "-S", "-c", _PROGRAM, library, str(gpu)], env=env, capture_output=True, timeout=60
        )
        if found := re.search(r"Using network (.+)", log.read_text("latin-1")):
            return found[1].strip()
    return UNKNOWN
