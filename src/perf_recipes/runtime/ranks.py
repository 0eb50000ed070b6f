"""Which process of the job this is, read from the launcher's variables without loading torch."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from perf_recipes.errors import ConfigError


@dataclass(frozen=True, slots=True)
class Ranks:
    """One process's place in a job. `rendezvous` is `None` when no launcher started it."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    rendezvous: tuple[str, int] | None = None

    @property
    def has_own_gpu(self) -> bool:
        """Whether Slurm may have shown this task its own GPU alone, as `--gpus-per-task=1` does."""
        return "SLURM_GPUS_PER_TASK" in os.environ or "SLURM_GPU_BIND" in os.environ

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def is_last(self) -> bool:
        return self.rank == self.world_size - 1

    @classmethod
    def from_environment(cls, env: Mapping[str, str] = os.environ) -> "Ranks":
        """torchrun's variables win over Slurm's, which its workers inherit from the one task of their node."""
        if "RANK" in env and "WORLD_SIZE" in env:
            rank, world_size = _number(env, "RANK"), _number(env, "WORLD_SIZE")
            local_rank = _number(env, "LOCAL_RANK", 0)
            local_world_size = _number(env, "LOCAL_WORLD_SIZE", local_rank + 1)
            host, port = "127.0.0.1", 29500
        elif "SLURM_PROCID" in env and "SLURM_STEP_ID" in env:  # a batch script itself has the first, and is no task
            rank, world_size = _number(env, "SLURM_PROCID"), _number(env, "SLURM_NTASKS")
            local_rank = _number(env, "SLURM_LOCALID", 0)
            counts = re.findall(
                r"(?:^|,)(\d+)", env.get("SLURM_STEP_TASKS_PER_NODE", env.get("SLURM_TASKS_PER_NODE", ""))
            )
            local_world_size = max([local_rank + 1, *map(int, counts)])
            host = first_host(env.get("SLURM_STEP_NODELIST", env.get("SLURM_JOB_NODELIST", "127.0.0.1")))
            port = 20000 + _number(env, "SLURM_JOB_ID", 0) % 10000  # jobs that share a node get different ports
        else:
            return cls()
        host = env.get("MASTER_ADDR", env.get("PET_MASTER_ADDR", host))
        port = _number(env, "MASTER_PORT", _number(env, "PET_MASTER_PORT", port))
        return cls(rank, world_size, local_rank, local_world_size, (host, port))


def first_host(nodelist: str) -> str:
    """The first name in a Slurm host list such as `gpu[03-05,09],login1`; containers seldom have `scontrol`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodelist).split(",")[0]


def _number(env: Mapping[str, str], name: str, default: int | None = None) -> int:
    if name not in env and default is not None:
        return default
    text = env.get(name, "")
    if not text.strip().isdecimal():
        raise ConfigError(f"{name} must be a whole number, not {text!r}. Start the job with torchrun or srun.")
    return int(text)
