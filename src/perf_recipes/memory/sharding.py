"""The bytes that one parameter costs a rank, by its format, the optimizer and how data parallelism shards it."""

from typing import NamedTuple

from perf_recipes.config import (
    ConfigContainer,
    data_parallel_size,
    expert_data_parallel_size,
    expert_tensor_parallel_size,
)
from perf_recipes.config.arithmetic import weight_shards
from perf_recipes.memory.formats import MXFP8, Format, plain_format

_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "uint8": 1}


class State(NamedTuple):
    """Bytes on one rank."""

    weights: float = 0
    gradients: float = 0
    optimizer: float = 0
    buffers: float = 0
    """Quantized copies of weights, gathered weights and placeholders for gradients."""
    wide_gradients: float = 0
    """The FP32 copy of BF16 gradients that the optimizer's step works on."""
    casts: float = 0
    """The BF16 copy through which the step's new weights are quantized."""


class Sort(NamedTuple):
    """Parameters that cost the same."""

    form: Format
    is_stored: bool
    """Whether the weight is kept in that quantized format, or cast to it once in each step."""
    is_routed: bool


class Prices:
    """Of each sort of parameter, in one config."""

    def __init__(self, cfg: ConfigContainer) -> None:
        self._cfg, self._plain = cfg, plain_format(cfg).one_way
        self.gradient = 4 if cfg.ddp.grad_reduce_in_fp32 else self._plain
        self._optimizer = _optimizer_bytes(cfg, self.gradient)
        self._sharers = [_sharers(cfg, is_routed) for is_routed in (False, True)]

    def of(self, sort: Sort, count: float) -> State:
        """For `count` parameters of the matrices that a rank computes with."""
        cfg, (form, is_stored, is_routed) = self._cfg, sort
        weight = form.both_ways if is_stored else self._plain
        cached = form.both_ways if form.is_quantized and not is_stored else 0
        via_gradients = cfg.mixed_precision.reuse_grad_buf_for_mxfp8_param_ag
        if is_stored and form == MXFP8 and not via_gradients and not cfg.ddp.use_megatron_fsdp:
            weight += self._plain  # It is gathered in BF16.
        casts = self._plain if is_stored and not via_gradients else 0
        lasting, wide = self._optimizer
        weights, gradients, states = self._sharers[is_routed]
        return State(
            count / weights * weight,
            count / gradients * self.gradient,
            count / states * lasting,
            count / weights * cached,
            count / states * wide,
            count / states * casts,
        )


def _optimizer_bytes(cfg: ConfigContainer, gradient: float) -> tuple[float, float]:
    """For one parameter of the optimizer's shard: its lasting state, and the gradient's copy during a step."""
    precision, optimizer = cfg.mixed_precision, cfg.optimizer
    main = _BYTES[optimizer.main_params_dtype] if precision.bf16 else 0
    on_host = cfg.get("optimizer.optimizer_offload_fraction") if cfg.get("optimizer.optimizer_cpu_offload") else 0
    is_quantized = bool(precision.fp4 or (precision.fp8 and precision.fp8_recipe != "delayed"))
    owns_weights = optimizer.use_precision_aware_optimizer and (main != 4 or not is_quantized or bool(on_host))
    if owns_weights and main == 4 and cfg.get("optimizer.store_param_remainders") and not cfg.ddp.use_megatron_fsdp:
        main = 2  # Only the 16 bits that the BF16 weight lacks.
    moments = _BYTES[optimizer.exp_avg_dtype] + _BYTES[optimizer.exp_avg_sq_dtype]
    lasting = main + (moments if optimizer.optimizer == "adam" else 4)
    reads_narrow = owns_weights or (cfg.ddp.use_megatron_fsdp and optimizer.use_precision_aware_optimizer)
    return lasting * (1 - on_host), 0 if reads_narrow or gradient == 4 else 4


def _sharers(cfg: ConfigContainer, is_routed: bool) -> tuple[int, int, int]:
    """Among how many ranks a rank's weights, its gradients and its optimizer state are sharded."""
    if is_routed:
        split = expert_tensor_parallel_size(cfg)
        shards = max((cfg.get("model.expert_tensor_parallel_num_weight_shards") or split) // split, 1)
        replicas = max(expert_data_parallel_size(cfg), shards)
    else:
        shards = weight_shards(cfg)
        replicas = max(data_parallel_size(cfg) * cfg.model.context_parallel_size, shards)
    within = max(replicas // cfg.get("ddp.num_distributed_optimizer_instances"), shards)
    if not cfg.ddp.use_megatron_fsdp:
        return shards, shards, within if cfg.optimizer.use_distributed_optimizer else shards
    strategy = (is_routed and cfg.get("ddp.expert_data_parallel_sharding_strategy")) or (
        cfg.ddp.data_parallel_sharding_strategy
    )
    across = replicas if cfg.get("ddp.outer_dp_sharding_strategy") == "optim" else within
    return (
        within if "params" in strategy else 1,
        within if "grads" in strategy else 1,
        across if "optim" in strategy else 1,
    )
