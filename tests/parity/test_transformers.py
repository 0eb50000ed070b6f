"""With the same weights, the product's models are Hugging Face Transformers' models, to 1e-4 in FP32.

Transformers leaves multi-token prediction out, so its reference is the formula of the DeepSeek-V3 report, written
here around copies of Transformers' layers.
"""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import tiny
from support.kernels import assert_close
from support.same_weights import train_one_step
from support.transformers_models import transformers_model
from support.transformers_weights import layer_to_transformers, to_transformers, weights_to_transformers

from perf_recipes.config import parameter_count
from perf_recipes.qwen.common import qwen3_next_80b_a3b

TOLERANCE = 1e-4
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.device)])

# Two experts from each chosen group, as in DeepSeek-V3: Transformers scores a group by its best two.
DEEPSEEK = {"num_moe_experts": 16, "moe_router_num_groups": 4, "moe_router_group_topk": 2, "moe_router_topk": 4}
# Enough rotary frequencies that YaRN keeps some, scales some and blends the rest.
DEEPSEEK |= {"qk_pos_emb_head_dim": 16}
MODELS = {
    "llama": (tiny.llama, {}),
    "llama with tied embeddings": (tiny.llama, {"share_embeddings_and_output_weights": True}),
    "deepseek": (tiny.deepseek, DEEPSEEK),
    "kimi": (tiny.kimi, {"qk_pos_emb_head_dim": 16, "moe_grouped_gemm": True}),  # the layout that is converted here
    "nemotron-h": (tiny.hybrid, {"moe_latent_size": None, "calculate_per_token_loss": False}),
    "nemotron-h with latent moe": (tiny.hybrid, {}),
    "qwen3": (tiny.qwen, {}),
    "qwen3-next": (tiny.qwen_next, {"kv_channels": 16}),
    "qwen2": (tiny.llama, {"add_qkv_bias": True, "window_size": [19, 0], "window_attn_skip_freq": [0, 0, 1, 1]}),
    "mistral": (tiny.llama, {"window_size": [19, 0]}),
    "mixtral": (tiny.qwen, {"qk_layernorm": False}),
    "gpt-oss": (tiny.gpt_oss, {"kv_channels": 64}),  # the real head size, which decides what YaRN scales
    "gpt-oss where the clamp bites": (tiny.gpt_oss, {"kv_channels": 64, "activation_func_clamp_value": 0.5}),
}


def config(name, **changes):
    family, settings = MODELS[name]
    cfg = family()
    cfg.model.update(**settings, **changes, moe_aux_loss_coeff=0.0, seq_length=150)  # over a chunk of the scan
    cfg.train.update(global_batch_size=4, micro_batch_size=2)
    cfg.optimizer.clip_grad = 1e9
    return cfg


def twin(cfg, weights):
    model = transformers_model(cfg, attn_implementation="eager", experts_implementation="eager")
    converted = weights_to_transformers(weights, cfg.model)
    if cfg.model.share_embeddings_and_output_weights:
        converted["lm_head.weight"] = converted["model.embed_tokens.weight"]
    model.load_state_dict(converted)
    return model


def assert_same_gradients(ours, module):
    theirs = {name: weight.grad for name, weight in module.named_parameters()}
    assert ours.keys() == theirs.keys()
    for name, gradient in theirs.items():
        assert gradient.any(), name
        assert_close(ours[name], gradient, TOLERANCE, name)


@DEVICES
@pytest.mark.parametrize("name", MODELS)
def test_logits_loss_and_gradients(name, device):
    cfg = config(name, mtp_num_layers=0)
    weights, tokens, labels, logits, record, gradients = train_one_step(cfg, device)
    reference = twin(cfg, weights)
    expected = reference(tokens).logits
    loss = F.cross_entropy(expected.mT, labels)
    loss.backward()

    assert_close(logits, expected, TOLERANCE, "logits")
    assert record.loss == pytest.approx(loss.item(), rel=1e-5)
    assert_same_gradients(to_transformers(gradients, cfg.model), reference)


def test_qwen3_next_has_the_parameters_of_transformers_default_config():
    cfg = qwen3_next_80b_a3b()
    cfg.model.mtp_num_layers = 0
    with torch.device("meta"):
        published = transformers.AutoModelForCausalLM.from_config(transformers.Qwen3NextConfig())
    assert parameter_count(cfg) == published.num_parameters()


def within(prefix, tensors):
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


class PlainMtpLayer(torch.nn.Module):
    """Joins each position's hidden state with the next token's embedding, and runs more decoder layers."""

    def __init__(self, cfg, reference, weights):
        super().__init__()
        self.model, self.rotary = cfg.model, getattr(reference.model, "rotary_emb", None)
        width, eps = cfg.model.hidden_size, cfg.model.layernorm_epsilon
        norm = type(reference.model.norm) if cfg.model.layernorm_zero_centered_gamma else torch.nn.RMSNorm
        self.enorm, self.hnorm, self.final_layernorm = (norm(width, eps) for _ in range(3))
        self.eh_proj = torch.nn.Linear(2 * width, width, bias=False)
        pattern = cfg.model.hybrid_layer_pattern
        like = [pattern.index(symbol) for symbol in cfg.model.mtp_hybrid_override_pattern] if pattern else [-1]
        self.layers = torch.nn.ModuleList(copy.deepcopy(reference.model.layers[index]) for index in like)
        self.load_state_dict(self.renamed(weights))

    def renamed(self, tensors):
        result = {name: tensor for name, tensor in tensors.items() if not name.startswith("mtp_model_layer.")}
        for index in range(len(self.layers)):
            prefix = f"mtp_model_layer.layers.{index}." if self.model.hybrid_layer_pattern else "mtp_model_layer."
            for name, tensor in layer_to_transformers(within(prefix, tensors), self.model).items():
                result[f"layers.{index}.{name}"] = tensor
        return result

    def forward(self, hidden, embedded):
        hidden = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(hidden)], dim=-1))
        length = hidden.shape[1]
        inputs = {"attention_mask": torch.full((1, 1, length, length), -torch.inf).triu(1)}
        if self.rotary:
            inputs["position_embeddings"] = self.rotary(hidden, torch.arange(length)[None])
        for layer in self.layers:
            hidden = layer(hidden, **inputs)
        return self.final_layernorm(hidden)


@DEVICES
@pytest.mark.parametrize(
    ("name", "depths", "repeated"),
    [("deepseek", 1, False), ("qwen3-next", 1, False), ("deepseek", 2, False), ("nemotron-h with latent moe", 2, True)],
)
def test_multi_token_prediction(name, depths, repeated, device):
    cfg = config(name, mtp_num_layers=depths, mtp_use_repeated_layer=repeated)
    weights, tokens, labels, _, record, gradients = train_one_step(cfg, device)
    reference = twin(cfg, weights)
    prefixes = [f"mtp.layers.{index}." for index in range(1 if repeated else depths)]
    layers = [PlainMtpLayer(cfg, reference, within(prefix, weights)) for prefix in prefixes]

    hidden = reference.model(tokens).last_hidden_state
    total = F.cross_entropy(reference.lm_head(hidden).mT, labels)
    for depth in range(1, depths + 1):
        layer = layers[0 if repeated else depth - 1]
        hidden = layer(hidden[:, :-1], reference.get_input_embeddings()(tokens[:, depth:]))
        loss = F.cross_entropy(reference.lm_head(hidden).mT, labels[:, depth:])
        assert record.other_losses[f"mtp_{depth} loss"] == pytest.approx(loss.item(), rel=1e-5)
        total = total + loss * cfg.model.mtp_loss_scaling_factor / depths
    total.backward()

    assert_same_gradients(to_transformers(gradients, cfg.model), reference)
    for prefix, layer in zip(prefixes, layers, strict=True):
        assert_same_gradients(layer.renamed(within(prefix, gradients)), layer)
