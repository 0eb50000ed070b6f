"""Layer specs for ``GPTModel`` and ``HybridModel`` on the portable backend. They need ``patches.kernels`` applied.

Transformer Engine fuses most norms into the linear that follows and stores their weights under its name. The
key maps here store ours under the same names, so that a checkpoint does not depend on the backend.
"""

from functools import partial
from typing import Any

from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.gpt.experimental_attention_variant_module_specs import get_linear_attention_pattern
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_mtp_block_spec_for_backend
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.ops.norm.torch_norm import L2Norm
from megatron.core.ssm.gated_delta_net import GatedDeltaNetSubmodules
from megatron.core.ssm.mamba_layer import MambaLayer, MambaLayerSubmodules
from megatron.core.ssm.mamba_mixer import MambaMixer, MambaMixerSubmodules
from megatron.core.ssm.mlp_layer import MLPLayer
from megatron.core.transformer import ModuleSpec, TransformerConfig, TransformerLayer, TransformerLayerSubmodules
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType, LayerType
from megatron.core.transformer.experimental_attention_variant.deepseek_v4_hybrid_attention_module_specs import (
    get_dsv4_hybrid_module_spec_for_backend,
)
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from megatron.core.transformer.multi_latent_attention import MLASelfAttention, MLASelfAttentionSubmodules
from megatron.core.transformer.multi_token_prediction import (
    MultiTokenPredictionBlock,
    MultiTokenPredictionBlockSubmodules,
    get_mtp_layer_spec_for_backend,
)
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_layer import MoETransformerLayer, get_transformer_layer_offset

from perf_recipes.runtime.backends.portable.compressed_attention import CompressedAttention
from perf_recipes.runtime.backends.portable.delta_net import DeltaNet
from perf_recipes.runtime.backends.portable.mamba import ConvScan
from perf_recipes.runtime.backends.portable.mlp import SharedExperts
from perf_recipes.runtime.backends.portable.provider import PortableSpecProvider

# Half of a transformer layer: its fields of TransformerLayerSubmodules, and its checkpoint key map.
type _Half = tuple[dict[str, Any], dict[str, str]]


def gpt_spec(config: TransformerConfig, vp_stage: int | None) -> TransformerBlockSubmodules:
    """The decoder layers of this pipeline rank and virtual stage."""
    if layout := config.pipeline_model_parallel_layout:
        indices = layout.get_layer_id_list(layer_type=LayerType.decoder, vp_stage=vp_stage)
    else:
        first = get_transformer_layer_offset(config, vp_stage=vp_stage)
        indices = range(first, first + get_num_layers_to_build(config, vp_stage=vp_stage))
    layers = [_decoder_layer(config, index) for index in indices]
    return TransformerBlockSubmodules(layer_specs=layers, layer_norm=PortableSpecProvider(config).layer_norm())


def mtp_spec(
    config: TransformerConfig, block_spec: TransformerBlockSubmodules, vp_stage: int | None
) -> MultiTokenPredictionBlockSubmodules | None:
    """The multi-token prediction block, or ``None`` if this stage holds none.

    It repeats the model's last decoder layer, which need not be in this stage's ``block_spec``.
    """
    if not config.mtp_num_layers:
        return None
    layer = block_spec.layer_specs[-1] if block_spec.layer_specs else _decoder_layer(config, config.num_layers - 1)
    return get_gpt_mtp_block_spec_for_backend(config, layer, PortableSpecProvider(config), vp_stage=vp_stage)


def hybrid_spec(config: TransformerConfig) -> ModuleSpec:
    """Every kind of layer that a hybrid pattern can name, and the multi-token prediction block."""
    provider = PortableSpecProvider(config)
    mixer = MambaMixerSubmodules(
        in_proj=provider.column_parallel_linear(), out_proj=provider.row_parallel_linear(), split_conv1d_scan=ConvScan
    )
    mamba = MambaLayerSubmodules(
        norm=provider.layer_norm(),
        mixer=ModuleSpec(module=MambaMixer, submodules=mixer),
        mamba_bda=get_bias_dropout_add,
        sharded_state_dict_keys_map={"norm.": "mixer.in_proj.layer_norm_"},
    )
    depth = get_mtp_layer_spec_for_backend(None, provider)
    depth.submodules.e_proj = depth.submodules.h_proj = provider.column_parallel_linear()  # for hyper-connections
    mtp = MultiTokenPredictionBlockSubmodules(layer_specs=[depth])
    is_compressed = config.experimental_attention_variant == "dsv4_hybrid"
    compressed = _layer(TransformerLayer, _compressed_attention(config)) if is_compressed else None
    stack = HybridStackSubmodules(
        mamba_layer=ModuleSpec(module=MambaLayer, submodules=mamba),
        attention_layer=_layer(TransformerLayer, _attention(config)),
        csa_layer=compressed,
        csa_qk_layernorm_layer=compressed,
        mlp_layer=_layer(MLPLayer, _dense(config)),
        moe_layer=_layer(MoETransformerLayer, _moe(config)),
        mtp_block_spec=ModuleSpec(module=MultiTokenPredictionBlock, submodules=mtp),
        final_norm=provider.layer_norm(),
    )
    return ModuleSpec(module=HybridStack, submodules=stack)


def _decoder_layer(config: TransformerConfig, index: int) -> ModuleSpec:
    pattern = config.moe_layer_freq
    is_moe = config.num_moe_experts and (index % pattern == 0 if isinstance(pattern, int) else pattern[index])
    attention = _latent_attention if config.multi_latent_attention else _attention
    if config.experimental_attention_variant and get_linear_attention_pattern(config)[index]:
        attention = _delta_net
    return _layer(TransformerLayer, attention(config), _moe(config) if is_moe else _dense(config))


def _layer(module: type, *halves: _Half) -> ModuleSpec:
    fields = {name: value for half, _ in halves for name, value in half.items()}
    keys = {ours: stored for _, half in halves for ours, stored in half.items()}
    return ModuleSpec(module=module, submodules=TransformerLayerSubmodules(**fields, sharded_state_dict_keys_map=keys))


def _attention_fields(provider: PortableSpecProvider, module: type, submodules: object) -> dict[str, Any]:
    spec = ModuleSpec(module=module, params={"attn_mask_type": AttnMaskType.causal}, submodules=submodules)
    return {"input_layernorm": provider.layer_norm(), "self_attention": spec, "self_attn_bda": get_bias_dropout_add}


def _attention(config: TransformerConfig) -> _Half:
    provider = PortableSpecProvider(config)
    qk_norm = L2Norm if config.qk_l2_norm else provider.layer_norm() if config.qk_layernorm else IdentityOp
    submodules = SelfAttentionSubmodules(
        linear_qkv=provider.column_parallel_linear(),
        core_attention=provider.core_attention(),
        linear_proj=provider.row_parallel_linear(),
        q_layernorm=qk_norm,
        k_layernorm=qk_norm,
    )
    keys = {"input_layernorm.": "self_attention.linear_qkv.layer_norm_"}
    return _attention_fields(provider, SelfAttention, submodules), keys


def _latent_attention(config: TransformerConfig) -> _Half:
    if config.qk_layernorm and config.q_lora_rank is None:
        raise NotImplementedError(
            "model.qk_layernorm without model.q_lora_rank requires Transformer Engine. Use the nvidia backend, or "
            "change the model: set model.q_lora_rank or model.qk_layernorm=false."
        )
    provider = PortableSpecProvider(config)
    latent_norm = provider.layer_norm() if config.qk_layernorm else IdentityOp
    # The down projections are replicated: were they sharded, the rotary key that all heads share would get
    # only one rank's part of its gradient.
    submodules = MLASelfAttentionSubmodules(
        linear_q_proj=provider.column_parallel_linear(),
        linear_q_down_proj=provider.linear(),
        linear_q_up_proj=provider.column_parallel_linear(),
        linear_kv_down_proj=provider.linear(),
        linear_kv_up_proj=provider.column_parallel_linear(),
        core_attention=provider.core_attention(),
        linear_proj=provider.row_parallel_linear(),
        q_layernorm=latent_norm,
        kv_layernorm=latent_norm,
    )
    keys = {
        "self_attention.q_layernorm.": "self_attention.linear_q_up_proj.layer_norm_",
        "self_attention.kv_layernorm.": "self_attention.linear_kv_up_proj.layer_norm_",
    }
    return _attention_fields(provider, MLASelfAttention, submodules), keys


def _compressed_attention(config: TransformerConfig) -> _Half:
    provider = PortableSpecProvider(config)
    submodules = get_dsv4_hybrid_module_spec_for_backend(config, provider).submodules
    submodules.linear_o_group_proj = None  # PyTorch's batched matmul, even where Transformer Engine is installed
    return _attention_fields(provider, CompressedAttention, submodules), {}


def _delta_net(config: TransformerConfig) -> _Half:
    provider = PortableSpecProvider(config)
    submodules = GatedDeltaNetSubmodules(
        in_proj=provider.column_parallel_linear(),
        out_norm=provider.layer_norm(),
        out_proj=provider.row_parallel_linear(),
    )
    fields = _attention_fields(provider, DeltaNet, submodules)
    fields["self_attention"].params = {}
    return fields, {"input_layernorm.": "self_attention.in_proj.layer_norm_"}


def _mlp_linears(provider: PortableSpecProvider) -> MLPSubmodules:
    return MLPSubmodules(linear_fc1=provider.column_parallel_linear(), linear_fc2=provider.row_parallel_linear())


def _mlp_fields(provider: PortableSpecProvider, builder: object) -> dict[str, Any]:
    return {"pre_mlp_layernorm": provider.layer_norm(), "mlp": builder, "mlp_bda": get_bias_dropout_add}


def _dense(config: TransformerConfig) -> _Half:
    provider = PortableSpecProvider(config)
    builder = partial(provider.mlp_module().as_mlp_submodule, submodules=_mlp_linears(provider))
    return _mlp_fields(provider, builder), {"pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_"}


def _moe(config: TransformerConfig) -> _Half:
    provider = PortableSpecProvider(config)
    shared = SharedExperts if provider.tuned_mlp else SharedExpertMLP
    submodules = MoESubmodules(
        experts=provider.grouped_mlp_modules(config.moe_grouped_gemm),
        shared_experts=partial(shared, submodules=_mlp_linears(provider)),
    )
    return _mlp_fields(provider, partial(MoELayer, submodules=submodules)), {}
