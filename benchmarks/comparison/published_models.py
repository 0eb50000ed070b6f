"""The published dimensions that Megatron-Bridge's recipes read from the Hugging Face Hub, where many are gated.

The figures are those of each model's `config.json`, by way of the copies in NVIDIA's aiconfigurator (Apache License
2.0). They are kept apart from our own architectures, which they are a check on. What is left out has the default of
Transformers' config class.
"""

import json
from pathlib import Path
from typing import Any

_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128256,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "max_position_embeddings": 8192,
}
_LLAMA_31 = _LLAMA | {
    "max_position_embeddings": 131072,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
_DEEPSEEK = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "vocab_size": 129280,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 3,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid",
    "num_nextn_predict_layers": 1,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
    "max_position_embeddings": 163840,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40,
        "beta_fast": 32,
        "beta_slow": 1,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "original_max_position_embeddings": 4096,
    },
}
_KIMI = _DEEPSEEK | {
    "vocab_size": 163840,
    "num_key_value_heads": 64,
    "first_k_dense_replace": 1,
    "n_routed_experts": 384,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.827,
    "aux_loss_alpha": 0.001,
    "num_nextn_predict_layers": 0,
    "rope_theta": 50000.0,
    "max_position_embeddings": 131072,
    "rope_scaling": _DEEPSEEK["rope_scaling"] | {"factor": 32.0, "beta_fast": 1.0},
    "architectures": ["KimiK2ForCausalLM"],  # the name that Bridge registers
}
_DEEPSEEK_V4 = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "dtype": "bfloat16",
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "num_hash_layers": 3,
    "qk_rope_head_dim": 64,
    "rope_scaling": {
        "type": "yarn",
        "factor": 16,
        "beta_fast": 32,
        "beta_slow": 1,
        "original_max_position_embeddings": 65536,
    },
}
_OF_PRO = {
    "num_hidden_layers": 61,
    "compress_ratios": [128, 128, *[4, 128] * 29, 4, 0],
    "hidden_size": 7168,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "o_groups": 16,
    "index_topk": 1024,
    "n_routed_experts": 384,
    "moe_intermediate_size": 3072,
    "routed_scaling_factor": 2.5,
}
_QWEN = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "router_aux_loss_coef": 0.001,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1000000.0,
    "max_position_embeddings": 40960,
}
_QWEN_NEXT = _QWEN | {
    "architectures": ["Qwen3NextForCausalLM"],
    "model_type": "qwen3_next",
    "num_key_value_heads": 2,
    "head_dim": 256,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "rope_theta": 10000000,
    "max_position_embeddings": 262144,
}
_GPT_OSS = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "num_experts_per_tok": 4,
    "router_aux_loss_coef": 0.9,
    "swiglu_limit": 7.0,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000,
    "max_position_embeddings": 131072,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 32.0,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
}
_NEMOTRON = {
    "architectures": ["NemotronHForCausalLM"],
    "model_type": "nemotron_h",
    "vocab_size": 131072,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "mlp_hidden_act": "relu2",
    "n_routed_experts": 512,
    "n_shared_experts": 1,
    "num_experts_per_tok": 22,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 5.0,
    "moe_shared_expert_overlap": False,
    "num_nextn_predict_layers": 1,
    "mtp_hybrid_override_pattern": "*E",
    "layer_norm_epsilon": 1e-5,
    "partial_rotary_factor": 1.0,
    "rope_theta": 10000,
    "max_position_embeddings": 262144,
}
NANO = "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"
_OF_NANO = {
    "mamba_num_heads": 64,
    "moe_latent_size": None,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 0,
}


def _sized(family: dict[str, Any], layers: int, hidden: int, mlp: int, heads: int, **rest: Any) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": mlp, "num_attention_heads": heads}
    return {"dtype": "bfloat16", "tie_word_embeddings": False} | family | sizes | rest


def _nemotron(pattern: str, hidden: int, expert: int, heads: int) -> dict[str, Any]:
    experts = {"moe_intermediate_size": expert, "moe_shared_expert_intermediate_size": 2 * expert}
    rest = {"hybrid_override_pattern": pattern, "mamba_num_heads": hidden // 32, "moe_latent_size": hidden // 4}
    return _sized(_NEMOTRON, len(pattern), hidden, expert, heads, **experts, **rest)


MODELS = {
    "meta-llama/Meta-Llama-3-8B": _sized(_LLAMA, 32, 4096, 14336, 32),
    "meta-llama/Meta-Llama-3-70B": _sized(_LLAMA, 80, 8192, 28672, 64),
    "meta-llama/Meta-Llama-3.1-8B": _sized(_LLAMA_31, 32, 4096, 14336, 32),
    "meta-llama/Meta-Llama-3.1-405B": _sized(_LLAMA_31, 126, 16384, 53248, 128),
    "deepseek-ai/DeepSeek-V3": _sized(_DEEPSEEK, 61, 7168, 18432, 128),
    "moonshotai/Kimi-K2-Instruct": _sized(_KIMI, 61, 7168, 18432, 64),
    "deepseek-ai/DeepSeek-V4-Flash": _DEEPSEEK_V4,
    "deepseek-ai/DeepSeek-V4-Pro": _DEEPSEEK_V4 | _OF_PRO,
    "Qwen/Qwen3-30B-A3B": _sized(_QWEN, 48, 2048, 6144, 32, moe_intermediate_size=768),
    "Qwen/Qwen3-235B-A22B": _sized(_QWEN, 94, 4096, 12288, 64, moe_intermediate_size=1536),
    "Qwen/Qwen3-Next-80B-A3B-Instruct": _sized(_QWEN_NEXT, 48, 2048, 5120, 16),
    "openai/gpt-oss-20b": _sized(_GPT_OSS, 24, 2880, 2880, 64, num_local_experts=32),
    "openai/gpt-oss-120b": _sized(_GPT_OSS, 36, 2880, 2880, 64, num_local_experts=128),
    NANO: _nemotron("MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME", 2688, 1856, 32) | _OF_NANO,
    "nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16": _nemotron(
        "MEMEMEM*EMEMEMEM*EMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEM*EMEMEMEME", 4096, 2688, 32
    ),
    "nvidia/NVIDIA-Nemotron-3-Ultra-550B-A55B-BF16": _nemotron(
        "MEMEMEM*EMEMEM*EMEMEMEM*EMEMEMEM*EMEMEM*EMEMEMEM*EMEMEMEM*EMEMEM*EMEMEMEM*EMEMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
        8192,
        5120,
        64,
    ),
}


def write(folder: Path) -> None:
    """Transformers takes a Hub id for a path if there is such a folder, so Bridge is run from this one."""
    for name, config in MODELS.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        (folder / name / "config.json").write_text(json.dumps(config), encoding="utf-8")
