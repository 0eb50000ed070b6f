"""The GPUs that recipes target, one record each.

The figures are published ones, per GPU and without sparsity, from NVIDIA's aiconfigurator, Megatron-Bridge and MLPerf's
system descriptions. Memory is from public logs and out-of-memory messages. The links to the host, the GB200's network
and Rubin's rates are second-hand.
"""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

from perf_recipes.config.values import OneOf


@dataclass(frozen=True, slots=True)
class Gpu:
    """One kind of GPU, in the system that it ships in. Links are in GB/s one way, and by default an H100's."""

    architecture: Literal["Ampere", "Hopper", "Blackwell", "Rubin"]
    compute_capability: tuple[int, int]
    memory_gib: float
    """What PyTorch can use, which is up to 1 GiB less than nvidia-smi's total."""
    bf16_tflops: int
    gpus_per_node: int
    nvlink_domain: int
    """How many GPUs reach one another over NVLink: a node's 8, or a rack's 72."""
    fp8_tflops: int | None = None
    fp4_tflops: int | None = None
    hbm_gbps: int = 3350
    nvlink_gbps: int = 450
    network_gbps: int = 50
    """Of the port that the reference system gives each GPU."""
    host_gbps: int = 64
    env_vars: tuple[tuple[str, int], ...] = ()
    """What every run on it should have set."""

    def tflops(self, precision: str) -> float:
        """The peak for one of `tuning.PRECISIONS`, or for "fp32", which runs as TF32. A missing format runs wider."""
        fp8 = self.fp8_tflops or self.bf16_tflops
        return {"fp32": self.bf16_tflops / 2, "bf16": self.bf16_tflops, "nvfp4": self.fp4_tflops}.get(precision) or fp8


_H100 = Gpu("Hopper", (9, 0), 79.1, 989, gpus_per_node=8, nvlink_domain=8, fp8_tflops=1978)
GPUS: dict[str, Gpu] = {
    "h100": _H100,
    "h200": replace(_H100, memory_gib=139.8, hbm_gbps=4800),
    # Architecture, capability, GiB, BF16; GPUs in a node and a domain; FP8, FP4; HBM, NVLink, network, host.
    "b200": Gpu("Blackwell", (10, 0), 178.3, 2250, 8, 8, 4500, 9000, 7700, 900, 50, 64),
    # With the variable, NCCL pins its threads near the GPU, whatever the job's own CPU binding.
    "b300": Gpu(
        "Blackwell", (10, 3), 267.7, 2250, 8, 8, 4500, 14000, 7750, 900, 100, 128, (("NCCL_IGNORE_CPU_AFFINITY", 1),)
    ),
    "gb200": Gpu("Blackwell", (10, 0), 184.3, 2500, 4, 72, 5000, 10000, 8000, 900, 50, 225),
    "gb300": Gpu("Blackwell", (10, 3), 276.5, 2500, 4, 72, 5000, 15000, 8000, 900, 100, 225),
    "vrnvl72": Gpu("Rubin", (10, 7), 279.8, 4000, 4, 72, 17500, 35000, 19200, 1500, 200, 450),
    # The 80 GB SXM part. No recipe targets it; older measurements were made on it.
    "a100": Gpu("Ampere", (8, 0), 79.1, 312, 8, 8, None, None, 2039, 300, 25, 32),
}
GpuName = Annotated[str, OneOf(GPUS)]


def is_rack(gpu: GpuName) -> bool:
    """Whether its NVLink joins nodes."""
    return rack_nodes(gpu) > 1


def rack_nodes(gpu: GpuName) -> int:
    """The nodes of one NVLink domain, as the system ships."""
    return GPUS[gpu].nvlink_domain // GPUS[gpu].gpus_per_node
