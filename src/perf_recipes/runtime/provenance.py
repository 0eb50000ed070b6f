"""`environment.json`: the software, GPU and variables that a run had, so that two runs can be told apart."""

import os
import platform
import re
from typing import Any

from perf_recipes.config import ConfigContainer
from perf_recipes.credentials import is_secret, masked
from perf_recipes.results.folder import FORMAT_VERSION
from perf_recipes.runtime import machine
from perf_recipes.runtime.backends.nvidia.requirements import Software

# Only variables that tune training are kept, so that a secret under an unforeseen name is left out too.
_TUNING = re.compile(
    r"(CUDA|CUBLAS|CUDNN|CUDNNFE|NCCL|NVSHMEM|NVTE|OMP|MKL|PYTORCH|TORCH|TORCHINDUCTOR|TRITON|UCX|FI|GLOO|NVLINK|MAMBA)_"
    r"|(NVIDIA_(BUILD_ID|PRODUCT_NAME|\w*VERSION)|NEMO_VERSION|SLURM_JOB_(ID|NUM_NODES|PARTITION))$"
)
_PACKAGES = ("perf-recipes", "megatron-core", "torch", "triton", "nvidia-nccl-cu12", "nvidia-nccl-cu13")


def describe(cfg: ConfigContainer) -> dict[str, Any]:
    """What is known without torch. Call it once the config's variables are exported."""
    gpu = machine.first_gpu()
    versions = {name: version for name in _PACKAGES if (version := machine.version_of(name))}
    names = [name for name in sorted(os.environ) if _TUNING.match(name) or name in cfg.env_vars]
    return {
        "format_version": FORMAT_VERSION,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "versions": versions | Software.here().versions,
        "gpu": gpu and {"name": gpu.name, "capability": list(gpu.capability), "driver": gpu.driver},
        "gpus_on_node": machine.visible_gpus(),
        "cores": machine.usable_cores(),
        "environment": {name: masked(os.environ[name]) for name in names if not is_secret(name, os.environ[name])},
    }
