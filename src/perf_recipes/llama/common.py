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


def userbuffer_sms(
    cfg: ConfigContainer, *, qkv: tuple[int, int], fc1: tuple[int, int], pipelined: tuple[int, int] | None = None
) -> None:
    """Tune tensor-parallel overlap by the SMs that each collective may take from the matmul beside it.

    `qkv` and `fc1` are for those layers' input and weight gradients. `pipelined` is for the reduce-scatters after the
    attention projection and fc2; without it they pass chunks round a ring, as the all-gathers always do.
    """
    ring: dict[str, bool | int | str] = {"method": "ring_exchange", "num_sm": 1, "cga_size": 1, "set_sm_margin": False}
    settings = {name: dict(ring) for name in ("qkv_fprop", "proj_dgrad", "fc1_fprop", "fc2_dgrad")}
    for name, sms in zip(("qkv_dgrad", "qkv_wgrad", "fc1_dgrad", "fc1_wgrad"), (*qkv, *fc1), strict=True):
        settings[name] = {"method": "bulk", "num_sm": sms, "cga_size": 2, "set_sm_margin": False}
    for index, name in enumerate(("proj_fprop", "fc2_fprop")):
        settings[name] = ring | {"set_sm_margin": True}
        if pipelined:
            settings[name] |= {"method": "pipeline", "num_sm": pipelined[index], "cga_size": 2, "num_splits": 4}
    cfg.comm_overlap.tp_comm_overlap_cfg = settings
