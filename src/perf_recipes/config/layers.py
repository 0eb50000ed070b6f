"""Which kinds of layer a model has, in the symbols of a hybrid pattern: M Mamba-2, * attention, - MLP, E MoE.

In a transformer, G is a gated delta net in attention's place. W, C and H are DeepSeek-V4's attention.
"""

import re
from itertools import chain, repeat

from perf_recipes.config.container import ConfigContainer

COMPRESSION = {"W": 0, "C": 4, "H": 128}
"""How many tokens one compressed key stands for. W has only its window."""
MEGAKERNEL = "model.moe_megakernel_backend"


def symbols_per_layer(cfg: ConfigContainer) -> int:
    """A transformer's layer is attention and a feed-forward part; a hybrid's is one or the other."""
    return 2 if cfg.model.hybrid_layer_pattern is None else 1


def moe_layer_mask(cfg: ConfigContainer) -> list[int]:
    """For each layer of a transformer, 1 if it is MoE and 0 if it is dense."""
    model = cfg.model
    if model.num_moe_experts is None:
        return [0] * model.num_layers
    if isinstance(model.moe_layer_freq, int):
        return [int(layer % model.moe_layer_freq == 0) for layer in range(model.num_layers)]
    return list(model.moe_layer_freq)


def window_mask(cfg: ConfigContainer) -> list[int]:
    """For each layer, 1 if its attention sees only a sliding window."""
    model, skip = cfg.model, cfg.model.window_attn_skip_freq
    if not model.window_size or skip is None:
        return [int(bool(model.window_size))] * model.num_layers
    if isinstance(skip, int):
        return [int((layer + 1) % skip != 0) for layer in range(model.num_layers)]
    return list(skip)


def has_delta_net(cfg: ConfigContainer) -> bool:
    """Whether it is a transformer that asks for gated delta nets."""
    model = cfg.model
    chosen = model.experimental_attention_variant in ("gated_delta_net", "gdn")
    return chosen and model.linear_attention_freq is not None and model.hybrid_layer_pattern is None


def delta_net_mask(cfg: ConfigContainer) -> list[int]:
    """For each layer of a transformer, 1 if it has a gated delta net and 0 if it has attention."""
    layers, every = cfg.model.num_layers, cfg.model.linear_attention_freq if has_delta_net(cfg) else None
    if isinstance(every, list):
        return list(every)
    return [int((layer + 1) % every != 0) for layer in range(layers)] if every else [0] * layers


def decoder_symbols(cfg: ConfigContainer) -> str:
    """The decoder's layers. A transformer layer is two symbols: attention, then MLP or MoE."""
    if cfg.model.hybrid_layer_pattern is not None:
        return cfg.model.hybrid_layer_pattern.partition("/")[0].replace("|", "")
    mixers = chain(delta_net_mask(cfg), repeat(0))  # A list of the wrong length is for the checks to report.
    return "".join("*G"[is_delta] + "-E"[is_moe] for is_moe, is_delta in zip(moe_layer_mask(cfg), mixers, strict=False))


def mtp_symbols(cfg: ConfigContainer) -> str:
    """The layers of one multi-token prediction depth, if there is one. A transformer's copy its last layer."""
    if not cfg.model.mtp_num_layers:
        return ""
    if cfg.model.hybrid_layer_pattern is not None:
        return cfg.model.mtp_hybrid_override_pattern or ""
    return decoder_symbols(cfg)[-2:]


def layer_symbols(cfg: ConfigContainer) -> str:
    """The decoder's layers, then those of one multi-token prediction depth: every kind that the model has."""
    return decoder_symbols(cfg) + mtp_symbols(cfg)


def has_compressed_attention(cfg: ConfigContainer) -> bool:
    """Whether it is a hybrid with DeepSeek-V4's attention."""
    return cfg.model.hybrid_layer_pattern is not None and not COMPRESSION.keys().isdisjoint(layer_symbols(cfg))


def has_packed_rows(cfg: ConfigContainer) -> bool:
    """Under context parallelism, compressed attention takes a microbatch only as one packed row, cut end to end."""
    return cfg.model.context_parallel_size > 1 and has_compressed_attention(cfg)


def compress_ratios(cfg: ConfigContainer) -> list[int]:
    """For each layer of the decoder and of multi-token prediction; 0 for all but C and H."""
    symbols = decoder_symbols(cfg) + mtp_symbols(cfg) * (cfg.model.mtp_num_layers or 0)
    return [COMPRESSION.get(symbol, 0) for symbol in symbols]


def pattern_units(symbols: str) -> list[str]:
    """What stays together when a hybrid's depth changes: each layer, or DeepSeek-V4's pairs of attention and MoE."""
    return re.findall(f"[{''.join(COMPRESSION)}]E|.", symbols)


def full_hybrid_pattern(cfg: ConfigContainer) -> str:
    """The pattern as `HybridModel` takes it, with "/" and the layers of each multi-token prediction depth appended."""
    decoder = (cfg.model.hybrid_layer_pattern or "").partition("/")[0]
    return decoder + f"/{mtp_symbols(cfg)}" * (cfg.model.mtp_num_layers or 0)


def mamba_heads(cfg: ConfigContainer) -> int:
    """Heads of a Mamba-2 layer."""
    return cfg.model.mamba_num_heads or 2 * cfg.model.hidden_size // cfg.model.mamba_head_dim
