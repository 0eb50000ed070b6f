"""Attention heads, Mamba heads and widths must split over their groups and over the tensor-parallel ranks."""

from collections.abc import Iterator

from perf_recipes.checks.findings import Problem, must_divide, setting
from perf_recipes.config import ConfigContainer
from perf_recipes.config.layers import decoder_symbols, mamba_heads, mtp_symbols
from perf_recipes.resolve.shape import TP

_HEADS = "model.num_attention_heads"
_GROUPS = "model.num_query_groups"


def problems(cfg: ConfigContainer) -> Iterator[Problem]:
    """Only the kinds of layer that the model has are checked."""
    model, kinds = cfg.model, decoder_symbols(cfg) + mtp_symbols(cfg)
    yield from must_divide(cfg, _HEADS, TP)
    yield from must_divide(cfg, _HEADS, _GROUPS)
    if model.tensor_model_parallel_size % model.num_query_groups:  # Otherwise ranks share a key-value head.
        yield from must_divide(cfg, _GROUPS, TP)
    rotated = "model.qk_pos_emb_head_dim" if model.multi_latent_attention else "model.kv_channels"
    if model.position_embedding_type == "rope" and cfg.get(rotated) % 2:
        message = f"{setting(cfg, rotated)} is odd, but rotary embeddings turn pairs. Try {cfg.get(rotated) + 1}."
        yield Problem((rotated,), message)
    if "-" in kinds:
        yield from must_divide(cfg, "model.ffn_hidden_size", TP)
    if model.mtp_num_layers:
        yield from must_divide(cfg, "model.hidden_size", TP)
    if "M" in kinds:
        yield from must_divide(cfg, "model.mamba_num_heads", "model.mamba_num_groups", mamba_heads(cfg))
        yield from must_divide(cfg, "model.mamba_num_groups", TP)
