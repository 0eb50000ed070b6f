"""What a conflict is, and the keys that several topics share."""

from collections.abc import Iterator
from dataclasses import dataclass

from perf_recipes.config import ConfigContainer
from perf_recipes.findings import Rule

BF16 = "mixed_precision.bf16"
FP8 = "mixed_precision.fp8"
FP4 = "mixed_precision.fp4"
REUSE_GRAD_BUFFER = "mixed_precision.reuse_grad_buf_for_mxfp8_param_ag"
GATHER_OVERLAP = "comm_overlap.overlap_param_gather"
REDUCE_OVERLAP = "comm_overlap.overlap_grad_reduce"
DISTRIBUTED_OPTIMIZER = "optimizer.use_distributed_optimizer"
STEP_OVERLAP = "optimizer.overlap_param_gather_with_optimizer_step"
COMBINED = "comm_overlap.overlap_moe_expert_parallel_comm"
DELAYED_WGRAD = "comm_overlap.delay_wgrad_compute"
DISPATCHER = "model.moe_token_dispatcher_type"
FLEX_BACKEND = "model.moe_flex_dispatcher_backend"
FUSER = "model.use_transformer_engine_op_fuser"
RANK_CAPACITY = "model.moe_expert_rank_capacity_factor"
STASH = "model.moe_paged_stash"
GRANULARITY = "model.recompute_granularity"
RECOMPUTED = "model.recompute_modules"
FINE_OFFLOAD = "model.fine_grained_activation_offloading"
OFFLOADED = "model.offload_modules"
GRAPHS = "model.cuda_graph_impl"
GRAPHED = "model.cuda_graph_modules"
FSDP = "ddp.use_megatron_fsdp"
PRECISION_AWARE = "optimizer.use_precision_aware_optimizer"
CAPACITY = "model.moe_expert_capacity_factor"


@dataclass(frozen=True, slots=True)
class Conflict:
    """Settings that break a rule together.

    Attributes:
        why: A clause with its own subject. It follows a colon in an error, and stands in brackets after a change.
        remedies: Changes, best first, any one of which ends the conflict.
        causes: The other keys concerned.
    """

    rule: Rule
    why: str
    remedies: dict[str, object]
    causes: tuple[str, ...] = ()


def requires(cfg: ConfigContainer, rule: Rule, key: str, met: object, why: str, *causes: str) -> Iterator[Conflict]:
    """The switch `key` must go off unless its requirement is `met`."""
    if not met and (value := cfg.get(key)):
        yield Conflict(rule, why, {key: False if value is True else None}, causes)


def without(cfg: ConfigContainer, rule: Rule, key: str, items: set[str], why: str, *causes: str) -> Iterator[Conflict]:
    """The list `key` must hold none of `items`."""
    if items.intersection(listed := cfg.get(key) or []):
        yield Conflict(rule, why, {key: [item for item in listed if item not in items]}, causes)
