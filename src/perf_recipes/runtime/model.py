"""This rank's chunks of the model, wrapped for data parallelism."""

import contextlib
import functools
import io
from typing import Any

from megatron.core.models.gpt import GPTModel
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.training.models.dist_utils import unimodal_build_distributed_models

from perf_recipes.config import ConfigContainer, full_hybrid_pattern, padded_vocab_size
from perf_recipes.config.optimizers import is_layer_wise
from perf_recipes.runtime.backends.base import Backend
from perf_recipes.runtime.megatron_config import ddp_config


def build_model(cfg: ConfigContainer, config: Any, backend: Backend, groups: Any) -> list[Any]:
    """One chunk, or one for each virtual pipeline stage."""
    with contextlib.redirect_stdout(io.StringIO()):  # each model-parallel rank would print its parameter count
        chunks: list[Any] = unimodal_build_distributed_models(
            functools.partial(_build_chunk, cfg, config, backend),
            config,
            groups,
            ddp_config(cfg),
            overlap_param_gather_with_optimizer_step=cfg.optimizer.overlap_param_gather_with_optimizer_step,
            use_megatron_fsdp=cfg.ddp.use_megatron_fsdp,
            use_layer_wise_distributed_optimizer=is_layer_wise(cfg),
            layer_wise_param_layout=cfg.optimizer.layer_wise_param_layout,
        )
    return chunks


def _build_chunk(
    cfg: ConfigContainer,
    config: Any,
    backend: Backend,
    groups: Any,
    pre_process: bool,
    post_process: bool,
    vp_stage: int | None = None,
) -> Any:
    model = cfg.model
    common = {
        "vocab_size": padded_vocab_size(cfg),
        "max_sequence_length": model.seq_length,
        "share_embeddings_and_output_weights": model.share_embeddings_and_output_weights,
        "position_embedding_type": model.position_embedding_type,
        "rotary_base": model.rotary_base,
        "rotary_percent": model.rotary_percent,
        "pre_process": pre_process,
        "post_process": post_process,
        "vp_stage": vp_stage,
        "pg_collection": groups,
    }
    if model.hybrid_layer_pattern is not None:
        spec = backend.hybrid_spec(config)
        chunk = HybridModel(config, spec, hybrid_layer_pattern=full_hybrid_pattern(cfg), **common)
    else:
        decoder, mtp = backend.gpt_specs(config, vp_stage)
        scaling = {"rope_scaling": model.rope_scaling, "rope_scaling_factor": model.rope_scaling_factor}
        chunk = GPTModel(config, decoder, mtp_block_spec=mtp, **scaling, **common)
    if model.share_embeddings_and_output_weights and post_process and chunk.mtp_process:
        # The output layer uses MTP's copy of the embedding. Megatron-Core gives it a weight too, and cannot save it.
        chunk.output_layer.weight = None
    return chunk
