"""The least memory that weights, gradients and optimizer state take. Activations and buffers come on top."""

from perf_recipes.config.arithmetic import (
    data_parallel_size,
    expert_data_parallel_size,
    expert_tensor_parallel_size,
    padded_vocab_size,
    weight_shards,
)
from perf_recipes.config.container import ConfigContainer
from perf_recipes.config.counts import layer_parameters
from perf_recipes.config.layers import mtp_symbols
from perf_recipes.config.placement import stages

STATE_SHARE = 0.6
"""Of a GPU, the most that state takes in a layout that is offered or chosen. The rest is for activations."""
_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "uint8": 1}


def static_memory_gib(cfg: ConfigContainer) -> float:
    """A lower bound for the fullest GPU: whatever could be split or narrowed is taken to be."""
    model = cfg.model
    held, vocabulary = [""] * model.pipeline_model_parallel_size, [0] * model.pipeline_model_parallel_size
    for stage in stages(cfg):
        copies = 1 if model.mtp_use_repeated_layer else model.mtp_num_layers or 0
        held[stage.rank] += stage.symbols + mtp_symbols(cfg) * copies * stage.has_mtp
        vocabulary[stage.rank] += stage.has_embedding + stage.has_loss
    table = padded_vocab_size(cfg) * model.hidden_size
    shards, replicas = weight_shards(cfg), data_parallel_size(cfg) * model.context_parallel_size
    dense_bytes = _bytes_each(cfg, replicas // shards, "") / (model.tensor_model_parallel_size * shards)
    expert_shards = cfg.get("model.expert_tensor_parallel_num_weight_shards") or expert_tensor_parallel_size(cfg)
    expert_replicas = expert_data_parallel_size(cfg) * expert_tensor_parallel_size(cfg) // expert_shards
    expert_bytes = _bytes_each(cfg, expert_replicas, "expert_") / (expert_shards * model.expert_model_parallel_size)
    fullest = 0.0
    for symbols, tables in set(zip(held, vocabulary, strict=True)):
        dense, routed = layer_parameters(cfg, symbols)
        dense += table * (min(tables, 1) if model.share_embeddings_and_output_weights else tables)
        fullest = max(fullest, dense * dense_bytes + routed * expert_bytes)
    return fullest / 2**30


def _bytes_each(cfg: ConfigContainer, replicas: int, kind: str) -> float:
    """For one parameter that `replicas` data-parallel ranks hold."""
    precision, optimizer, replicas = cfg.mixed_precision, cfg.optimizer, max(replicas, 1)
    weight = 0.5 if precision.fp4_param_gather else 1 if precision.fp8_param_gather else 2 if precision.bf16 else 4
    gradient: float = 2 if precision.bf16 and not cfg.ddp.grad_reduce_in_fp32 else 4
    main = _BYTES[optimizer.main_params_dtype] if precision.bf16 else 0
    if optimizer.use_precision_aware_optimizer and weight == 2 and cfg.get("optimizer.store_param_remainders"):
        main = min(main, 2)  # Only the 16 bits that the BF16 weight lacks.
    moments = _BYTES[optimizer.exp_avg_dtype] + _BYTES[optimizer.exp_avg_sq_dtype]
    state: float = main + (moments if optimizer.optimizer == "adam" else 0)
    if cfg.get("optimizer.optimizer_cpu_offload"):
        state *= 1 - cfg.get("optimizer.optimizer_offload_fraction")
    within = max(replicas // cfg.get("ddp.num_distributed_optimizer_instances"), 1)
    if not cfg.ddp.use_megatron_fsdp:
        return weight + gradient + state / (within if optimizer.use_distributed_optimizer else 1)
    strategy = cfg.get(f"ddp.{kind}data_parallel_sharding_strategy") or cfg.ddp.data_parallel_sharding_strategy
    weight /= within if "params" in strategy else 1
    gradient /= within if "grads" in strategy else 1
    return weight + gradient + state / (replicas if "optim" in strategy else 1)
