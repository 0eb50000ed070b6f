"""The shared buffers through which Transformer Engine overlaps tensor-parallel collectives with its matmuls."""

import copy
from typing import Any

from perf_recipes.config import ConfigContainer


def allocate(cfg: ConfigContainer, config: Any) -> None:
    """Layers look their buffers up as they are built, so this comes first."""
    if not config.tp_comm_overlap:
        return
    from transformer_engine.pytorch.module import base

    modes = base.UserBufferQuantizationMode
    edge_layers = config.num_layers_at_start_in_bf16 + config.num_layers_at_end_in_bf16
    some_in_bf16 = not config.fp8 or (config.first_last_layers_bf16 and edge_layers > 0) or bool(cfg.model.quant_recipe)
    wanted = [modes.FP8] * bool(config.fp8) + [modes.NONE] * some_in_bf16
    tokens = cfg.model.seq_length * cfg.train.micro_batch_size // config.context_parallel_size
    base.initialize_ub(
        shape=[tokens, config.hidden_size],
        tp_size=config.tensor_model_parallel_size,
        quantization_modes=wanted,
        ub_cfgs=[copy.deepcopy(cfg.comm_overlap.tp_comm_overlap_cfg or {}) for _ in wanted],
        bootstrap_backend=config.tp_comm_bootstrap_backend,
    )


def release(cfg: ConfigContainer) -> None:
    """Transformer Engine holds one set of buffers for the process, and refuses to make a second."""
    if cfg.comm_overlap.tp_comm_overlap:
        from transformer_engine.pytorch.module import base

        base.destroy_ub()
