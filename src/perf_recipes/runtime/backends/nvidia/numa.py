"""Keep a rank's threads and host memory beside its GPU.

Launch-bound steps and offloaded activations both slow down across a socket link. The node comes from the GPU's own
PCI entry, so no table of systems is needed, and plain torchrun gets it without `numactl`.
"""

import contextlib
import ctypes
import os
from pathlib import Path


def bind(pci_address: str, sysfs: Path = Path("/sys")) -> str:
    """Bind this process to the NUMA node of a PCI device such as "0009:01:00.0", and say what was done."""
    try:
        node = int((sysfs / "bus/pci/devices" / pci_address / "numa_node").read_text())
        local = parse_cpu_list((sysfs / f"devices/system/node/node{node}/cpulist").read_text())
    except (OSError, ValueError):
        return "no NUMA binding: the system reports no NUMA node for the GPU"
    cores = local & os.sched_getaffinity(0)  # what Slurm or Kubernetes allows is never widened
    if not cores:
        return f"no NUMA binding: the job's CPU affinity includes no core of the GPU's NUMA node {node}"
    for thread in Path("/proc/self/task").iterdir():  # affinity is a thread's own, and CUDA has started some
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cores)
    memory = "bound" if _bind_memory(node) else "placed by first touch"
    return f"bound to NUMA node {node}: {len(cores)} cores, memory {memory}"


def parse_cpu_list(text: str) -> set[int]:
    """The kernel's list format: "0-3,8" is 0, 1, 2, 3 and 8."""
    spans = [part.split("-") for part in text.strip().split(",") if part]
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def _bind_memory(node: int) -> bool:
    """Needs libnuma, and a container that allows the system call."""
    try:
        set_mempolicy = ctypes.CDLL("libnuma.so.1").set_mempolicy
    except OSError:
        return False
    bits, strictly = 8 * ctypes.sizeof(ctypes.c_ulong), 2  # MPOL_BIND
    mask = (ctypes.c_ulong * (node // bits + 1))()
    mask[node // bits] = 1 << node % bits
    return bool(set_mempolicy(strictly, mask, ctypes.c_ulong(len(mask) * bits + 1)) == 0)
