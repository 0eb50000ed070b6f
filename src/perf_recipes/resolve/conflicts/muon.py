"""Muon, and the layer-wise optimizer that shards it."""

from collections.abc import Iterator

from perf_recipes.config import ConfigContainer
from perf_recipes.config.optimizers import LAYER_WISE, is_layer_wise, uses_muon
from perf_recipes.findings import Rule
from perf_recipes.resolve.conflicts.conflict import (
    BF16,
    DISTRIBUTED_OPTIMIZER,
    FP4,
    FP8,
    FSDP,
    STEP_OVERLAP,
    Conflict,
    requires,
)

LAYER_WISE_MUON = Rule("layer-wise-muon", "impossible")
MUON_FEATURES = Rule("muon-features", "policy")
MUON_SETTINGS = Rule("muon-settings", "impossible")
LAYER_WISE_FEATURES = Rule("layer-wise-features", "impossible")
LAYER_WISE_WEIGHTS = Rule("layer-wise-weights", "policy")

MUON_UNDER_FSDP = "Muon is not supported under Megatron-FSDP"
_KIND, _LAYOUT = "optimizer.optimizer", "optimizer.layer_wise_param_layout"
_TP_MODE, _SPLIT = "optimizer.muon_tp_mode", "optimizer.muon_split_qkv"


def conflicts(cfg: ConfigContainer) -> Iterator[Conflict]:
    """What Muon cannot run with, and then what its sharding cannot."""
    yield from requires(cfg, LAYER_WISE_MUON, LAYER_WISE, uses_muon(cfg), "layer-wise sharding requires Muon", _KIND)
    if cfg.get(_TP_MODE) == "layer_sharded" and not is_layer_wise(cfg):
        why = "the layer_sharded mode requires sharded Muon"
        yield Conflict(MUON_SETTINGS, why, {_TP_MODE: "duplicated"}, (_KIND, LAYER_WISE))
    if not uses_muon(cfg):
        return
    for key, why in (
        (FSDP, MUON_UNDER_FSDP),
        ("optimizer.optimizer_cpu_offload", "offloading the optimizer requires Adam"),
        ("optimizer.optimizer_cuda_graph", "a CUDA graph of Muon's step would freeze its learning rate"),
        ("model.moe_single_grouped_weight", "Muon requires a separate matrix for each expert"),
    ):
        yield from requires(cfg, MUON_FEATURES, key, False, why, _KIND)
    if cfg.target.backend == "portable" and cfg.model.num_moe_experts:
        why = "Muon requires a separate matrix for each expert, and the portable backend's grouped matmul stacks them"
        yield from requires(cfg, MUON_FEATURES, "model.moe_grouped_gemm", False, why, _KIND, "target.backend")
    if cfg.get(key := "optimizer.muon_scalar_optimizer") != "adam":
        yield Conflict(MUON_FEATURES, "only Adam is supported beside Muon", {key: "adam"})
    for key in (f"{_SPLIT}_per_head", "optimizer.muon_split_mla_qkv"):
        yield from requires(cfg, MUON_SETTINGS, key, cfg.get(_SPLIT), f"this split requires {_SPLIT}", _SPLIT)
    if cfg.get(_TP_MODE) == "layer_sharded":
        why = "the layer_sharded mode cannot split the QKV weight"
        yield from requires(cfg, MUON_SETTINGS, _SPLIT, False, why, _TP_MODE)
    if is_layer_wise(cfg):
        yield from _layer_wise(cfg)


def _layer_wise(cfg: ConfigContainer) -> Iterator[Conflict]:
    precision = cfg.mixed_precision
    if not precision.bf16 and cfg.target.backend != "portable":
        why = "on the NVIDIA backend, sharding Muon requires BF16"
        for key in (LAYER_WISE, DISTRIBUTED_OPTIMIZER):
            yield from requires(cfg, LAYER_WISE_FEATURES, key, False, why, _KIND, BF16)
        if cfg.optimizer.optimizer == "dist_muon":
            yield Conflict(LAYER_WISE_FEATURES, why, {_KIND: "muon"}, (BF16,))
    why = "sharded Muon cannot gather weights during its step"
    yield from requires(cfg, LAYER_WISE_FEATURES, STEP_OVERLAP, False, why, _KIND)
    if cfg.get(key := "ddp.num_distributed_optimizer_instances") > 1:
        yield Conflict(LAYER_WISE_FEATURES, "Muon is sharded over all data-parallel ranks", {key: 1}, (_KIND,))
    is_compact = cfg.get(_LAYOUT) == "compact"
    met = precision.fp8_recipe == "mxfp8" or (precision.fp8_recipe == "blockwise" and is_compact)
    why = f"sharded Muon can keep weights quantized only in MXFP8{' or with block scaling' * is_compact}"
    yield from requires(cfg, LAYER_WISE_WEIGHTS, f"{FP8}_param_gather", met, why, _KIND, f"{FP8}_recipe")
    yield from requires(cfg, LAYER_WISE_WEIGHTS, f"{FP4}_param_gather", False, why, _KIND)
