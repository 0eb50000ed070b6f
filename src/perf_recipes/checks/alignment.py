"""Quantized matmuls work on whole blocks, so each rank's part of every matrix must be made of them."""

import math
from collections.abc import Iterator

from perf_recipes.checks.findings import Problem, error, nearest_multiples, rounded, setting
from perf_recipes.config import ConfigContainer, expert_tensor_parallel_size
from perf_recipes.config.layers import decoder_symbols, mamba_heads, mtp_symbols
from perf_recipes.tuning import precision_of


def problems(cfg: ConfigContainer) -> Iterator[Problem]:
    """The experts' token counts are not here: Megatron-Core pads them."""
    model, precision = cfg.model, cfg.mixed_precision
    if not (precision.fp8 or precision.fp4):
        return
    block, split = 32 if precision_of(cfg) == "fp8mx" else 16, model.tensor_model_parallel_size
    kinds, why = decoder_symbols(cfg) + mtp_symbols(cfg), f"{precision_of(cfg)} matmuls work on blocks of {block}"
    units = {"model.hidden_size": block}
    if "-" in kinds:
        units["model.ffn_hidden_size"] = block * split
    if "E" in kinds:
        units["model.moe_ffn_hidden_size"] = block * expert_tensor_parallel_size(cfg)
        units |= {"model.moe_shared_expert_intermediate_size": block * split, "model.moe_latent_size": block}
    if model.multi_latent_attention:
        units |= {"model.q_lora_rank": block, "model.kv_lora_rank": block}
    elif "*" in kinds:
        units["model.kv_channels"] = block // math.gcd(block, max(model.num_attention_heads // split, 1))
    sharers = model.context_parallel_size * (split if model.sequence_parallel else 1)
    units["model.seq_length"] = sharers * block // math.gcd(block, cfg.train.micro_batch_size)
    for key, unit in units.items():
        if (size := cfg.get(key)) and size % unit:
            message = f"{setting(cfg, key)} is not a multiple of {unit}: on each rank, {why}."
            advice = f"Try {nearest_multiples(size, unit)}."
            yield error("quantization-alignment", (key,), f"{message} {advice}", *rounded(key, size, unit))
    if "M" in kinds:
        heads, key = mamba_heads(cfg), "model.mamba_num_heads"
        width = heads * (2 * model.mamba_head_dim + 1) + 2 * model.mamba_num_groups * model.mamba_state_dim
        if width % (block * split):
            message = f"With {key}={heads}, Mamba's input is {width // split} wide on each rank, but {why}."
            advice = f"Try {nearest_multiples(heads, block * split)}."
            yield error("quantization-alignment", (key,), f"{message} {advice}", *rounded(key, heads, block * split))
