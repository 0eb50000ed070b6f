"""`--proxy local`: the same kinds of layer and of parallelism, at sizes that train on a laptop.

Each size is chosen from the values that stand when its turn comes, so that it fits whatever the user typed.
"""

import itertools
import math
from typing import Any

from perf_recipes.config import ConfigContainer
from perf_recipes.config.arithmetic import (
    data_parallel_size,
    expert_grid_size,
    model_parallel_size,
    pipeline_stages,
    round_up,
)
from perf_recipes.config.layers import decoder_symbols, has_compressed_attention, pattern_units
from perf_recipes.model.spec import ModelSpec
from perf_recipes.resolve.resolution import Resolution

_TP, _PP, _VP = "tensor_model_parallel_size", "pipeline_model_parallel_size", "virtual_pipeline_model_parallel_size"
_EP, _CP = "expert_model_parallel_size", "context_parallel_size"
_SMALL = "scaled down for a local proxy"


def shrink_to_local(resolution: Resolution, nproc: int) -> None:
    """Shrink every inherited size, for `nproc` ranks on one machine, and note what that leaves unrepresented."""
    _share_ranks(resolution, nproc)
    _shrink_depth(resolution)
    _shrink_widths(resolution)
    _shrink_batch(resolution)
    _tune_for_learning(resolution)
    resolution.notes.append(_not_represented(resolution.original, resolution.config))


def _adapt_model(resolution: Resolution, why: str, **values: Any) -> None:
    for name, value in values.items():
        resolution.adapt(f"model.{name}", value, why)


def _share_ranks(resolution: Resolution, nproc: int) -> None:
    """Double each kind of parallelism in turn, up to the recipe's size, while both rank grids divide `nproc`."""
    model, trial = resolution.config.model, resolution.config.copy()
    wants_pipeline = any(
        resolution.is_typed(f"model.{name}") and getattr(model, name)
        for name in (_VP, "pipeline_model_parallel_layout")
    )
    free = [name for name in (_EP, _TP, _PP, _CP) if not resolution.is_typed(f"model.{name}")]
    trial.model.update(**dict.fromkeys(free, 1))
    if not resolution.is_typed("model.expert_tensor_parallel_size") and model.expert_tensor_parallel_size:
        trial.model.expert_tensor_parallel_size = 1
    # The NVIDIA backend's attention needs more key heads than a proxy has, and compressed attention its real sizes.
    fixed = _CP if trial.target.backend == "nvidia" or has_compressed_attention(trial) else None
    growing = sorted((name for name in free if name != fixed), key=lambda name: not (wants_pipeline and name == _PP))
    for name in growing * nproc.bit_length():
        size = getattr(trial.model, name)
        if 2 * size <= getattr(model, name):
            setattr(trial.model, name, 2 * size)
            if not _fits(resolution, trial, nproc):
                setattr(trial.model, name, size)
    why = f"scaled down to {nproc} rank{'s' * (nproc > 1)}"
    _adapt_model(
        resolution, why, **{name: getattr(trial.model, name) for name in [*free, "expert_tensor_parallel_size"]}
    )
    if getattr(model, _VP):
        _adapt_model(resolution, why, **{_VP: 2 if getattr(model, _PP) > 1 else None})


def _fits(resolution: Resolution, trial: ConfigContainer, nproc: int) -> bool:
    model = trial.model
    shared_out = {
        "num_moe_experts": model.expert_model_parallel_size,
        "num_attention_heads": model.tensor_model_parallel_size,
        "seq_length": _sequence_unit(trial),
    }
    typed = {name: ranks for name, ranks in shared_out.items() if resolution.is_typed(f"model.{name}")}
    return (
        nproc % model_parallel_size(trial) == 0
        and nproc % expert_grid_size(trial) == 0
        and all((getattr(model, name) or 1) % ranks == 0 for name, ranks in typed.items())
    )


def _sequence_unit(cfg: ConfigContainer) -> int:
    """A context-parallel rank takes two pieces, and sequence parallelism divides those."""
    ranks = cfg.model.context_parallel_size
    return cfg.model.tensor_model_parallel_size * (2 * ranks if ranks > 1 else 1)


def _shrink_depth(resolution: Resolution) -> None:
    cfg = resolution.config
    model, stages = cfg.model, pipeline_stages(cfg)
    if model.hybrid_layer_pattern is not None and resolution.is_typed("model.hybrid_layer_pattern"):
        return
    kinds = "".join(dict.fromkeys(pattern_units(decoder_symbols(cfg)))) if model.hybrid_layer_pattern else ""
    _adapt_model(resolution, _SMALL, num_layers=round_up(max(len(kinds), 4), stages))
    if model.hybrid_layer_pattern is not None:
        pattern = "".join(itertools.islice(itertools.cycle(kinds), model.num_layers))
        _adapt_model(resolution, "each kind of layer, in the order of the full model", hybrid_layer_pattern=pattern)
    elif isinstance(model.moe_layer_freq, list):
        dense = int(0 in model.moe_layer_freq and model.num_layers > 1)
        mask = [0] * dense + [1] * (model.num_layers - dense)
        _adapt_model(resolution, "dense and MoE layers, in the order of the full model", moe_layer_freq=mask)
    if model.recompute_num_layers:
        per_stage = max(model.num_layers // stages, 1)
        _adapt_model(resolution, _SMALL, recompute_num_layers=min(model.recompute_num_layers, per_stage))


def _shrink_widths(resolution: Resolution) -> None:
    cfg, tp = resolution.config, resolution.config.model.tensor_model_parallel_size
    length = round_up(128, _sequence_unit(cfg))
    _adapt_model(
        resolution, _SMALL, hidden_size=round_up(128, tp), ffn_hidden_size=round_up(384, tp), seq_length=length
    )
    if cfg.dataset.kind != "indexed":  # whose token ids need the whole vocabulary
        divisor = max(256 // tp, 1)
        _adapt_model(
            resolution, "a local proxy's tokens are bytes", vocab_size=256, make_vocab_size_divisible_by=divisor
        )
    for layer in ModelSpec(cfg).decoder_kinds():
        for sizes in layer.proxy_sizes(resolution.is_typed):
            _adapt_model(resolution, _SMALL, **sizes)


def _shrink_batch(resolution: Resolution) -> None:
    cfg = resolution.config
    replicas, stages = max(data_parallel_size(cfg), 1), cfg.model.pipeline_model_parallel_size
    micro_batch = 4
    if resolution.is_typed("train.global_batch_size"):
        micro_batch = math.gcd(4, max(cfg.train.global_batch_size // (replicas * stages), 1))
    resolution.adapt("train.micro_batch_size", micro_batch, _SMALL)
    # At least two microbatches, so that gradients accumulate, and enough to fill the pipeline.
    # One size for most layouts, so that a checkpoint goes on under another --nproc.
    least = cfg.train.micro_batch_size * replicas * max(2, stages)
    resolution.adapt("train.global_batch_size", round_up(16, least), _SMALL)


def _tune_for_learning(resolution: Resolution) -> None:
    cfg, why = resolution.config, "a small model trains best at a higher learning rate"
    resolution.adapt("optimizer.lr", 3e-3, why)
    resolution.adapt("optimizer.min_lr", float(f"{cfg.optimizer.lr / 10:.6g}"), why)
    resolution.adapt("model.init_method_std", 0.02, "the usual value for a small model")
    if cfg.dataset.kind != "mock":
        resolution.adapt("model.moe_router_force_load_balancing", False, "real data uses the learned routing")


def _not_represented(recipe: ConfigContainer, proxy: ConfigContainer) -> str:
    missing = ["the recipe's speed, memory use and convergence", "Transformer Engine's kernels"]
    precision = recipe.mixed_precision
    if (precision.fp4 or precision.fp8) and not proxy.target.quantize:
        name = "NVFP4" if precision.fp4 else "MXFP8" if precision.fp8_recipe == "mxfp8" else "FP8"
        plain = "BF16" if proxy.mixed_precision.bf16 else "FP32"
        missing.append(f"its quantized precision ({name}; this trains in {plain}) unless you add --quantize")
    if recipe.model.cuda_graph_impl != "none":
        missing.append("CUDA graphs")
    if recipe.model.num_moe_experts and recipe.model.moe_token_dispatcher_type == "flex":
        missing.append(f"the {recipe.model.moe_flex_dispatcher_backend} dispatcher")
    if recipe.ddp.use_megatron_fsdp and not proxy.ddp.use_megatron_fsdp:
        missing.append("Megatron-FSDP")
    kinds = {_TP: "tensor", _PP: "pipeline", _CP: "context", _EP: "expert"}
    lost = [kind for name, kind in kinds.items() if getattr(proxy.model, name) == 1 < getattr(recipe.model, name)]
    missing += [f"{kind} parallelism" for kind in lost]
    return f"This proxy does not represent {'; '.join(missing)}."
