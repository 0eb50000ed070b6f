"""Compressed attention's kernels, and the packed rows that it needs under context parallelism."""

from collections.abc import Iterator

from perf_recipes.config import ConfigContainer
from perf_recipes.config.arithmetic import CP
from perf_recipes.config.layers import MEGAKERNEL, has_compressed_attention, has_packed_rows, layer_symbols
from perf_recipes.findings import Rule
from perf_recipes.resolve.conflicts.conflict import (
    BF16,
    FSDP,
    GRANULARITY,
    GRAPHED,
    GRAPHS,
    OFFLOADED,
    RECOMPUTED,
    Conflict,
    requires,
    without,
)

SPARSE_KERNELS = Rule("sparse-kernels", "impossible")
COMPRESSED_FEATURE = Rule("compressed-feature", "policy")
PACKED_ROWS = Rule("packed-rows", "policy")

KERNELS = "model.dsa_kernel_backend"
_PATTERN = "model.hybrid_layer_pattern"
_SLOTS = "model.cuda_graph_thd_max_packed_sequences"
_UNPACKED = {
    "model.sequence_packing_scheduler": None,
    "model.attention_cp_layout": "zigzag",
    "model.linear_cp_layout": "zigzag",
    _SLOTS: None,
}


def conflicts(cfg: ConfigContainer) -> Iterator[Conflict]:
    """The kernels come first, since context parallelism needs the fused ones."""
    if has_compressed_attention(cfg):
        yield from _kernels(cfg)
        yield from _features(cfg)
    if has_packed_rows(cfg):
        yield from _packed(cfg)
        return
    for key, value in _UNPACKED.items():
        if cfg.get(key) != value:
            why = "packed rows, cut end to end, are only for compressed attention under context parallelism"
            yield Conflict(PACKED_ROWS, why, {key: value}, (CP,))
    why = "requires compressed attention under context parallelism"
    yield from requires(cfg, PACKED_ROWS, "model.pad_packed_seq_alignment", False, why, CP)
    if has_compressed_attention(cfg):  # A dispatcher would size its buffers by it.
        yield from requires(cfg, PACKED_ROWS, "model.max_seqlen_per_dp_cp_rank", False, why, CP)


def _kernels(cfg: ConfigContainer) -> Iterator[Conflict]:
    model, chosen = cfg.model, cfg.get(KERNELS)
    if chosen not in (None, "none", "cudnn"):
        yield Conflict(SPARSE_KERNELS, "compressed attention has only cudnn and none", {KERNELS: "cudnn"})
    elif chosen != "none":
        heads, loss = "model.num_attention_heads", "model.dsa_indexer_use_sparse_loss"
        dense_loss = "C" in layer_symbols(cfg) and model.dsa_indexer_loss_coeff and not cfg.get(loss)
        for met, requirement, cause in (
            (cfg.target.backend != "portable", "the NVIDIA backend", "target.backend"),
            (cfg.get(BF16), "BF16", BF16),
            (model.v_head_dim == 512, "heads of size 512", "model.v_head_dim"),
            (128 % cfg.get(heads) == 0, "a number of heads that divides 128", heads),
            (
                not (dense_loss and cfg.get("model.deterministic_mode")),
                "the sparse indexer loss to be deterministic",
                loss,
            ),
        ):
            if not met:
                yield Conflict(
                    SPARSE_KERNELS, f"fused sparse attention requires {requirement}", {KERNELS: "none"}, (cause,)
                )
    if model.context_parallel_size > 1 and (chosen == "none" or model.attention_backend == "unfused"):
        why = "compressed attention supports context parallelism only with the NVIDIA backend's fused kernels"
        yield Conflict(SPARSE_KERNELS, why, {CP: 1}, (KERNELS, "model.attention_backend"))


def _features(cfg: ConfigContainer) -> Iterator[Conflict]:
    model, rule = cfg.model, COMPRESSED_FEATURE
    why = "compressed attention cannot recompute core_attn"
    yield from without(cfg, rule, RECOMPUTED, {"core_attn"}, why, _PATTERN)
    if model.recompute_granularity == "selective" and model.recompute_modules is None:  # which means core_attn
        yield Conflict(rule, why, {RECOMPUTED: ["mla_up_proj"]}, (GRANULARITY,))
    yield from without(cfg, rule, OFFLOADED, {"qkv_linear"}, "compressed attention cannot offload qkv_linear", _PATTERN)
    if model.cuda_graph_impl == "transformer_engine" and not has_packed_rows(cfg):
        why = "a CUDA graph of attn passes a mask, which compressed attention refuses unless its rows are packed"
        if model.cuda_graph_modules in ([], ["attn"]):
            yield Conflict(rule, why, {GRAPHS: "none"}, (GRAPHED, CP))
        else:
            yield from without(cfg, rule, GRAPHED, {"attn"}, why, CP)
    for key, name in (
        ("model.mla_down_proj_fusion", "fused down projections"),
        (FSDP, "Megatron-FSDP"),
        ("mixed_precision.fp8_dot_product_attention", "FP8 attention"),
    ):
        yield from requires(cfg, rule, key, False, f"compressed attention does not support {name}", _PATTERN)


def _packed(cfg: ConfigContainer) -> Iterator[Conflict]:
    model, why = cfg.model, "compressed attention under context parallelism requires"
    wanted = dict.fromkeys(("model.attention_cp_layout", "model.linear_cp_layout"), "contiguous") | {
        "model.sequence_packing_scheduler": "dp_balanced",
        "model.max_seqlen_per_dp_cp_rank": max(model.seq_length // model.context_parallel_size, 1),
        "model.pad_packed_seq_alignment": "max",
        "train.micro_batch_size": 1,
    }
    for key, value in wanted.items():
        if cfg.get(key) != value:
            yield Conflict(PACKED_ROWS, f"{why} each sample as one packed row, cut end to end", {key: value}, (CP,))
    if (cfg.get(_SLOTS) or 0) < 2:
        yield Conflict(PACKED_ROWS, f"{why} room for a sample and its padding", {_SLOTS: 2}, (CP,))
    uneven = "model.moe_hybridep_pad_uneven_dispatch_inputs"
    if model.moe_flex_dispatcher_backend == "hybridep" and not (cfg.get(MEGAKERNEL) or cfg.get(uneven)):
        yield Conflict(PACKED_ROWS, "HybridEP takes packed rows only if it may pad them", {uneven: True}, (CP,))
    if model.cuda_graph_impl == "transformer_engine":
        if model.cuda_graph_modules != ["attn"]:
            yield Conflict(PACKED_ROWS, "CUDA graphs of packed rows can capture only attn", {GRAPHED: ["attn"]}, (CP,))
        met = cfg.get("model.mhc_recompute_attn_cuda_graph_split") or not model.enable_mhc_connections
        if not met:
            why = "CUDA graphs of packed rows require model.mhc_recompute_attn_cuda_graph_split"
            yield Conflict(PACKED_ROWS, why, {GRAPHS: "none"}, (CP,))
    elif model.cuda_graph_impl != "none":
        yield Conflict(PACKED_ROWS, "only Transformer Engine's CUDA graphs take packed rows", {GRAPHS: "none"}, (CP,))
