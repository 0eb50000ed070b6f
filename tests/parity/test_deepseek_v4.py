"""DeepSeek-V4 is Transformers' model to 1e-4 in FP32.

Transformers has neither its multi-token prediction nor its indexer's loss. Their references are the formulas of
DeepSeek's reports, written here around Transformers' layers.
"""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import tiny
from support.kernels import assert_close
from support.same_weights import set_weights, train_one_step
from support.transformers_models import transformers_model
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as modeling

from perf_recipes.config import parameter_count
from perf_recipes.deepseek.v4 import deepseek_v4_flash

TOLERANCE = 1e-4
# Within a layer, in this order.
RENAMES = {
    "inner_layer.": "",
    "self_attention.": "self_attn.",
    "core_attention.": "",
    "indexer.compressor.": "indexer.",
    "indexer.": "compressor.indexer.",
    "linear_q_down_proj": "q_a_proj",
    "q_layernorm": "q_a_norm",
    "linear_q_up_proj": "q_b_proj",
    "linear_wq_b": "q_b_proj",
    "linear_kv_proj": "kv_proj",
    "linear_wkv": "kv_proj",
    "linear_wgate": "gate_proj",
    "kv_layernorm": "kv_norm",
    ".norm.": ".kv_norm.",
    ".ape": ".position_bias",
    "linear_weights_proj": "scorer.weights_proj",
    "linear_o_group_proj": "o_a_proj.weight",
    "linear_proj": "o_b_proj",
    "attn_sink": "sinks",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "router": "gate",
    "expert_bias": "e_score_correction_bias",
    ".experts.linear_fc1.weight": ".experts.gate_up_proj",
    ".experts.linear_fc2.weight": ".experts.down_proj",
    "linear_fc2": "down_proj",
    "mapping_proj.weight": "fn",
    "hyper_connection.bias": "hyper_connection.base",
}
ENDS = {
    "embedding.word_embeddings.weight": "model.embed_tokens.weight",
    "decoder.final_norm.weight": "model.norm.weight",
    "output_layer.weight": "lm_head.weight",
    **{f"decoder.hc_head_{name}": f"model.hc_head.hc_{name}" for name in ("fn", "base", "scale")},
}


def pairs_renamed(tensors, prefix):
    """Two of our layers are one of theirs."""
    found = {}
    for ours, tensor in tensors.items():
        if not (layer := re.fullmatch(rf"{prefix}layers\.(\d+)\.(.*)", ours)):
            continue
        (pair, is_moe), name = divmod(int(layer[1]), 2), layer[2]
        for old, new in RENAMES.items():
            name = name.replace(old, new)
        name = f"layers.{pair}." + name.replace("hyper_connection", "ffn_hc" if is_moe else "attn_hc")
        if name.endswith("alpha_pre"):
            scales = [tensors[ours.replace("_pre", ending)] for ending in ("_pre", "_post", "_res")]
            found[name.replace("alpha_pre", "scale")] = torch.cat(scales)
        elif "linear_fc1" in name:
            halves = zip(("gate_proj", "up_proj"), tensor.chunk(2), strict=True)
            found |= {name.replace("linear_fc1", kind): half for kind, half in halves}
        elif "alpha_" not in name:
            found[name] = tensor
    return found


def renamed(tensors):
    layers = {f"model.{name}": tensor for name, tensor in pairs_renamed(tensors, r"decoder\.").items()}
    return layers | {theirs: tensors[ours] for ours, theirs in ENDS.items()}


@torch.no_grad()
def with_unlike_streams(started):
    """Streams that are nearly alike hide a mistake in their mixing, and leave its gradients as mostly rounding."""
    set_weights(started)
    for name, weight in started.model[0].named_parameters():
        if re.search(r"hyper_connection\.(bias|alpha)|hc_head_(base|scale)", name):
            weight.mul_(20)
    started.optimizer.reload_model_params()


def step(**changes):
    cfg = tiny.deepseek_v4()
    cfg.model.update(**{"moe_aux_loss_coeff": 0.0, "mtp_num_layers": 0, "dsa_indexer_loss_coeff": 0.0} | changes)
    cfg.train.update(global_batch_size=4, micro_batch_size=2)
    cfg.optimizer.clip_grad = 1e9
    weights, *rest = train_one_step(cfg, "cpu", with_unlike_streams)
    reference = transformers_model(cfg, attn_implementation="eager", experts_implementation="eager")
    reference.load_state_dict(renamed(weights))
    return reference, weights, *rest


def assert_same_gradients(ours, module, *, indexer_learns=False):
    theirs = {name: weight.grad for name, weight in module.named_parameters()}
    assert ours.keys() == theirs.keys()
    for name, gradient in theirs.items():
        if "indexer" in name and not indexer_learns:
            assert gradient is None and not ours[name].any(), name
        else:
            assert gradient.any(), name
            assert_close(ours[name], gradient, TOLERANCE, name)


@pytest.mark.parametrize("limit", [10.0, 0.3], ids=["as published", "where the clamp bites"])
def test_logits_loss_and_gradients(limit):
    reference, _, tokens, labels, logits, record, gradients = step(activation_func_clamp_value=limit, seq_length=270)
    expected = reference(tokens).logits
    loss = F.cross_entropy(expected.mT, labels)
    loss.backward()
    assert_close(logits, expected, TOLERANCE, "logits")
    assert record.loss == pytest.approx(loss.item(), rel=1e-5)
    assert_same_gradients(renamed(gradients), reference)


@pytest.mark.parametrize("per_token", [False, True])
def test_the_indexer_learns_what_attention_looks_at(per_token):
    """The KL divergence from the heads' summed attention to the softmax of its scores, both over the chosen keys."""
    reference, _, tokens, labels, _, record, gradients = step(
        dsa_indexer_loss_coeff=0.5, calculate_per_token_loss=per_token
    )
    attention, seen = reference.model.layers[1].self_attn, {}
    indexer = attention.compressor.indexer
    indexer.register_forward_pre_hook(lambda _, inputs: (inputs[0].detach(), inputs[1].detach(), *inputs[2:]))
    indexer.scorer.register_forward_hook(lambda _, inputs, scores: seen.update(scores=scores))
    attention.register_forward_hook(lambda _, inputs, outputs: seen.update(probabilities=outputs[1].detach()))
    loss = F.cross_entropy(reference(tokens).logits.mT, labels)

    target = seen["probabilities"][..., tokens.shape[1] :].sum(1)
    chosen, target = target > 0, F.normalize(target, p=1, dim=-1)
    predicted = seen["scores"].masked_fill(~chosen, -1e9).log_softmax(-1)
    divergence = 0.5 * (torch.xlogy(target, target) - target * predicted).sum(-1).mean()
    (loss + divergence).backward()
    assert record.other_losses["indexer loss"] == pytest.approx(divergence.item(), rel=TOLERANCE)
    assert_same_gradients(renamed(gradients), reference, indexer_learns=True)


class PlainMtpLayer(torch.nn.Module):
    """Adds the next token's embedding to every stream, and runs one more pair of window attention and MoE."""

    def __init__(self, reference):
        super().__init__()
        config = copy.deepcopy(reference.config)
        config.mlp_layer_types[0], width = "moe", config.hidden_size
        self.enorm, self.hnorm, self.final_layernorm = (torch.nn.RMSNorm(width, 1e-6) for _ in range(3))
        self.e_proj, self.h_proj = (torch.nn.Linear(width, width, bias=False) for _ in range(2))
        self.layers = torch.nn.ModuleList([modeling.DeepseekV4DecoderLayer(config, 0)])
        self.hc_head, self.window = modeling.DeepseekV4HyperHead(config), config.sliding_window

    @staticmethod
    def renamed(tensors):
        own = {name.removeprefix("mtp.layers.0."): one for name, one in tensors.items() if name.startswith("mtp.")}
        ends = {name.replace("hc_head_", "hc_head.hc_"): one for name, one in own.items() if "model_layer" not in name}
        return ends | pairs_renamed(own, r"mtp_model_layer\.")

    def forward(self, streams, embedded, rotary):
        streams = self.h_proj(self.hnorm(streams)) + self.e_proj(self.enorm(embedded))[:, :, None]
        positions = torch.arange(streams.shape[1])
        distance = positions[:, None] - positions
        mask = torch.where((distance >= 0) & (distance < self.window), 0.0, -torch.inf)[None, None]
        angles = {"main": rotary(embedded, position_ids=positions[None], layer_type="main")}
        streams = self.layers[0](streams, attention_mask={"sliding_attention": mask}, position_embeddings=angles)
        return self.final_layernorm(self.hc_head(streams))


def test_multi_token_prediction():
    reference, weights, tokens, labels, _, record, gradients = step(mtp_num_layers=1)
    layer, seen = PlainMtpLayer(reference), []
    layer.load_state_dict(layer.renamed(weights))
    reference.model.hc_head.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    loss = F.cross_entropy(reference(tokens).logits.mT, labels)
    hidden = layer(seen[0][:, :-1], reference.model.embed_tokens(tokens[:, 1:]), reference.model.rotary_emb)
    ahead = F.cross_entropy(reference.lm_head(hidden).mT, labels[:, 1:])
    (loss + 0.1 * ahead).backward()
    assert record.other_losses["mtp_1 loss"] == pytest.approx(ahead.item(), rel=1e-5)
    assert_same_gradients(renamed(gradients), reference)
    assert_same_gradients(layer.renamed(gradients), layer)


def test_flash_has_the_parameters_of_transformers_default_config():
    cfg = deepseek_v4_flash()
    cfg.model.mtp_num_layers = 0
    published = transformers.DeepseekV4Config(compress_ratios=[0, 0, *[4, 128] * 20, 4])
    with torch.device("meta"):
        assert parameter_count(cfg) == transformers.AutoModelForCausalLM.from_config(published).num_parameters()
