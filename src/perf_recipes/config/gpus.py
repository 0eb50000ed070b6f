"""Facts about the GPUs that recipes target.

The figures are published ones, per GPU and without sparsity, from NVIDIA's aiconfigurator and Megatron-Bridge. The
visible memory of the A100, H100, H200 and B200 and every Rubin figure but the system's shape are second-hand.
"""

from dataclasses import dataclass
from typing import Literal

GpuName = Literal["h100", "h200", "b200", "b300", "gb200", "gb300", "vrnvl72", "a100"]


@dataclass(frozen=True, slots=True)
class Gpu:
    """One kind of GPU, in the system that it ships in."""

    architecture: Literal["Ampere", "Hopper", "Blackwell", "Rubin"]
    compute_capability: tuple[int, int]
    memory_gib: float
    bf16_tflops: int
    gpus_per_node: int
    nvlink_domain: int
    """How many GPUs reach one another over NVLink: a node's 8, or a rack's 72."""


GPUS: dict[GpuName, Gpu] = {
    "h100": Gpu("Hopper", (9, 0), memory_gib=79.6, bf16_tflops=989, gpus_per_node=8, nvlink_domain=8),
    "h200": Gpu("Hopper", (9, 0), memory_gib=140.4, bf16_tflops=989, gpus_per_node=8, nvlink_domain=8),
    "b200": Gpu("Blackwell", (10, 0), memory_gib=179.1, bf16_tflops=2250, gpus_per_node=8, nvlink_domain=8),
    "b300": Gpu("Blackwell", (10, 3), memory_gib=268.6, bf16_tflops=2250, gpus_per_node=8, nvlink_domain=8),
    "gb200": Gpu("Blackwell", (10, 0), memory_gib=185.0, bf16_tflops=2500, gpus_per_node=4, nvlink_domain=72),
    "gb300": Gpu("Blackwell", (10, 3), memory_gib=277.5, bf16_tflops=2500, gpus_per_node=4, nvlink_domain=72),
    # The memory is the nominal 288 GB: what the driver reports is not published.
    "vrnvl72": Gpu("Rubin", (10, 7), memory_gib=268.2, bf16_tflops=4000, gpus_per_node=4, nvlink_domain=72),
    # The 80 GB SXM part, from its data sheet. No recipe targets it; older measurements were made on it.
    "a100": Gpu("Ampere", (8, 0), memory_gib=79.2, bf16_tflops=312, gpus_per_node=8, nvlink_domain=8),
}


def is_rack(gpu: GpuName) -> bool:
    """Whether its NVLink joins nodes."""
    return rack_nodes(gpu) > 1


def rack_nodes(gpu: GpuName) -> int:
    """The nodes of one NVLink domain, as the system ships."""
    return GPUS[gpu].nvlink_domain // GPUS[gpu].gpus_per_node


QUANTIZED_TFLOPS: dict[GpuName, tuple[int, int | None]] = {
    "h100": (1978, None),
    "h200": (1978, None),
    "b200": (4500, 9000),
    "b300": (4500, 14000),
    "gb200": (5000, 10000),
    "gb300": (5000, 15000),
    "vrnvl72": (17500, 35000),
    "a100": (312, None),  # It has neither, so this is its BF16 peak.
}
"""Dense peaks in FP8, and in FP4 where the GPU has it."""

LINK_GBPS: dict[GpuName, tuple[int, int]] = {
    "a100": (300, 25),
    "h100": (450, 50),
    "h200": (450, 50),
    "b200": (900, 50),
    "b300": (900, 100),
    "gb200": (900, 50),
    "gb300": (900, 100),
    "vrnvl72": (1500, 200),
}
"""GB/s in one direction, for each GPU: over NVLink, and over the network port that the reference system gives it."""
