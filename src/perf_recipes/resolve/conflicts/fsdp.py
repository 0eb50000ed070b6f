"""Megatron-FSDP: mostly what Megatron-LM's own entry point sets or refuses once it is on."""

from collections.abc import Iterator

from perf_recipes.config import ConfigContainer
from perf_recipes.config.arithmetic import PP, TP, bucket_size, padded_vocab_size
from perf_recipes.findings import Rule
from perf_recipes.resolve.conflicts.conflict import (
    COMBINED,
    DISTRIBUTED_OPTIMIZER,
    FP4,
    FP8,
    FSDP,
    FUSER,
    GATHER_OVERLAP,
    GRAPHS,
    PRECISION_AWARE,
    REDUCE_OVERLAP,
    REUSE_GRAD_BUFFER,
    Conflict,
    requires,
)

FSDP_REGISTRATION = Rule("fsdp-registration", "policy")
FSDP_PIPELINE = Rule("fsdp-pipeline", "impossible")
FSDP_LAYER_GRAPHS = Rule("fsdp-layer-graphs", "policy")
FSDP_COMBINED_1F1B = Rule("fsdp-combined-1f1b", "impossible")
FSDP_PRECISION = Rule("fsdp-precision", "impossible")
FSDP_SETTINGS = Rule("fsdp-settings", "policy")
FSDP_META_DEVICE = Rule("fsdp-meta-device", "policy")
FSDP_GROUPED_WEIGHTS = Rule("fsdp-grouped-weights", "policy")

_VERSION, _USER_BUFFERS = "ddp.megatron_fsdp_version", "ddp.nccl_ub"
_STRATEGY, _GROUPS = "ddp.data_parallel_sharding_strategy", "ddp.num_distributed_optimizer_instances"
_WHOLE_GRADIENTS = ("no_shard", "optim")


def conflicts(cfg: ConfigContainer) -> Iterator[Conflict]:
    """What it cannot run with comes before the settings that it requires."""
    ddp, version, graphs = cfg.ddp, cfg.get(_VERSION), cfg.model.cuda_graph_impl
    met = ddp.use_megatron_fsdp and ddp.nccl_ub and version == 1
    why = "manual registration requires Megatron-FSDP 1 with NCCL user buffers"
    yield from requires(cfg, FSDP_REGISTRATION, "ddp.fsdp_manual_registration", met, why, FSDP, _USER_BUFFERS)
    if not ddp.use_megatron_fsdp:
        return
    if version == 1 and cfg.model.pipeline_model_parallel_size > 1:
        yield Conflict(FSDP_PIPELINE, "Megatron-FSDP does not support pipeline parallelism", {FSDP: False}, (PP,))
    if graphs == "transformer_engine":
        why = "Megatron-FSDP does not support Transformer Engine's per-layer CUDA graphs"
        yield Conflict(FSDP_LAYER_GRAPHS, why, {GRAPHS: "none", FSDP: False})
    if version == 1 and cfg.get(COMBINED):
        if ddp.fsdp_double_buffer or ddp.nccl_ub:  # which turns double buffering on
            key = "ddp.fsdp_double_buffer" if ddp.fsdp_double_buffer else _USER_BUFFERS
            why = "combined 1F1B does not support Megatron-FSDP's double buffers"
            yield Conflict(FSDP_COMBINED_1F1B, why, {key: False, COMBINED: False}, (FSDP,))
        if graphs == "local":
            why = "combined 1F1B under Megatron-FSDP does not support per-layer CUDA graphs"
            yield Conflict(FSDP_COMBINED_1F1B, why, {GRAPHS: "none", COMBINED: False}, (FSDP,))
    if cfg.get(COMBINED) and cfg.model.mtp_num_layers and ddp.data_parallel_sharding_strategy == "optim_grads_params":
        why = "with MTP layers, combined 1F1B does not support sharding the dense layers' weights"
        yield Conflict(FSDP_COMBINED_1F1B, why, {COMBINED: False}, (FSDP, _STRATEGY))
    if version == 1:
        yield from _embedding_used_twice(cfg)
        yield from _outer_sharding(cfg)
    if cfg.get(COMBINED) and version == 2 and cfg.get(FUSER):
        why = "combined 1F1B under Megatron-FSDP 2 does not support the op fuser"
        yield Conflict(FSDP_COMBINED_1F1B, why, {COMBINED: False, FUSER: False}, (_VERSION,))
    precision = cfg.mixed_precision
    if version == 2 and (precision.fp4 or (precision.fp8 and precision.fp8_recipe != "mxfp8")):
        why = "Megatron-FSDP 2 supports only BF16 and MXFP8"
        yield Conflict(FSDP_PRECISION, why, {_VERSION: 1}, (FP4 if precision.fp4 else f"{FP8}_recipe",))
    for why, required in _required(cfg):
        for key, value in required.items():
            if cfg.get(key) != value:
                yield Conflict(FSDP_SETTINGS, why, {key: value}, (FSDP,))
    met, why = cfg.get(_STRATEGY) != "no_shard", "initializing on the meta device requires a sharding strategy"
    yield from requires(cfg, FSDP_META_DEVICE, "model.init_model_with_meta_device", met, why, _STRATEGY)
    if cfg.get(key := "ddp.expert_data_parallel_sharding_strategy") == "no_shard" and met and version == 1:
        yield Conflict(
            FSDP_SETTINGS,
            "Megatron-FSDP 1 cannot shard dense layers and leave experts whole",
            {key: None},
            (_STRATEGY,),
        )
    for key in ("model.moe_single_grouped_weight", "model.moe_single_grouped_bias"):
        yield from requires(cfg, FSDP_GROUPED_WEIGHTS, key, False, "Megatron-FSDP cannot shard a grouped tensor", FSDP)


def _embedding_used_twice(cfg: ConfigContainer) -> Iterator[Conflict]:
    """Under combined 1F1B its gradient is reduced twice, once apart from the rest, so it must fill a bucket alone."""
    model = cfg.model
    if not (cfg.get(COMBINED) and (model.mtp_num_layers or model.share_embeddings_and_output_weights)):
        return
    if cfg.get(_GROUPS) > 1 and cfg.get(_STRATEGY) in _WHOLE_GRADIENTS:
        why = "under combined 1F1B, hybrid sharding must shard the gradient of an embedding that is used twice"
        yield Conflict(FSDP_COMBINED_1F1B, why, {COMBINED: False, _STRATEGY: "optim_grads"}, (FSDP, _GROUPS))
    why = "under combined 1F1B, Megatron-FSDP needs a bucket of its own for an embedding that is used twice"
    embedding = padded_vocab_size(cfg) * model.hidden_size // cfg.get(TP)
    if not cfg.get(REDUCE_OVERLAP):  # without which there are no buckets
        yield Conflict(FSDP_SETTINGS, why, {REDUCE_OVERLAP: True, COMBINED: False}, (FSDP,))
    elif cfg.get("ddp.num_buckets"):
        yield Conflict(FSDP_SETTINGS, why, {"ddp.num_buckets": None, COMBINED: False}, (FSDP,))
    elif 0 < embedding < bucket_size(cfg):
        yield Conflict(FSDP_COMBINED_1F1B, why, {"ddp.bucket_size": embedding, COMBINED: False}, (FSDP,))


def _outer_sharding(cfg: ConfigContainer) -> Iterator[Conflict]:
    outer = "ddp.outer_dp_sharding_strategy"
    if cfg.get(_GROUPS) > 1 and cfg.get(outer) != "no_shard":
        for key in (_STRATEGY, "ddp.expert_data_parallel_sharding_strategy"):
            if cfg.get(key) in _WHOLE_GRADIENTS:
                why = "Megatron-FSDP 1 shards across groups only the gradients that it shards within each"
                yield Conflict(FSDP_SETTINGS, why, {outer: "no_shard", key: "optim_grads"}, (FSDP,))


def _required(cfg: ConfigContainer) -> Iterator[tuple[str, dict[str, object]]]:
    graphs, early_gather = cfg.model.cuda_graph_impl, "ddp.fsdp_all_gather_in_start_param_sync"
    yield "Megatron-FSDP has no gradient buffer to reuse", {REUSE_GRAD_BUFFER: False}
    yield (
        "Megatron-FSDP's graph mode must match model.cuda_graph_impl",
        {"ddp.megatron_fsdp_cuda_graph_mode": graphs != "none"},
    )
    if cfg.get(_VERSION) == 1:
        yield "Megatron-FSDP 1 requires the distributed optimizer", {DISTRIBUTED_OPTIMIZER: True}
        why = "Megatron-FSDP's decoupled gradients go with the precision-aware optimizer"
        yield why, {"ddp.megatron_fsdp_use_decoupled_grad": cfg.get(PRECISION_AWARE)}
        if graphs == "full_iteration":
            yield "a full-iteration CUDA graph cannot wait for a gather that starts before it", {early_gather: False}
        if cfg.ddp.nccl_ub and not cfg.get("ddp.disable_symmetric_registration"):
            yield "NCCL's symmetric buffers cannot average gradients", {"ddp.average_in_collective": False}
    else:
        own = (REDUCE_OVERLAP, GATHER_OVERLAP, DISTRIBUTED_OPTIMIZER, early_gather)
        yield "Megatron-FSDP 2 shards and overlaps by itself", dict.fromkeys(own, False)
        lacking = ("model.gradient_accumulation_fusion", "model.deallocate_pipeline_outputs")
        yield (
            "Megatron-FSDP 2 does not support this setting",
            dict.fromkeys((*lacking, "optimizer.optimizer_cpu_offload"), False),
        )
    if cfg.ddp.grad_reduce_in_fp32:
        main, sent = "ddp.megatron_fsdp_main_grads_dtype", "ddp.megatron_fsdp_grad_comm_dtype"
        keys = (main, sent) if cfg.get(sent) else (main,)
        yield "ddp.grad_reduce_in_fp32 requires FP32 gradients in Megatron-FSDP", dict.fromkeys(keys, "float32")
