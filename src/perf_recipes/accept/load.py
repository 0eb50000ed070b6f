"""Every GPU of a node under sustained matmuls, then its memory and its link to the host. This has run on CPU alone."""

import contextlib
import os
import platform
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from perf_recipes.accept import hostlists
from perf_recipes.errors import TrainingError
from perf_recipes.runtime.machine import node_name, version_of

_BATCH = 16


def measure(kind: str, count: int, seconds: float) -> dict[str, Any]:
    """The matmuls run on all GPUs at once, for the power and heat. The copies take turns, since GPUs share links."""
    if kind == "cuda" and (seen := torch.cuda.device_count()) < count:
        raise TrainingError(f"On node {node_name()} the job sees {seen} GPUs, but needs {count}. Check nvidia-smi.")
    torch.set_num_threads(1)
    devices = [torch.device(kind, index) for index in range(count)]
    held: list[torch.Tensor] = []  # torch would hand one GPU's pinned buffer to the next, wherever that is.
    with ThreadPoolExecutor(count) as threads:
        found = list(threads.map(lambda device: _matmuls(device, seconds), devices))
        for figures, device in zip(found, devices, strict=True):
            figures |= threads.submit(_copies, device, held).result()
    software = {"Python": platform.python_version(), "PyTorch": torch.__version__}
    if kind == "cuda":
        software |= {"CUDA": str(torch.version.cuda), "NCCL": _nccl()}
    names = {"Megatron-Core": "megatron-core", "Transformer Engine": "transformer-engine"}
    software |= {name: version for name, package in names.items() if (version := version_of(package))}
    return {"devices": found, "software": software}


def _nccl() -> str:
    return ".".join(map(str, torch.cuda.nccl.version()))  # type: ignore[no-untyped-call, unused-ignore]


def _wait(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _matmuls(device: torch.device, seconds: float) -> dict[str, float]:
    """Random values draw the most power. Every product of them must equal the first, bit for bit."""
    size, dtype = (8192, torch.bfloat16) if device.type == "cuda" else (512, torch.float32)
    wrong = _wrong_rows(size, dtype, device)
    left, right = torch.randn(2, size, size, dtype=dtype, device=device)
    first, products = torch.matmul(left, right), torch.empty(_BATCH, size, size, dtype=dtype, device=device)
    busy, done, until = 0.0, 0, _wait(device) + seconds
    while (start := _wait(device)) < until or not done:
        for product in products:
            torch.matmul(left, right, out=product)
        busy, done = busy + _wait(device) - start, done + _BATCH
        wrong += sum(not torch.equal(product, first) for product in products)
    return {"matmul": 2 * size**3 * done / busy / 1e12, "wrong": wrong + _wrong_rows(size, dtype, device)}


def _wrong_rows(size: int, dtype: torch.dtype, device: torch.device) -> int:
    """Freivalds' check on the host. A third of the entries are 1 or -1, so BF16 holds every sum exactly."""
    values = torch.tensor([-1, 0, 0, 0, 0, 1], dtype=dtype, device=device)
    left, right = values[torch.randint(6, (2, size, size), device=device)]
    product, weights = torch.matmul(left, right), torch.randint(1, 1024, (size,)).double()
    expected = left.cpu().double().mv(right.cpu().double().mv(weights))
    return int((product.cpu().double().mv(weights) != expected).sum())


def _copies(device: torch.device, held: list[torch.Tensor]) -> dict[str, float]:
    """GB/s. A copy within memory reads and writes each byte."""
    size = 1 << 30 if device.type == "cuda" else 1 << 26
    source, target = torch.randint(256, (2, size), dtype=torch.uint8, device=device)
    figures = {"memory": 2 * size / _seconds(lambda: target.copy_(source), device) / 1e9}
    figures["wrong_copies"] = not torch.equal(source, target)
    if device.type == "cuda":
        _move_near(device)
        held.append(host := torch.empty(size, dtype=torch.uint8, pin_memory=True))
        out = _seconds(lambda: host.copy_(source, non_blocking=True), device)
        target.zero_()
        back = _seconds(lambda: target.copy_(host, non_blocking=True), device)
        figures["host"] = size / max(out, back) / 1e9
        figures["wrong_copies"] += not torch.equal(source, target)
    return figures


def _seconds(copy: Callable[[], object], device: torch.device) -> float:
    copy()
    start = _wait(device)
    for _ in range(20):
        copy()
    return (_wait(device) - start) / 20


def _move_near(device: torch.device) -> None:
    """Memory is pinned on the socket of the thread that asks, and the far one is much slower."""
    about: Any = torch.cuda.get_device_properties(device)
    address = f"{about.pci_domain_id:04x}:{about.pci_bus_id:02x}:{about.pci_device_id:02x}.0"
    with contextlib.suppress(OSError):
        cores = Path("/sys/bus/pci/devices", address, "local_cpulist").read_text(encoding="ascii").strip()
        os.sched_setaffinity(0, map(int, hostlists.expand(f"[{cores}]")))
