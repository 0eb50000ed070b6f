"""Fused kernels that exist only for some architectures, and QK clipping."""

from collections.abc import Iterator

from perf_recipes.config import ConfigContainer
from perf_recipes.config.arithmetic import CP, weight_shards
from perf_recipes.config.layers import decoder_symbols, layer_symbols
from perf_recipes.findings import Rule
from perf_recipes.model.layers.attention import FUSED_ATTENTION, has_fused_attention
from perf_recipes.resolve.conflicts.conflict import (
    BF16,
    FP4,
    FP8,
    FSDP,
    FUSER,
    GRAPHED,
    GRAPHS,
    PRECISION_AWARE,
    STEP_OVERLAP,
    Conflict,
    requires,
    without,
)
from perf_recipes.resolve.shape import WEIGHT_SHARDS

ACTIVATION_FUSION = Rule("activation-fusion", "impossible")
RESIDUAL_NORM_FUSION = Rule("residual-norm-fusion", "impossible")
LATENT_ATTENTION_ONLY = Rule("latent-attention-only", "policy")
LATENT_ATTENTION_ROPE = Rule("latent-attention-rope", "impossible")
LATENT_QUERY_FUSION = Rule("latent-query-fusion", "impossible")
EXPERT_BIAS_FUSION = Rule("expert-bias-fusion", "impossible")
ROUTER_FUSION = Rule("router-fusion", "impossible")
ATTENTION_BACKEND = Rule("attention-backend", "impossible")
ROPE_FUSION = Rule("rope-fusion", "impossible")
LATENT_HEAD_SIZE = Rule("latent-head-size", "policy")
QK_CLIP = Rule("qk-clip", "policy")

_FUSION = "model.bias_activation_fusion"
_LATENT = "model.multi_latent_attention"
_CLIP = "model.qk_clip"


def conflicts(cfg: ConfigContainer) -> Iterator[Conflict]:
    """The kernel gives way, never the architecture."""
    for group in (_feed_forward, _attention, _attention_logits):
        yield from group(cfg)


def _feed_forward(cfg: ConfigContainer) -> Iterator[Conflict]:
    model = cfg.model
    layers = layer_symbols(cfg)
    dense = "-" in layers or ("E" in layers and model.moe_shared_expert_intermediate_size)
    routed = "E" in layers and not (model.moe_mlp_glu_interleave_size and model.moe_grouped_gemm)
    own_kernels = cfg.target.backend == "portable"
    fusable = {  # Routed experts have a fused kernel for quick_gelu, and dense MLPs one for gelu.
        "silu": model.gated_linear_unit and not model.glu_linear_offset,
        "gelu": (model.gated_linear_unit or model.add_bias_linear)
        and not model.glu_linear_offset
        and (own_kernels or not routed),
        "quick_gelu": model.gated_linear_unit and (own_kernels or not dense),
    }
    met, why = fusable.get(model.activation_func), "this activation has no fused kernel"
    yield from requires(cfg, ACTIVATION_FUSION, _FUSION, met, why, "model.activation_func", "model.gated_linear_unit")
    engine, why = "model.use_te_activation_func", "Transformer Engine's activation replaces the fused one"
    yield from requires(cfg, ACTIVATION_FUSION, _FUSION, not cfg.get(engine), why, engine)
    met, why = model.normalization == "RMSNorm", "fusing the residual into the norm requires RMSNorm"
    yield from requires(cfg, RESIDUAL_NORM_FUSION, "model.fused_residual_rmsnorm", met, why, "model.normalization")
    if not model.num_moe_experts and model.hybrid_layer_pattern is None:
        met, why = model.activation_func in ("silu", "gelu"), "the op fuser's dense MLP supports only silu and gelu"
        yield from requires(cfg, ACTIVATION_FUSION, FUSER, met, why, "model.activation_func")
    if "E" in layers:
        met, why = (
            not model.gated_linear_unit or model.activation_func != "squared_relu",
            "the fused squared ReLU has no gate",
        )
        key = "model.use_fused_weighted_squared_relu"
        yield from requires(cfg, ACTIVATION_FUSION, key, met, why, "model.gated_linear_unit")
        met, why = model.moe_router_dtype != "fp64", "the fused router does not support FP64"
        for key in ("model.moe_router_fusion", "model.moe_router_aux_loss_fusion"):
            yield from requires(cfg, ROUTER_FUSION, key, met, why, "model.moe_router_dtype")
    grouped = model.moe_grouped_gemm and cfg.target.backend != "portable"
    if model.add_bias_linear and grouped and "E" in decoder_symbols(cfg):
        why = "grouped experts add their own bias, which cannot be fused with dropout"
        yield from requires(cfg, EXPERT_BIAS_FUSION, "model.bias_dropout_fusion", False, why, "model.add_bias_linear")


def _attention(cfg: ConfigContainer) -> Iterator[Conflict]:
    model, down = cfg.model, "model.mla_down_proj_fusion"
    if "*" in layer_symbols(cfg) and cfg.target.backend != "portable":
        yield from _attention_backend(cfg)
    why = "fusing the down projections requires latent attention"
    yield from requires(cfg, LATENT_ATTENTION_ONLY, down, model.multi_latent_attention, why, _LATENT)
    if model.multi_latent_attention:
        why = "latent attention does not support interleaved rotary embeddings"
        yield from requires(cfg, LATENT_ATTENTION_ROPE, "model.rotary_interleaved", False, why, _LATENT)
        met, why = model.rope_type == "yarn", "latent attention's fused rotary kernel requires YaRN"
        yield from requires(cfg, LATENT_ATTENTION_ROPE, "model.apply_rope_fusion", met, why, "model.rope_type")
        if (cfg.get(FP8) or cfg.get(FP4)) and model.kv_channels % 32:
            why = "latent attention first builds an unused projection of this size, which must be quantizable"
            yield Conflict(LATENT_HEAD_SIZE, why, {"model.kv_channels": 128}, (_LATENT,))
        why = "fusing the down projections requires a low-rank query projection"
        yield from requires(cfg, LATENT_QUERY_FUSION, down, model.q_lora_rank, why, "model.q_lora_rank")


def _attention_backend(cfg: ConfigContainer) -> Iterator[Conflict]:
    key, rule = "model.attention_backend", ATTENTION_BACKEND
    if cfg.get(key) == "local":
        yield Conflict(rule, "Transformer Engine's layers have no local attention kernel", {key: "auto"})
    elif cfg.get(key) == "unfused" and cfg.get(CP) > 1:
        yield Conflict(rule, "unfused attention does not support context parallelism", {key: "auto"}, (CP,))
    elif (
        cfg.get(key) == "unfused"
        and cfg.get(quantized := f"{FP8}_dot_product_attention")
        and (cfg.get(FP8) or cfg.get(FP4))
    ):
        yield Conflict(rule, "unfused attention does not support FP8", {quantized: False, key: "auto"})
    elif cfg.get(key) in ("fused", "flash") and not has_fused_attention(cfg):
        yield Conflict(rule, f"fused attention requires {FUSED_ATTENTION}", {key: "auto"}, (BF16,))
    model, key = cfg.model, "model.fused_single_qkv_rope"
    if not model.multi_latent_attention:
        why, gate = "fusing the QKV split with rotary embeddings requires", "model.attention_output_gate"
        yield from requires(cfg, ROPE_FUSION, key, not cfg.get(gate), f"{why} attention without a gate", gate)
        met = model.position_embedding_type != "none" and not cfg.get("model.no_rope_freq")
        yield from requires(cfg, ROPE_FUSION, key, met, f"{why} them in every layer", "model.position_embedding_type")
        met = model.normalization == "RMSNorm" and model.position_embedding_type == "rope"
        met = met and model.num_query_groups >= model.tensor_model_parallel_size
        why += " RMSNorm, plain rope and unshared key heads, if queries and keys are normalized"
        yield from requires(cfg, ROPE_FUSION, key, met or not model.qk_layernorm, why, "model.qk_layernorm")


def _attention_logits(cfg: ConfigContainer) -> Iterator[Conflict]:
    """Python code records each microbatch's largest logits, and clipping then scales rows of the main weights."""
    for key in filter(cfg.get, (_CLIP, "model.log_max_attention_logit")):
        why = "attention logits are not tracked inside a CUDA graph"
        if "attn" in (scopes := cfg.model.cuda_graph_modules) and len(scopes) > 1 and cfg.get(GRAPHS) != "none":
            yield from without(cfg, QK_CLIP, GRAPHED, {"attn"}, why, key)
        elif cfg.model.cuda_graph_impl != "none" and scopes in ([], ["attn"]):
            yield Conflict(QK_CLIP, why, {GRAPHS: "none"}, (key,))
        why = "FP8 attention does not return its largest logits"
        yield from requires(cfg, QK_CLIP, f"{FP8}_dot_product_attention", False, why, key)
    if cfg.get(_CLIP):
        why = "QK clipping requires plain weights, with FP32 main weights in Megatron-Core's own optimizer"
        for key in (PRECISION_AWARE, f"{FP8}_param_gather", f"{FP4}_param_gather", FSDP, STEP_OVERLAP):
            yield from requires(cfg, QK_CLIP, key, False, why, _CLIP)
        yield from requires(cfg, QK_CLIP, WEIGHT_SHARDS, weight_shards(cfg) == 1, why, _CLIP)
