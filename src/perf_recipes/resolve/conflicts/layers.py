"""Fused kernels that exist only for some architectures."""

from collections.abc import Iterator

from perf_recipes.config import ConfigContainer
from perf_recipes.config.layers import decoder_symbols
from perf_recipes.resolve.conflicts.conflict import (
    Conflict,
    needs,
)

_ACTIVATION = "model.activation_func"
_FUSION = "model.bias_activation_fusion"
_BIAS = "model.add_bias_linear"


def conflicts(cfg: ConfigContainer) -> Iterator[Conflict]:
    """The kernel gives way, never the architecture."""
    model = cfg.model
    fusable = {
        "silu": model.gated_linear_unit and not model.glu_linear_offset,
        "gelu": (model.gated_linear_unit or model.add_bias_linear) and not model.glu_linear_offset,
        "quick_gelu": model.gated_linear_unit,
    }
    met, why = fusable.get(model.activation_func), "this activation has no fused kernel"
    yield from needs(cfg, "activation-fusion", _FUSION, met, why, _ACTIVATION, "model.gated_linear_unit")
    engine = "model.use_te_activation_func"
    yield from needs(
        cfg, "activation-fusion", _FUSION, not cfg.get(engine), "Transformer Engine's activation replaces it", engine
    )
    met = model.normalization == "RMSNorm"
    yield from needs(
        cfg, "residual-norm-fusion", "model.fused_residual_rmsnorm", met, "it is for RMSNorm", "model.normalization"
    )
    latent = "model.multi_latent_attention"
    yield from needs(
        cfg,
        "latent-attention-only",
        "model.mla_down_proj_fusion",
        cfg.get(latent),
        "it is for latent attention",
        latent,
    )
    yield from needs(
        cfg,
        "latent-attention-rope",
        "model.rotary_interleaved",
        not cfg.get(latent),
        "latent attention has its own order",
        latent,
    )
    if (
        model.add_bias_linear
        and model.moe_grouped_gemm
        and "E" in decoder_symbols(cfg)
        and cfg.target.backend != "portable"
    ):
        yield from needs(
            cfg, "expert-bias-fusion", "model.bias_dropout_fusion", False, "grouped experts add their own bias", _BIAS
        )
