"""Published bus bandwidths. None was measured by this project."""

import re
from dataclasses import dataclass

from perf_recipes.config.gpus import GPUS, GpuName
from perf_recipes.fabric.runs import Run

SHARE = 0.85
"""Of a published measurement, what a run must reach where no limit is published. This margin is our own choice."""


@dataclass(frozen=True, slots=True)
class Reference:
    """A figure for one system, scale, collective and message size, in GB/s."""

    gpu: str
    ranks: int
    collective: str
    size: int
    measured: float | None
    limit: float | None
    source: str

    @property
    def floor(self) -> float:
        """The least that passes."""
        return self.limit or round(SHARE * (self.measured or 0), 1)


def _curve(gpu: str, ranks: int, collective: str, source: str, by_gib: dict[float, float]) -> list[Reference]:
    return [Reference(gpu, ranks, collective, int(gib * 2**30), busbw, None, source) for gib, busbw in by_gib.items()]


_CRUSOE = "Crusoe's GB200 NVL72 validation guide"
_COREWEAVE = "coreweave/nccl-tests"
_CLUSTER = "xxrjun/nccl-tests-cluster"
_SUPERBENCH = "microsoft/superbenchmark"
_HEALTH = "Azure/azurehpc-health-checks"
_GIB = 2**30

REFERENCES = (
    *_curve("gb200", 72, "all_reduce", _COREWEAVE, {0.5: 586, 1: 681, 2: 758, 8: 835}),
    *_curve("gb200", 72, "all_reduce", _CRUSOE, {4: 831, 16: 890, 32: 907}),
    *_curve("gb200", 144, "all_reduce", _COREWEAVE, {16: 810}),
    *_curve("gb200", 1440, "all_reduce", _COREWEAVE, {2: 287, 4: 346, 8: 381, 16: 406}),
    Reference("gb300", 72, "all_reduce", 16 * _GIB, 937, 600, "Azure/ai-infrastructure-on-azure"),
    *_curve("h100", 8, "all_reduce", _CLUSTER, {0.25: 435, 1: 470, 4: 480}),
    Reference("h100", 8, "all_reduce", 16 * _GIB, 482, 460, f"{_CLUSTER}; limit: {_HEALTH}"),
    *_curve("h100", 8, "all_gather", _CLUSTER, {0.25: 326, 1: 345, 16: 362}),
    *_curve("h100", 8, "reduce_scatter", _CLUSTER, {0.25: 326, 1: 343, 16: 365}),
    *_curve("h100", 8, "alltoall", _CLUSTER, {0.25: 302, 1: 332, 16: 348}),
    *_curve("h100", 8, "sendrecv", _CLUSTER, {0.25: 299, 1: 361, 16: 367}),
    Reference("h200", 8, "all_reduce", 16 * _GIB, None, 431, _HEALTH),
    Reference("h100", 16, "all_reduce", 16 * _GIB, 487, 300, "awslabs/awsome-distributed-ai; limit: NVIDIA/aicr, EKS"),
    Reference("h200", 16, "all_reduce", 16 * _GIB, 478, 300, "nebius/ml-cookbook; limit: NVIDIA/aicr, EKS"),
    *_curve("h100", 80, "all_reduce", _CLUSTER, {4: 314, 16: 321}),
    *_curve("h100", 80, "all_gather", _CLUSTER, {4: 313, 16: 324}),
    *_curve("h100", 80, "reduce_scatter", _CLUSTER, {4: 314, 16: 323}),
    *_curve("h100", 80, "alltoall", _CLUSTER, {1: 50.1, 16: 50.4}),
    *_curve("h100", 80, "sendrecv", _CLUSTER, {1: 15.2}),
    Reference("a100", 8, "all_reduce", 8 * _GIB, None, 228, _HEALTH),
    *_curve("a100", 8, "all_gather", _SUPERBENCH, {8: 223}),
    *_curve("a100", 8, "alltoall", _SUPERBENCH, {8: 224}),
    *_curve("a100", 8, "broadcast", _SUPERBENCH, {8: 233}),
)


def gpu_named(product: str) -> GpuName | None:
    """The system that a product name such as `NVIDIA H100 80GB HBM3` belongs to. PCIe cards belong to none."""
    words = re.split(r"[^a-z0-9]+", product.lower())
    if "pcie" in words or ("nvl" in words and not {"gb200", "gb300"} & set(words)):
        return None
    return next((name for name in GPUS if name in words), None)


def reference_for(run: Run, gpu: str | None, size: int) -> Reference | None:
    """The figure at the nearest size that is not larger, for the same collective on as many whole nodes."""
    if gpu is None or run.named == "guessed":
        return None
    hosts = {device.host for device in run.devices if device.group == 0}
    if run.hosts and len(hosts) * GPUS[gpu].gpus_per_node != run.ranks:
        return None
    key = gpu, run.ranks, run.collective
    # Sizes are rounded down to divide among the ranks.
    fitting = [one for one in REFERENCES if (one.gpu, one.ranks, one.collective) == key and one.size <= size * 1.01]
    return max(fitting, key=lambda one: one.size, default=None)
