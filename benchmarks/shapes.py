"""The models that `train_speed.py` times: the recipes' architectures, narrowed in proportion, with MTP off."""

from dataclasses import dataclass

from perf_recipes.config import ConfigContainer
from perf_recipes.deepseek.common import deepseek_v3
from perf_recipes.gpt_oss.common import gpt_oss_20b
from perf_recipes.llama.common import llama3_8b
from perf_recipes.nemotronh.common import nemotron_3_nano
from perf_recipes.qwen.common import qwen3_30b_a3b, qwen3_next_80b_a3b


@dataclass(frozen=True)
class Size:
    hidden: int
    sequence: int
    vocabulary: int
    micro_batch: int
    global_batch: int


# Vocabularies are small so that the output layer is about a tenth of the work, as it is at most in the real models.
SIZES = {
    "cpu": Size(hidden=512, sequence=512, vocabulary=2048, micro_batch=2, global_batch=4),
    "cuda": Size(hidden=2048, sequence=2048, vocabulary=8192, micro_batch=4, global_batch=32),
}


def _llama(hidden: int) -> ConfigContainer:
    cfg = llama3_8b()
    cfg.model.update(
        num_layers=4, ffn_hidden_size=hidden * 7 // 2, num_attention_heads=hidden // 128, num_query_groups=hidden // 512
    )
    return cfg


def _deepseek(hidden: int) -> ConfigContainer:
    cfg = deepseek_v3()
    cfg.model.update(
        num_layers=4,
        moe_layer_freq=[0, 1, 1, 1],
        ffn_hidden_size=hidden * 5 // 2,
        num_attention_heads=hidden // 64,
        num_query_groups=hidden // 64,
        q_lora_rank=hidden // 4,
        kv_lora_rank=hidden // 8,
        num_moe_experts=32,
        moe_ffn_hidden_size=hidden // 4,
        moe_shared_expert_intermediate_size=hidden // 4,
    )
    return cfg


def _nemotronh(hidden: int) -> ConfigContainer:
    cfg = nemotron_3_nano()
    cfg.model.update(
        hybrid_layer_pattern="MEM*M-",
        num_layers=6,
        ffn_hidden_size=hidden * 4,
        num_attention_heads=hidden // 128,
        num_query_groups=hidden // 512,
        mamba_num_heads=hidden // 32,
        mamba_num_groups=hidden // 256,
        num_moe_experts=32,
        moe_ffn_hidden_size=hidden * 5 // 8,
        moe_shared_expert_intermediate_size=hidden * 5 // 4,
    )
    return cfg


def _qwen(hidden: int) -> ConfigContainer:
    cfg = qwen3_30b_a3b()
    cfg.model.update(
        num_layers=4,
        num_attention_heads=hidden // 64,
        num_query_groups=hidden // 512,
        num_moe_experts=32,
        moe_ffn_hidden_size=hidden * 3 // 8,
    )
    return cfg


def _qwen_next(hidden: int) -> ConfigContainer:
    cfg = qwen3_next_80b_a3b()
    cfg.model.update(
        num_layers=4,
        linear_attention_freq=4,
        linear_num_key_heads=hidden // 128,
        linear_num_value_heads=hidden // 64,
        num_attention_heads=hidden // 128,
        num_query_groups=max(hidden // 1024, 1),
        num_moe_experts=64,
        moe_ffn_hidden_size=hidden // 4,
        moe_shared_expert_intermediate_size=hidden // 4,
    )
    return cfg


def _gpt_oss(hidden: int) -> ConfigContainer:
    cfg = gpt_oss_20b()
    cfg.model.update(
        num_layers=2,
        num_attention_heads=hidden // 32,
        num_query_groups=hidden // 256,
        ffn_hidden_size=hidden,
        moe_ffn_hidden_size=hidden,
    )
    return cfg


FAMILIES = {
    "llama": _llama,
    "deepseek": _deepseek,
    "nemotronh": _nemotronh,
    "qwen": _qwen,
    "qwen_next": _qwen_next,
    "gpt_oss": _gpt_oss,
}


def benchmark_config(family: str, size: Size, bf16: bool) -> ConfigContainer:
    """One rank's config, on synthetic tokens with real routing."""
    cfg = FAMILIES[family](size.hidden)
    cfg.model.update(
        hidden_size=size.hidden,
        seq_length=size.sequence,
        vocab_size=size.vocabulary,
        make_vocab_size_divisible_by=128,
        mtp_num_layers=0,
    )
    cfg.target.backend = "portable"
    cfg.mixed_precision.bf16 = bf16
    cfg.train.update(train_iters=10_000, micro_batch_size=size.micro_batch, global_batch_size=size.global_batch)
    # So small that no router drifts from an even load in the course of the benchmark.
    cfg.optimizer.update(lr=1e-6, min_lr=1e-6)
    cfg.scheduler.update(lr_warmup_iters=0, lr_decay_iters=10_000)
    return cfg
