"""What the portable backend does not have."""

from collections.abc import Iterator

from perf_recipes.config import ConfigContainer
from perf_recipes.config.arithmetic import CP, TP
from perf_recipes.findings import Rule
from perf_recipes.resolve.conflicts.conflict import (
    COMBINED,
    DISPATCHER,
    FSDP,
    Conflict,
    requires,
)
from perf_recipes.resolve.portable import NVIDIA_ONLY, ONLY_IF_QUANTIZING

PORTABLE_BACKEND = Rule("portable-backend", "policy")

_BACKEND = "target.backend"


def conflicts(cfg: ConfigContainer) -> Iterator[Conflict]:
    """Each is settled or refused with the backend as its reason."""
    if cfg.target.backend != "portable":
        return
    model, rule = cfg.model, PORTABLE_BACKEND
    if cfg.get(FSDP) and cfg.get(key := "ddp.gradient_reduce_div_fusion"):
        yield Conflict(rule, "scaling gradients inside the reduction requires NCCL", {key: False}, (FSDP,))
    if cfg.get(FSDP) and cfg.get(COMBINED):
        why = "the portable backend cannot run combined 1F1B under Megatron-FSDP"
        yield Conflict(rule, why, {COMBINED: False, FSDP: False})
    for why, settings in (NVIDIA_ONLY if cfg.target.quantize else ONLY_IF_QUANTIZING | NVIDIA_ONLY).items():
        for key, value in settings.items():
            if cfg.get(key) != value:
                yield Conflict(rule, why, {key: value}, (_BACKEND,))
    if model.moe_token_dispatcher_type == "flex":
        yield Conflict(rule, "the portable backend dispatches tokens by all-to-all", {DISPATCHER: "alltoall"})
    if model.context_parallel_size > 1:
        why = "the portable backend does not track attention logits under context parallelism"
        for key in ("model.qk_clip", "model.log_max_attention_logit"):
            yield from requires(cfg, rule, key, False, why, CP, _BACKEND)
    if model.multi_latent_attention and model.tensor_model_parallel_size > 1 and not model.sequence_parallel:
        why = "the portable backend's latent attention requires sequence parallelism under tensor parallelism"
        yield Conflict(rule, why, {"model.sequence_parallel": True}, (TP,))
