"""The variables that a rank sets before torch loads, and so before CUDA reads them."""

import contextlib
import os
import sys
from collections.abc import Iterator

from perf_recipes.config import ConfigContainer
from perf_recipes.runtime.ranks import Ranks

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def export_variables(cfg: ConfigContainer) -> None:
    os.environ.update({name: str(value) for name, value in cfg.env_vars.items()})


@contextlib.contextmanager
def own_gpu_only(cfg: ConfigContainer, ranks: Ranks) -> Iterator[str | None]:
    """Under NCCL EP, hide the node's other GPUs from this rank. Gives a line for the log, if there is one.

    NCCL EP maps its buffers into every GPU that it sees, and on Grace each of them slows every `munmap` of the process.
    """
    model, before = cfg.model, os.environ.get(_VISIBLE)
    visible = before.split(",") if before else [str(index) for index in range(ranks.local_world_size)]
    dispatcher = model.moe_token_dispatcher_type, model.moe_flex_dispatcher_backend
    dispatches = model.num_moe_experts and not cfg.get("model.moe_megakernel_backend")  # which needs to see its peers
    if not dispatches or dispatcher != ("flex", "ncclep") or len(visible) == 1 or ranks.has_own_gpu:
        yield None
    elif (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        yield "warning: CUDA was started before training, so each rank sees all of its node's GPUs, which slows NCCL EP"
    else:
        os.environ[_VISIBLE] = visible[ranks.local_rank].strip()
        try:
            yield "each rank sees only its own GPU, for NCCL EP"
        finally:
            del os.environ[_VISIBLE]
            if before is not None:
                os.environ[_VISIBLE] = before
