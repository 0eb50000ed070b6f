"""Fixed limits for a GPU and a fabric, from published figures. None was measured by this project."""

from typing import Literal

from perf_recipes.config.gpus import GPUS, is_rack
from perf_recipes.fabric.ceilings import ceilings
from perf_recipes.fabric.references import SHARE, reference_for
from perf_recipes.fabric.runs import Run

_BEST_SHAPE, _AZURE = "stas00/ml-engineering", "Azure/ai-infrastructure-on-azure"
_MATMUL_TFLOPS = {"a100": 271, "h100": 795, "h200": 795, "b200": 1745, "b300": 1769, "gb200": 1822, "gb300": 1850}
_MATMUL_SHARE = 0.7
"""Our own choice. The published figures are for the best shape, and ours is one shape under a long load."""
_MEMORY_GBPS = {"a100": 1173, "h100": 1905, "h200": 2333, "b200": 4073, "b300": 4623, "gb200": 2603, "gb300": 4523}
_HOST_GBPS = {"a100": 21, "h100": 48, "h200": 48, "gb200": 48, "gb300": 180}

Floor = tuple[float | None, str]


def gpu_floors(gpu: str) -> dict[str, Floor]:
    """For each figure of the GPU stage."""
    best, source = _MATMUL_TFLOPS.get(gpu), _AZURE if gpu == "gb300" else _BEST_SHAPE
    return {
        "matmul": (best and round(_MATMUL_SHARE * best), f"{_MATMUL_SHARE:.0%} of the published {best} ({source})"),
        "memory": (_MEMORY_GBPS.get(gpu), "the limit of NVIDIA's DCGM"),
        "host": (_HOST_GBPS.get(gpu), "the limit of Azure/azurehpc-health-checks"),
    }


def fabric_floor(gpu: str, nodes: int, collective: str, size: int, link: Literal["NVLink", "network"]) -> Floor:
    """What `fabric check` would hold such a run to. The published figures of racks are all over NVLink."""
    run = Run("", collective, "user", ranks=nodes * GPUS[gpu].gpus_per_node)
    if not (is_rack(gpu) and link == "network") and (found := reference_for(run, gpu, size)):
        share = "the published limit" if found.limit else f"{SHARE:.0%} of the published {found.measured:g}"
        return found.floor, f"{share} ({found.source})"
    best = ceilings(run, gpu, link)[0]
    return round(best.sound, 1), f"{best.sound / best.rate:.0%} of the {best.link} ceiling of {best.rate:.0f}"
