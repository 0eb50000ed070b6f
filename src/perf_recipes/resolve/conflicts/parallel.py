"""Tensor and pipeline parallelism, and their overlaps."""

from collections.abc import Iterator

from perf_recipes.config import ConfigContainer
from perf_recipes.config.arithmetic import PP, TP, VP, expert_weight_shards, is_interleaved, weight_shards
from perf_recipes.config.layers import layer_symbols
from perf_recipes.findings import Rule
from perf_recipes.resolve.conflicts.conflict import (
    BF16,
    DELAYED_WGRAD,
    FP4,
    FP8,
    FSDP,
    FUSER,
    Conflict,
    requires,
)
from perf_recipes.resolve.shape import WEIGHT_SHARDS

SEQUENCE_PARALLEL_ALONE = Rule("sequence-parallel-alone", "impossible")
VOCABULARY_PADDING = Rule("vocabulary-padding", "impossible")
MOE_SEQUENCE_PARALLEL = Rule("moe-sequence-parallel", "impossible")
TP_OVERLAP = Rule("tp-overlap", "policy")
DETERMINISTIC = Rule("deterministic", "policy")
DISTRIBUTED_ACTIVATIONS = Rule("distributed-activations", "impossible")
SHARDED_WEIGHTS = Rule("sharded-weights", "policy")
INTERLEAVING_ALONE = Rule("interleaving-alone", "policy")
P2P_OVERLAP = Rule("p2p-overlap", "policy")
P2P_OVERLAP_OR_BATCH = Rule("p2p-overlap-or-batch", "impossible")
P2P_TWO_STAGES = Rule("p2p-two-stages", "policy")
DEFERRED_EMBEDDING = Rule("deferred-embedding", "impossible")

_SP = "model.sequence_parallel"
_TP_OVERLAP = "comm_overlap.tp_comm_overlap"


def conflicts(cfg: ConfigContainer) -> Iterator[Conflict]:
    """Sizes that do not divide are not here: no switch mends them."""
    for group in (_tensor_parallel, _tensor_overlap, _sharded_weights, _pipeline):
        yield from group(cfg)


def _tensor_parallel(cfg: ConfigContainer) -> Iterator[Conflict]:
    model = cfg.model
    split = model.tensor_model_parallel_size > 1
    yield from requires(
        cfg, SEQUENCE_PARALLEL_ALONE, _SP, split, "sequence parallelism requires tensor parallelism", TP
    )
    unit = model.tensor_model_parallel_size * (32 if model.fp8_output_proj else 1)  # MXFP8's blocks
    if not model.should_pad_vocab and model.vocab_size % unit:
        why = f"the output layer requires a vocabulary that is a multiple of {unit}"
        yield Conflict(VOCABULARY_PADDING, why, {"model.should_pad_vocab": True}, ("model.vocab_size", TP))
    if split and "E" in layer_symbols(cfg) and not model.sequence_parallel:
        why = "MoE layers require sequence parallelism under tensor parallelism"
        yield Conflict(MOE_SEQUENCE_PARALLEL, why, {_SP: True}, (TP,))
    met = not (model.sequence_parallel and model.recompute_granularity)
    why = "sequence parallelism already splits the saved activations"
    yield from requires(cfg, DISTRIBUTED_ACTIVATIONS, "model.distribute_saved_activations", met, why, _SP)


def _tensor_overlap(cfg: ConfigContainer) -> Iterator[Conflict]:
    model = cfg.model
    yield from requires(cfg, TP_OVERLAP, _TP_OVERLAP, model.sequence_parallel, "requires sequence parallelism", _SP)
    met = not (model.hybrid_layer_pattern and model.mtp_num_layers)
    why = "a hybrid model's MTP layers do not support tensor-parallel overlap"
    yield from requires(cfg, TP_OVERLAP, _TP_OVERLAP, met, why, "model.mtp_num_layers")
    for cause, met, name in ((BF16, cfg.get(BF16), "FP32"), (FP4, not cfg.get(FP4), "FP4")):
        yield from requires(
            cfg, TP_OVERLAP, _TP_OVERLAP, met, f"tensor-parallel overlap does not support {name}", cause
        )
    met, why = (
        not cfg.get(FP8) or cfg.get(f"{FP8}_recipe") != "blockwise",
        "tensor-parallel overlap does not support FP8 block scaling",
    )
    yield from requires(cfg, TP_OVERLAP, _TP_OVERLAP, met, why, f"{FP8}_recipe")
    if cfg.mixed_precision.fp8 and cfg.mixed_precision.fp8_recipe == "mxfp8":
        rows = cfg.train.micro_batch_size * model.seq_length // (model.context_parallel_size * cfg.get(TP))
        met = rows % 128 == model.hidden_size % 128 == 0
        why = "in MXFP8, tensor-parallel overlap requires the hidden size and a rank's tokens to be multiples of 128"
        yield from requires(cfg, TP_OVERLAP, _TP_OVERLAP, met, why, "model.seq_length", "model.hidden_size", TP)
    met = not (cfg.get(_TP_OVERLAP) and cfg.get(DELAYED_WGRAD))
    why = "communication cannot overlap with a weight gradient that is delayed"
    yield from requires(cfg, TP_OVERLAP, "model.tp_comm_bulk_wgrad", met, why, _TP_OVERLAP, DELAYED_WGRAD)
    mode = "model.deterministic_mode"
    for key, name in (
        (_TP_OVERLAP, "tensor-parallel overlap"),
        ("model.cross_entropy_loss_fusion", "fused cross entropy"),
    ):
        yield from requires(cfg, DETERMINISTIC, key, not cfg.get(mode), f"{name} is not deterministic", mode)
    if cfg.get(mode) and model.num_moe_experts and cfg.target.backend != "portable":
        fused = cfg.get(key := "model.moe_router_aux_loss_fusion")
        if fused or (fused is None and model.moe_router_fusion):
            yield Conflict(DETERMINISTIC, "the fused balancing loss is not deterministic", {key: False}, (mode,))
        why = "the gradient of grouped tensors' biases is not deterministic"
        for key in (FUSER, "model.moe_use_grouped_tensor"):
            yield from requires(cfg, DETERMINISTIC, key, not model.add_bias_linear, why, mode, "model.add_bias_linear")


def _sharded_weights(cfg: ConfigContainer) -> Iterator[Conflict]:
    """Generalized tensor parallelism: weights are cut finer than the matmuls, and gathered for each use."""
    precision, sharded = cfg.mixed_precision, weight_shards(cfg) > 1
    for key, off in dict[str, object]({"model.gtp_remat_nccl_ub": None, "model.gtp_remat_opt_in_modules": []}).items():
        if cfg.get(key) and not sharded:
            why = "requires more weight shards than tensor-parallel ranks"
            yield Conflict(SHARDED_WEIGHTS, why, {key: off}, (WEIGHT_SHARDS,))
    if not sharded and expert_weight_shards(cfg) == 1:
        return
    shards = WEIGHT_SHARDS if sharded else "model.expert_tensor_parallel_num_weight_shards"
    if cfg.get(FSDP):
        yield Conflict(SHARDED_WEIGHTS, "Megatron-FSDP shards the weights itself", {shards: None, FSDP: False})
    if cfg.get(key := "ddp.num_distributed_optimizer_instances") > 1:
        yield Conflict(SHARDED_WEIGHTS, "sharded weights require one optimizer instance", {key: 1}, (shards,))
    for key, why in (
        (DELAYED_WGRAD, "sharded weights cannot delay their gradients"),
        ("model.init_model_with_meta_device", "sharded weights cannot be initialized on the meta device"),
        ("ddp.average_in_collective", "sharded weights require gradients that are summed, not averaged"),
    ):
        yield from requires(cfg, SHARDED_WEIGHTS, key, False, why, shards)
    for key, in_use in ((FP4, precision.fp4), (FP8, precision.fp8 and precision.fp8_recipe == "mxfp8")):
        if in_use and not cfg.get(gather := f"{key}_param_gather"):
            why = "sharded weights must be kept and gathered in MXFP8 or FP4"
            yield Conflict(SHARDED_WEIGHTS, why, {gather: True}, (shards,))


def _pipeline(cfg: ConfigContainer) -> Iterator[Conflict]:
    model, overlapped, batched = cfg.model, "model.overlap_p2p_comm", "model.batch_p2p_comm"
    piped = model.pipeline_model_parallel_size > 1
    yield from requires(cfg, INTERLEAVING_ALONE, VP, piped, "interleaving requires pipeline parallelism", PP)
    why = "overlapping sends and receives requires an interleaved pipeline"
    yield from requires(cfg, P2P_OVERLAP, overlapped, is_interleaved(cfg), why, VP)
    if model.overlap_p2p_comm and model.batch_p2p_comm:
        why = "sends and receives are overlapped or batched, not both"
        yield Conflict(P2P_OVERLAP_OR_BATCH, why, {batched: False, overlapped: False})
    if is_interleaved(cfg) and model.pipeline_model_parallel_size == 2 and not model.overlap_p2p_comm:
        why = (
            "two interleaved ranks must overlap their sends and receives, or activations and gradients can be mixed up"
        )
        yield Conflict(P2P_TWO_STAGES, why, {overlapped: True, VP: None}, (PP,))
    key, fusion = "model.defer_embedding_wgrad_compute", "model.gradient_accumulation_fusion"
    why = "deferring the embedding's weight gradient requires a pipeline and fused gradient accumulation"
    yield from requires(cfg, DEFERRED_EMBEDDING, key, piped and cfg.get(fusion), why, PP, fusion)
