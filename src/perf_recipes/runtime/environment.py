"""The variables that a rank sets before torch loads, and so before CUDA reads them."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping

from perf_recipes.config import ConfigContainer
from perf_recipes.config.layers import MEGAKERNEL
from perf_recipes.runtime.ranks import Ranks

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_READ_ONCE = ("CUDA_DEVICE_MAX_CONNECTIONS", "PYTORCH_CUDA_ALLOC_CONF")


@contextlib.contextmanager
def exported(variables: Mapping[str, object]) -> Iterator[None]:
    """Set for a while only: one that stayed would win over the next config's, as if the user had exported it."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update({name: str(value) for name, value in variables.items()})
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


def _cuda_has_started() -> bool:
    return bool((torch := sys.modules.get("torch")) and torch.cuda.is_initialized())


def too_late(cfg: ConfigContainer) -> str | None:
    """Before the config's variables are set: a line for the log, if CUDA has read some of them already."""
    changed = (name for name, value in cfg.env_vars.items() if os.environ.get(name) != str(value))
    if (names := sorted(name for name in changed if name.startswith(_READ_ONCE))) and _cuda_has_started():
        return f"warning: CUDA was started before training, and keeps the values that it saw then: {', '.join(names)}"
    return None


@contextlib.contextmanager
def own_gpu_only(cfg: ConfigContainer, ranks: Ranks) -> Iterator[str | None]:
    """Under NCCL EP, hide the node's other GPUs from this rank. Gives a line for the log, if there is one.

    NCCL EP maps its buffers into every GPU that it sees, and on Grace each of them slows every `munmap` of the process.
    """
    model, before = cfg.model, os.environ.get(_VISIBLE)
    visible = before.split(",") if before else [str(index) for index in range(ranks.local_world_size)]
    dispatcher = model.moe_token_dispatcher_type, model.moe_flex_dispatcher_backend
    dispatches = model.num_moe_experts and not cfg.get(MEGAKERNEL)  # which needs to see its peers
    if not dispatches or dispatcher != ("flex", "ncclep") or len(visible) == 1 or ranks.has_own_gpu:
        yield None
    elif _cuda_has_started():
        yield "warning: CUDA was started before training, so each rank sees all of its node's GPUs, which slows NCCL EP"
    else:
        with exported({_VISIBLE: visible[ranks.local_rank].strip()}):
            yield "each rank sees only its own GPU, for NCCL EP"
