"""From the portable backend's tensors on one rank to Transformers' names and layouts.

The conversion only renames and slices, so it carries gradients as well as weights.
"""

import re

import torch

# Within a layer: our prefix, and theirs in a transformer. In a hybrid, each layer has one `norm` and one `mixer`.
_RENAMES = {
    "pre_mlp_layernorm.": "post_attention_layernorm.",
    "self_attention.linear_proj.": "self_attn.o_proj.",
    "self_attention.linear_q_down_proj.": "self_attn.q_a_proj.",
    "self_attention.q_layernorm.": "self_attn.q_a_layernorm.",
    "self_attention.linear_q_up_proj.": "self_attn.q_b_proj.",
    "self_attention.linear_kv_down_proj.": "self_attn.kv_a_proj_with_mqa.",
    "self_attention.kv_layernorm.": "self_attn.kv_a_layernorm.",
    "self_attention.linear_kv_up_proj.": "self_attn.kv_b_proj.",
    "mlp.router.weight": "mlp.gate.weight",
    "mlp.router.expert_bias": "mlp.gate.e_score_correction_bias",
    "mlp.experts.linear_fc2.weight": "mlp.experts.down_proj",
    "mlp.shared_experts.linear_fc2.": "mlp.shared_experts.down_proj.",
    "mlp.linear_fc2.": "mlp.down_proj.",
    "self_attention.out_norm.": "linear_attn.norm.",
    **{f"self_attention.{name}": f"linear_attn.{name}" for name in ("A_log", "dt_bias", "conv1d.", "out_proj.")},
    "mixer.conv1d_": "mixer.conv1d.",
}
_GROUPED_QUERY_RENAMES = {
    "self_attention.q_layernorm.": "self_attn.q_norm.",
    "self_attention.k_layernorm.": "self_attn.k_norm.",
    "self_attention.core_attention.softmax_offset": "self_attn.sinks",
}


def to_transformers(tensors, model):
    """`tensors` by their names in a `GPTModel` or `HybridModel` whose config section is `model`. MTP is left out."""
    hybrid = model.hybrid_layer_pattern is not None
    converted = {}
    for name, tensor in tensors.items():
        if layer := re.fullmatch(r"decoder\.layers\.(\d+)\.(.*)", name):
            for inner, piece in layer_to_transformers({layer[2]: tensor}, model).items():
                converted[f"model.layers.{layer[1]}.{inner}"] = piece
        elif not name.startswith("mtp."):
            outer = {
                "embedding.word_embeddings.weight": f"model.{'embeddings' if hybrid else 'embed_tokens'}.weight",
                "decoder.final_layernorm.weight": "model.norm.weight",
                "decoder.final_norm.weight": "model.norm_f.weight",
                "output_layer.weight": "lm_head.weight",
            }
            converted[outer[name]] = tensor
    return converted


def layer_to_transformers(tensors, model):
    """The same for one layer, with names relative to it."""
    converted = {theirs: piece for name, tensor in tensors.items() for theirs, piece in _pieces(name, tensor, model)}
    if model.hybrid_layer_pattern is None:
        return converted
    return {_hybrid_name(name): tensor for name, tensor in converted.items()}


def _pieces(name, tensor, model):
    if name.startswith("self_attention.linear_qkv."):
        # Megatron-Core stores one group after another: its query heads, then its key, then its value.
        groups = tensor.view(model.num_query_groups, -1, model.kv_channels, *tensor.shape[1:])
        parts = list(groups.split([groups.shape[1] - 2, 1, 1], dim=1))
        if model.attention_output_gate:  # The gates follow the group's queries. Transformers has each after its own.
            parts[0] = torch.stack(parts[0].chunk(2, dim=1), dim=2).flatten(1, 2)
        ending = name.rpartition(".")[2]
        return [
            (f"self_attn.{kind}_proj.{ending}", part.flatten(0, 2)) for kind, part in zip("qkv", parts, strict=True)
        ]
    if name == "self_attention.in_proj.weight":
        return _delta_net_projections(tensor, model)
    if model.moe_shared_expert_gate and name.startswith("mlp.shared_experts."):
        if name.endswith("gate_weight"):
            return [("mlp.shared_expert_gate.weight", tensor)]
        pieces = _pieces(name.replace("shared_experts.", ""), tensor, model)
        return [(theirs.replace("mlp.", "mlp.shared_expert."), piece) for theirs, piece in pieces]
    if model.softmax_type == "learnable" and name.startswith("mlp."):
        return [_gpt_oss_mlp(name, tensor)]
    if name == "mlp.experts.linear_fc1.weight":
        return [("mlp.experts.gate_up_proj" if model.gated_linear_unit else "mlp.experts.up_proj", tensor)]
    if name.endswith("linear_fc1.weight"):
        kinds = ["gate_proj", "up_proj"] if model.gated_linear_unit else ["up_proj"]
        parts = tensor.chunk(len(kinds))
        return [(name.replace("linear_fc1", kind), part) for kind, part in zip(kinds, parts, strict=True)]
    for ours, theirs in (_RENAMES if model.multi_latent_attention else _RENAMES | _GROUPED_QUERY_RENAMES).items():
        if name.startswith(ours):
            return [(theirs + name.removeprefix(ours), tensor)]
    return [(name, tensor)]


def _delta_net_projections(tensor, model):
    """Megatron-Core has all queries, then all keys, and so on. Transformers has all of a key head's rows together."""
    heads = model.linear_num_value_heads
    keys, values = model.linear_num_key_heads * model.linear_key_head_dim, heads * model.linear_value_head_dim
    parts = [
        part.unflatten(0, (model.linear_num_key_heads, -1))
        for part in tensor.split([keys, keys, values, values, heads, heads])
    ]
    return [
        ("linear_attn.in_proj_qkvz.weight", torch.cat(parts[:4], 1).flatten(0, 1)),
        ("linear_attn.in_proj_ba.weight", torch.cat(parts[4:], 1).flatten(0, 1)),
    ]


def weights_to_transformers(weights, model):
    """Weights differ in one more way than gradients: the delta net's output norm is not centred on zero there."""
    converted = to_transformers(weights, model)
    return {name: tensor + 1 if "linear_attn.norm." in name else tensor for name, tensor in converted.items()}


def _gpt_oss_mlp(name, tensor):
    """GPT-OSS interleaves the gate's and the linear half's outputs, and stores its experts as [inputs, outputs]."""
    if name.startswith("mlp.router."):
        return name, tensor
    if "fc1" in name:
        tensor = torch.stack(tensor.chunk(2, dim=1), dim=2).flatten(1, 2)
    theirs = "mlp.experts.gate_up_proj" if "fc1" in name else "mlp.experts.down_proj"
    return (f"{theirs}_bias", tensor) if name.endswith("bias") else (theirs, tensor.mT)


def _hybrid_name(name):
    module, rest = name.split(".", 1)
    return f"{'norm' if module.endswith('norm') else 'mixer'}.{rest}"
