"""Peak rates of each system, per GPU and without sparsity.

They are published figures, from NVIDIA's aiconfigurator and MLPerf system descriptions. The A100's, the links to the
host, the GB200's network and all of Rubin's are second-hand.
"""

from dataclasses import dataclass

from perf_recipes.config import GPUS, ConfigContainer
from perf_recipes.config.gpus import LINK_GBPS, QUANTIZED_TFLOPS
from perf_recipes.errors import ConfigError

CPU = "cpu"


@dataclass(frozen=True, slots=True)
class Hardware:
    """Rates are in FLOP/s, and in bytes a second in one direction."""

    name: str
    fitted_as: str
    """Whose efficiency constants it takes: its own, if it has ever been measured."""
    host: str
    bf16: float
    fp8: float
    fp4: float
    hbm: float
    nvlink: float
    network: float
    host_link: float
    domain: int

    def peak(self, precision: str) -> float:
        """The matmul rate for one of `tuning.PRECISIONS`, or for "fp32", which runs as TF32."""
        return {"fp32": self.bf16 / 2, "bf16": self.bf16, "nvfp4": self.fp4}.get(precision, self.fp8)

    def neighbours(self, size: int, stride: int, num_gpus: int) -> int:
        """How many of a group's `size` ranks, `stride` apart, share an NVLink domain.

        A job that spans racks is taken to use a power of two of each rack's GPUs, so that groups do not straddle.
        """
        reach = self.domain if num_gpus <= self.domain else 1 << self.domain.bit_length() - 1
        return max(min(reach // stride, size), 1)


# Fitted as, host; GB/s of HBM and of the link to the host.
_RATES = {
    "a100": ("a100", "x86", 2039, 32),
    "h100": ("h100", "x86", 3350, 64),
    "h200": ("h100", "x86", 4800, 64),
    "b200": ("b200", "x86", 7700, 64),
    "b300": ("b300", "x86", 7750, 128),
    "gb200": ("gb200", "grace", 8000, 225),
    "gb300": ("gb300", "grace", 8000, 225),
    "vrnvl72": ("gb300", "grace", 19200, 450),
}
_CPU = Hardware(CPU, "h100", "x86", 1e11, 1e11, 1e11, 1e10, 1e9, 1e9, 1e10, domain=64)
"""A nominal core. Only a calibration, which sets its scale, uses it."""


def hardware_of(cfg: ConfigContainer, name: str | None = None) -> Hardware:
    """The config's system, or the one that is named."""
    if name == CPU:
        return _CPU
    gpu = next((known for known in GPUS if known == (name or cfg.target.gpu)), None)
    if gpu is None:
        raise ConfigError(f"The config names no GPU to plan for. Give -g with one of {', '.join(GPUS)}.", ["-g"])
    (fitted_as, host, *links), (fp8, fp4) = _RATES[gpu], QUANTIZED_TFLOPS[gpu]
    hbm, host_link, nvlink, network = (rate * 1e9 for rate in (*links, *LINK_GBPS[gpu]))
    facts = GPUS[gpu]
    domain = facts.nvlink_domain
    if domain == facts.gpus_per_node and cfg.target.proxy != "local":  # NVLink ends with the node, however small.
        domain = min(domain, cfg.target.gpus_per_node)
    matmuls = facts.bf16_tflops * 1e12, fp8 * 1e12, (fp4 or fp8) * 1e12
    return Hardware(gpu, fitted_as, host, *matmuls, hbm, nvlink, network, host_link, domain)
