"""Other libraries' models of the same architectures, and a lean loop that trains them."""

import contextlib
import importlib
import importlib.util
import itertools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from perf_recipes.config import ConfigContainer, padded_vocab_size, parameter_count
from perf_recipes.runtime.data import open_samples

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # the peer is the model that the parity tests prove equal
from support.transformers_models import transformers_model

# Imported now, or their code would count as training memory.
for _family in ("llama", "deepseek_v3", "nemotron_h", "qwen3_moe", "qwen3_next", "gpt_oss"):
    importlib.import_module(f"transformers.models.{_family}.modeling_{_family}")
_HAS_TORCHTITAN = importlib.util.find_spec("torchtitan") is not None
if _HAS_TORCHTITAN:
    from torchtitan.config.job_config import Compile
    from torchtitan.models import llama3, qwen3
    from torchtitan.models.llama4.infra.parallelize import apply_compile
    from torchtitan.models.moe import MoEArgs

type Step = Callable[[], float]


class Peer(NamedTuple):
    model: nn.Module
    layers: list[nn.Module]
    loss: Callable[[Tensor, Tensor], Tensor]
    """Of tokens and their labels."""
    compile: Callable[[], None] | None = None
    """The library's own way, where that is not layer by layer."""


def peer_models(cfg: ConfigContainer) -> dict[str, tuple[Callable[..., Peer], dict[str, str]]]:
    """By name, what builds each peer's model, and with which settings."""
    model, found = cfg.model, {}
    # With values narrower than keys, SDPA may leave its fused kernel and lose to the eager code. It has no sinks.
    attentions = ["sdpa"] * (model.softmax_type == "vanilla")
    attentions += ["eager"] * (model.multi_latent_attention or not attentions)
    for attention, experts in itertools.product(attentions, ["grouped_mm", "eager"]):
        settings = {"attn_implementation": attention}
        settings |= {"experts_implementation": experts} if model.num_moe_experts else {}
        name = f"{attention} attention" + (f", {experts} experts" if model.num_moe_experts else "")
        found[f"Transformers ({name})"] = _transformers, settings
    # It has no Mamba layers, and its router calls a histogram of integers, which a CPU does not have.
    if _HAS_TORCHTITAN and model.hybrid_layer_pattern is None and not model.num_moe_experts:
        found["torchtitan"] = _torchtitan, {}
    return found


def _transformers(cfg: ConfigContainer, **implementations: str) -> Peer:
    model = transformers_model(cfg, **implementations)
    return Peer(model, list(model.base_model.layers), lambda x, y: model(x, labels=y, shift_labels=y).loss)


def _torchtitan(cfg: ConfigContainer) -> Peer:
    shape = cfg.model
    arguments = llama3.TransformerModelArgs(
        dim=shape.hidden_size,
        n_layers=shape.num_layers,
        n_heads=shape.num_attention_heads,
        n_kv_heads=shape.num_query_groups,
        multiple_of=shape.ffn_hidden_size,  # to which it rounds up 8/3 of the hidden size
        vocab_size=padded_vocab_size(cfg),
        max_seq_len=shape.seq_length,
    )
    return _initialized(llama3.Transformer(arguments))


def torchtitan_qwen3(cfg: ConfigContainer) -> Peer:
    """Its MoE model. On a CPU the experts are a loop and the router counts in floats, so it is not to be timed."""
    shape, on_gpu = cfg.model, torch.get_default_device().type == "cuda"
    routing = {"score_func": "softmax", "route_norm": True, "score_before_experts": False}
    arguments = qwen3.Qwen3ModelArgs(
        dim=shape.hidden_size,
        n_layers=shape.num_layers,
        n_heads=shape.num_attention_heads,
        n_kv_heads=shape.num_query_groups,
        head_dim=shape.kv_channels,
        vocab_size=padded_vocab_size(cfg),
        max_seq_len=shape.seq_length,
        moe_enabled=True,
        moe_inter_dim=shape.moe_ffn_hidden_size,
        moe_args=MoEArgs(shape.num_moe_experts, 0, top_k=shape.moe_router_topk, use_grouped_mm=on_gpu, **routing),
    )
    if not on_gpu:
        histogram = torch.histc
        torch.histc = lambda numbers, **options: histogram(numbers.float(), **options).long()
    peer = _initialized(qwen3.Qwen3Model(arguments))
    return peer._replace(compile=lambda: apply_compile(peer.model, Compile(enable=True), ep_enabled=False))


def _initialized(model: nn.Module) -> Peer:
    with torch.no_grad():
        model.init_weights()

    def loss(tokens: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(model(tokens).flatten(0, 1).float(), labels.flatten())

    return Peer(model, list(model.layers.values()), loss)


def _compile(layers: list[nn.Module], device: torch.device) -> None:
    """Layer by layer, as torchtitan does. On a CPU the experts are a loop whose sizes change, so they stay outside."""
    for layer in layers:
        for name, module in layer.named_modules():
            if device.type == "cpu" and name.split(".")[-1] == "experts":
                module.forward = torch.compiler.disable(module.forward)
        layer.compile()


@contextlib.contextmanager
def peer_steps(cfg: ConfigContainer, device: torch.device, *, build: Any, compiled: bool) -> Iterator[Step]:
    """A lean loop with the same update as ours: clipping, then fused AdamW on FP32 weights."""
    with device:
        peer = build(cfg)
    masters = weights = list(peer.model.parameters())
    count = sum(weight.numel() for weight in weights)
    assert abs(count / parameter_count(cfg) - 1) < 1e-4, f"{count:,} parameters, and ours has {parameter_count(cfg):,}"
    if cfg.mixed_precision.bf16:
        masters = [weight.detach().clone() for weight in weights]
        for weight in weights:
            weight.data = weight.data.bfloat16()
    if compiled and peer.compile:
        peer.compile()
    elif compiled:
        _compile(peer.layers, device)
    optimizer = torch.optim.AdamW(masters, lr=cfg.optimizer.lr, weight_decay=0.1, fused=True)
    samples, numbers = open_samples(cfg), itertools.count()

    def step() -> float:
        ids = torch.stack([torch.from_numpy(samples[next(numbers)]) for _ in range(cfg.train.global_batch_size)])
        microbatches, losses = ids.to(device).split(cfg.train.micro_batch_size), []
        for rows in microbatches:
            loss = peer.loss(rows[:, :-1], rows[:, 1:].contiguous()) / len(microbatches)
            loss.backward()
            losses.append(loss.detach())
        if cfg.mixed_precision.bf16:
            for master, weight in zip(masters, weights, strict=True):
                master.grad, weight.grad = weight.grad.float(), None
        torch.nn.utils.clip_grad_norm_(masters, cfg.optimizer.clip_grad, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        if cfg.mixed_precision.bf16:
            with torch.no_grad():
                torch._foreach_copy_(weights, masters)
        return torch.stack(losses).sum().item()

    yield step
