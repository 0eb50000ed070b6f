"""What the portable backend does not have."""

from collections.abc import Iterator

from perf_recipes.config import ConfigContainer
from perf_recipes.resolve.conflicts.conflict import (
    COMBINED,
    DISPATCHER,
    FSDP,
    Conflict,
    needs,
)
from perf_recipes.resolve.portable import NVIDIA_ONLY
from perf_recipes.resolve.shape import WEIGHT_SHARDS


def conflicts(cfg: ConfigContainer) -> Iterator[Conflict]:
    """Each is settled or refused with the backend as its reason."""
    if cfg.target.backend != "portable":
        return
    if cfg.get(FSDP) and cfg.get(key := "ddp.gradient_reduce_div_fusion"):
        yield Conflict("portable-backend", "only NCCL can scale gradients as it sums them", {key: False}, (FSDP,))
    if cfg.get(FSDP) and cfg.get(COMBINED):
        why = "the portable backend cannot run combined 1F1B under Megatron-FSDP"
        yield Conflict("portable-backend", why, {COMBINED: False, FSDP: False})
    for why, settings in NVIDIA_ONLY.items():
        for key, value in settings.items():
            if cfg.get(key) != value:
                yield Conflict("portable-backend", why, {key: value}, ("target.backend",))
    if cfg.model.moe_token_dispatcher_type == "flex":
        yield Conflict(
            "portable-backend", "the portable backend exchanges tokens by all-to-all", {DISPATCHER: "alltoall"}
        )
    if cfg.get(key := "ddp.num_distributed_optimizer_instances") != 1:
        yield Conflict("portable-backend", "the portable backend has no hybrid sharding", {key: 1}, ("target.backend",))
    for key in (WEIGHT_SHARDS, "model.expert_tensor_parallel_num_weight_shards"):
        yield from needs(
            cfg, "portable-backend", key, False, "sharded weights need Transformer Engine's layers", "target.backend"
        )
