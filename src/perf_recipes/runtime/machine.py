"""What this machine has, found without loading torch or starting CUDA.

CUDA reads its variables once, when it starts, so it must not start before the recipe's environment is set.
"""

import contextlib
import importlib.metadata
import importlib.util
import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version

NODE = "PERF_RECIPES_NODE"
"""The variable in which a pod is told its node's name."""
EXPECTED_GPUS = "PERF_RECIPES_GPUS"
"""The variable in which a launcher says how many GPUs each node was promised."""


@dataclass(frozen=True, slots=True)
class InstalledGpu:
    """A GPU as its driver describes it."""

    name: str
    capability: tuple[int, int]
    driver: str


@contextlib.contextmanager
def _nvml() -> Iterator[Any]:
    """The driver's management library. Without a working driver, its first call ends the block."""
    import pynvml

    with contextlib.suppress(pynvml.NVMLError), contextlib.ExitStack() as ending:
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            ending.callback(pynvml.nvmlShutdown)
        yield pynvml


def first_gpu() -> InstalledGpu | None:
    """The first GPU that this process may use. A node's GPUs are taken to be alike."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    if visible_gpus():
        with _nvml() as nvml:
            gpu = nvml.nvmlDeviceGetHandleByIndex(int(listed) if listed.isdecimal() else 0)
            capability = nvml.nvmlDeviceGetCudaComputeCapability(gpu)
            return InstalledGpu(nvml.nvmlDeviceGetName(gpu), capability, nvml.nvmlSystemGetDriverVersion())
    return None


def visible_gpus() -> int:
    """The number of CUDA devices that a process started from here would see."""
    count = 0
    with _nvml() as nvml:
        count = int(nvml.nvmlDeviceGetCount())
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return count
    names = [name.strip() for name in listed.split(",")]
    usable = next((place for place, name in enumerate(names) if not name or name.startswith("-")), len(names))
    return min(count, usable)  # CUDA stops at the first entry that names no device


def node_name() -> str:
    """As the scheduler knows it. A pod's host name is its own."""
    return os.environ.get(NODE) or os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def installed(module: str) -> bool:
    """Whether a top-level module could be imported."""
    return importlib.util.find_spec(module) is not None


def version_of(distribution: str) -> str | None:
    """The version of the first copy on the path, if there is one."""
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def release(version: str) -> tuple[int, ...]:
    """The leading numbers of a version. Containers carry builds like "2.16.0.dev0+abc", which count as 2.16.0."""
    try:
        return Version(version).release
    except InvalidVersion:
        return ()


def usable_cores() -> int:
    """The cores that this process may use, within its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    match _cgroup("cpu.max").split():
        case [quota, period] if quota.isdecimal():
            return max(1, min(cores, int(quota) // int(period)))
    return cores


def threads_for_each(ranks: int) -> int:
    """CPU threads for one of this machine's `ranks`: an exported `OMP_NUM_THREADS`, or an equal share of the cores."""
    exported = os.environ.get("OMP_NUM_THREADS", "")
    if exported.isdecimal() and int(exported) > 0 and not _set_by_torchrun():
        return int(exported)
    return max(usable_cores() // ranks, 1)


def _set_by_torchrun() -> bool:
    """torchrun gives its workers one thread each, unless it was itself started with the variable."""
    try:
        launcher = Path(f"/proc/{os.getppid()}/environ").read_bytes()
    except OSError:
        return False
    return (
        b"TORCHELASTIC_RUN_ID=" not in launcher
        and b"OMP_NUM_THREADS=" not in launcher
        and "TORCHELASTIC_RUN_ID" in os.environ
    )


def memory_bytes() -> int:
    """Main memory, or the container's limit where that is lower."""
    total, limit = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), _cgroup("memory.max")
    return min(total, int(limit)) if limit.isdecimal() else total


def _cgroup(name: str) -> str:
    try:
        return Path("/sys/fs/cgroup", name).read_text(encoding="ascii").strip()
    except OSError:
        return ""
