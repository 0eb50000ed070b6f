"""Tensor and pipeline parallelism, and their overlaps."""

from collections.abc import Iterator

from perf_recipes.config import ConfigContainer
from perf_recipes.config.arithmetic import PP, TP, VP, is_interleaved, weight_shards
from perf_recipes.config.layers import decoder_symbols, mtp_symbols
from perf_recipes.resolve.conflicts.conflict import (
    DELAYED_WGRAD,
    FP4,
    FP8,
    Conflict,
    needs,
)
from perf_recipes.resolve.shape import WEIGHT_SHARDS

_SP = "model.sequence_parallel"
_TP_OVERLAP = "comm_overlap.tp_comm_overlap"


def conflicts(cfg: ConfigContainer) -> Iterator[Conflict]:
    """Sizes that do not divide are not here: no switch mends them."""
    yield from _tensor_parallel(cfg)
    yield from _sharded_weights(cfg)
    yield from _pipeline(cfg)


def _tensor_parallel(cfg: ConfigContainer) -> Iterator[Conflict]:
    model = cfg.model
    split = model.tensor_model_parallel_size > 1
    yield from needs(cfg, "sequence-parallel-alone", _SP, split, "sequence parallelism needs tensor parallelism", TP)
    unit = model.tensor_model_parallel_size * (32 if model.fp8_output_proj else 1)  # MXFP8's blocks
    if not model.should_pad_vocab and model.vocab_size % unit:
        why = f"the output layer requires a vocabulary that is a multiple of {unit}"
        yield Conflict("vocabulary-padding", why, {"model.should_pad_vocab": True}, ("model.vocab_size", TP))
    if split and "E" in decoder_symbols(cfg) + mtp_symbols(cfg) and not model.sequence_parallel:
        yield Conflict(
            "moe-sequence-parallel", "MoE layers under tensor parallelism need sequence parallelism", {_SP: True}, (TP,)
        )
    if split and model.multi_latent_attention and cfg.target.backend == "portable" and not model.sequence_parallel:
        why = "the portable backend's latent attention under tensor parallelism needs sequence parallelism"
        yield Conflict("portable-backend", why, {_SP: True}, (TP,))
    yield from needs(
        cfg, "tp-overlap", _TP_OVERLAP, model.sequence_parallel, "it overlaps sequence parallelism's collectives", _SP
    )
    met = not (model.hybrid_layer_pattern and model.mtp_num_layers)
    yield from needs(
        cfg, "tp-overlap", _TP_OVERLAP, met, "a hybrid's MTP layers do not support it", "model.mtp_num_layers"
    )
    if cfg.mixed_precision.fp8 and cfg.mixed_precision.fp8_recipe == "mxfp8":
        rows = cfg.train.micro_batch_size * model.seq_length // (model.context_parallel_size * cfg.get(TP))
        met, why = rows % 128 == model.hidden_size % 128 == 0, "MXFP8 userbuffers take blocks of 128 tokens by 128"
        yield from needs(cfg, "tp-overlap", _TP_OVERLAP, met, why, "model.seq_length", "model.hidden_size", TP)
    met, why = not (cfg.get(_TP_OVERLAP) and cfg.get(DELAYED_WGRAD)), "a delayed weight gradient can hide no traffic"
    yield from needs(cfg, "tp-overlap", "model.tp_comm_bulk_wgrad", met, why, _TP_OVERLAP, DELAYED_WGRAD)
    mode = "model.deterministic_mode"
    for key in (_TP_OVERLAP, "model.cross_entropy_loss_fusion"):
        yield from needs(cfg, "deterministic", key, not cfg.get(mode), "it is not deterministic", mode)
    met, why = (
        not (model.sequence_parallel and model.recompute_granularity),
        "sequence parallelism has split them already",
    )
    yield from needs(cfg, "distributed-activations", "model.distribute_saved_activations", met, why, _SP)


def _sharded_weights(cfg: ConfigContainer) -> Iterator[Conflict]:
    """Generalized tensor parallelism: weights are cut finer than the matmuls, and gathered for each use."""
    precision, sharded = cfg.mixed_precision, weight_shards(cfg) > 1
    for key in ("model.gtp_remat_nccl_ub", "model.gtp_remat_opt_in_modules"):
        if cfg.get(key) and not sharded:
            yield Conflict(
                "sharded-weights", "no weights are sharded", {key: None if key.endswith("ub") else []}, (WEIGHT_SHARDS,)
            )
    for key, in_use in ((FP4, precision.fp4), (FP8, precision.fp8 and precision.fp8_recipe == "mxfp8")):
        if sharded and in_use and not cfg.get(gather := f"{key}_param_gather"):
            yield Conflict(
                "sharded-weights", "sharded weights are kept and gathered quantized", {gather: True}, (WEIGHT_SHARDS,)
            )


def _pipeline(cfg: ConfigContainer) -> Iterator[Conflict]:
    model = cfg.model
    piped = model.pipeline_model_parallel_size > 1
    yield from needs(cfg, "interleaving-alone", VP, piped, "there is no pipeline to interleave", PP)
    yield from needs(
        cfg, "p2p-overlap", "model.overlap_p2p_comm", is_interleaved(cfg), "it needs an interleaved pipeline", VP
    )
    if model.overlap_p2p_comm and model.batch_p2p_comm:
        why = "sends and receives are overlapped or batched, not both"
        yield Conflict("p2p-overlap-or-batch", why, {"model.batch_p2p_comm": False, "model.overlap_p2p_comm": False})
    key, fusion = "model.defer_embedding_wgrad_compute", "model.gradient_accumulation_fusion"
    yield from needs(
        cfg,
        "deferred-embedding",
        key,
        piped and cfg.get(fusion),
        "it needs a pipeline and fused accumulation",
        PP,
        fusion,
    )
