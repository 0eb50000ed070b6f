"""The Llama 3 architectures, and the tuning that their recipes share."""

from perf_recipes.config import ConfigContainer
from perf_recipes.tuning import benchmark

__all__ = ["ConfigContainer", "llama3_8b", "llama3_70b"]


def llama3_8b() -> ConfigContainer:
    """Llama 3 8B, untuned."""
    cfg = ConfigContainer()
    cfg.model.update(
        hf_model_id="meta-llama/Meta-Llama-3-8B",
        num_layers=32,
        hidden_size=4096,
        ffn_hidden_size=14336,
        seq_length=8192,
        vocab_size=128256,
        num_attention_heads=32,
        num_query_groups=8,
        kv_channels=128,
        rotary_base=500000.0,
    )
    return cfg


def llama3_70b() -> ConfigContainer:
    """Llama 3 70B, untuned."""
    cfg = llama3_8b()
    cfg.model.update(
        hf_model_id="meta-llama/Meta-Llama-3-70B",
        num_layers=80,
        hidden_size=8192,
        ffn_hidden_size=28672,
        num_attention_heads=64,
    )
    return cfg


def llama_tuned(cfg: ConfigContainer) -> ConfigContainer:
    """Add what all the recipes share to an architecture."""
    benchmark(cfg)
    cfg.model.update(apply_rope_fusion=True, bias_activation_fusion=True, bias_dropout_fusion=True)
    cfg.ddp.average_in_collective = True
    return cfg
