"""The Llama 3 and 3.1 architectures, and the tuning that their recipes share."""

from perf_recipes.config import ConfigContainer
from perf_recipes.tuning import Precision, benchmark, fsdp, parallelize, vary

__all__ = ["ConfigContainer", "llama3_8b", "llama3_70b", "llama31_8b", "llama31_405b"]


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


def llama31_8b() -> ConfigContainer:
    """Llama 3.1 8B, untuned: Llama 3's shape, with its rotary frequencies scaled for long contexts."""
    cfg = llama3_8b()
    cfg.model.update(hf_model_id="meta-llama/Meta-Llama-3.1-8B", rope_scaling=True, rope_scaling_factor=8.0)
    return cfg


def llama31_405b() -> ConfigContainer:
    """Llama 3.1 405B, untuned."""
    cfg = llama31_8b()
    cfg.model.update(
        hf_model_id="meta-llama/Meta-Llama-3.1-405B",
        num_layers=126,
        hidden_size=16384,
        ffn_hidden_size=53248,
        num_attention_heads=128,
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


def llama3_70b_tuned(precision: Precision, *, tp: int = 1, pp: int = 1, cp: int = 1) -> ConfigContainer:
    """70B at the batch for 64 GPUs. A pipeline is interleaved, with five chunks on each rank."""
    cfg = vary(llama_tuned(llama3_70b()), precision, batch=256)
    parallelize(cfg, tp=tp, pp=pp, vp=5 if pp > 1 else None, cp=cp)
    cfg.comm_overlap.tp_comm_overlap = precision != "nvfp4"  # It counts once tensor parallelism is turned on.
    if precision == "bf16":
        userbuffer_sms(cfg, qkv=(16, 24), fc1=(2, 4), pipelined=(32, 16))
    else:
        userbuffer_sms(cfg, qkv=(4, 24), fc1=(2, 4))
    return cfg


def llama31_405b_tuned(
    precision: Precision, *, tp: int, pp: int = 1, vp: int | None = None, cp: int = 1
) -> ConfigContainer:
    """405B at the batch for 128 GPUs. Counting the embedding and the loss, its 126 layers split as 128."""
    cfg = vary(llama_tuned(llama31_405b()), precision, batch=768)
    parallelize(cfg, tp=tp, pp=pp, vp=vp, cp=cp)
    cfg.model.update(account_for_embedding_in_pipeline_split=True, account_for_loss_in_pipeline_split=True)
    cfg.comm_overlap.tp_comm_overlap = precision != "nvfp4"
    if precision == "bf16":
        userbuffer_sms(cfg, qkv=(8, 24), fc1=(2, 2), pipelined=(32, 8))
    else:
        userbuffer_sms(cfg, qkv=(8, 32), fc1=(2, 8))
    return cfg


def sharded(cfg: ConfigContainer, *, offloaded_layers: int = 0) -> ConfigContainer:
    """Use Megatron-FSDP in place of a pipeline, with some layers' activations on the host."""
    fsdp(cfg)
    cfg.ddp.fsdp_double_buffer = True
    cfg.model.update(
        gradient_accumulation_fusion=False,
        cpu_offloading=offloaded_layers > 0,
        cpu_offloading_num_layers=offloaded_layers,
    )
    return cfg


def llama3_70b_sharded(precision: Precision, *, offloaded_layers: int = 0) -> ConfigContainer:
    """70B under Megatron-FSDP alone, which gathers about one layer at a time."""
    cfg = sharded(llama3_70b_tuned(precision), offloaded_layers=offloaded_layers)
    cfg.ddp.suggested_communication_unit_size = 800_000_000
    return cfg


def current_scaled_attention(cfg: ConfigContainer) -> None:
    """Run attention in FP8 with current scaling beside NVFP4 matmuls, which have no attention kernels of their own."""
    cfg.mixed_precision.fp8_dot_product_attention = True
    cfg.env_vars.update(NVTE_DPA_FP8_RECIPE="Float8CurrentScaling", NVTE_DPA_FP8_FORMAT="HYBRID")
