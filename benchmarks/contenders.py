"""What `train_speed.py` compares. Each contender is a context manager that gives a function for one whole step."""

import contextlib
import copy
import functools
import importlib
import itertools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec

from perf_recipes.config import ConfigContainer
from perf_recipes.runtime.backends.portable.backend import PortableBackend
from perf_recipes.runtime.backends.portable.matmul import widened
from perf_recipes.runtime.data import open_samples
from perf_recipes.runtime.patches import kernels
from perf_recipes.runtime.patches.patch import Patch, applied
from perf_recipes.runtime.ranks import Ranks
from perf_recipes.runtime.trainer import training

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # the peer is the model that the parity tests prove equal
from support.transformers_models import transformers_model

for _family in ("llama", "deepseek_v3", "nemotron_h"):  # or their code would count as Transformers' training memory
    importlib.import_module(f"transformers.models.{_family}.modeling_{_family}")

type Step = Callable[[], float]
type Contender = Callable[[ConfigContainer, torch.device], contextlib.AbstractContextManager[Step]]

OURS = "perf-recipes"


def contenders(cfg: ConfigContainer) -> dict[str, Contender]:
    """Ours, then every peer. Which Transformers settings are fastest depends on the machine, so they all run."""
    found: dict[str, Contender] = {OURS: _ours}
    # With values narrower than keys, SDPA may leave its fused kernel and lose to the eager code.
    attentions = ["sdpa", "eager"] if cfg.model.multi_latent_attention else ["sdpa"]
    for attention, experts in itertools.product(attentions, ["grouped_mm", "eager"]):
        if cfg.model.num_moe_experts:
            found[f"Transformers ({attention} attention, {experts} experts)"] = functools.partial(
                _transformers, attn_implementation=attention, experts_implementation=experts
            )
        else:
            found[f"Transformers ({attention})"] = functools.partial(_transformers, attn_implementation=attention)
    # Its Mamba layers need mamba_ssm, and its own attention kernel does not take latent attention's arguments.
    if cfg.model.hybrid_layer_pattern is None and not cfg.model.multi_latent_attention:
        found["Megatron-Core (local specs)"] = _stock_megatron
    return found


@contextlib.contextmanager
def _ours(cfg: ConfigContainer, device: torch.device) -> Iterator[Step]:
    with training(cfg, PortableBackend(cfg, Ranks(), device)) as trainer:
        yield lambda: trainer.step().loss


class _StockBackend(PortableBackend):
    """Megatron-Core's own kernels in our loop, with our fused Adam and gradient clipping."""

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        restore = []
        for patch in kernels.PATCHES:
            original = getattr(*patch.locate())
            restore.append(Patch(patch.target, lambda _, original=original: original, "back to stock"))
        with super().active(), applied(restore):
            yield

    def gpt_specs(self, config: Any, vp_stage: int | None) -> tuple[Any, Any]:
        return get_gpt_decoder_block_spec(config, use_transformer_engine=False, vp_stage=vp_stage), None


@contextlib.contextmanager
def _stock_megatron(cfg: ConfigContainer, device: torch.device) -> Iterator[Step]:
    cfg = copy.deepcopy(cfg)
    cfg.model.update(bias_activation_fusion=device.type == "cuda", cross_entropy_loss_fusion=device.type == "cuda")
    with training(cfg, _StockBackend(cfg, Ranks(), device)) as trainer:
        yield lambda: trainer.step().loss


@contextlib.contextmanager
def _transformers(cfg: ConfigContainer, device: torch.device, **implementations: str) -> Iterator[Step]:
    """A lean loop with the same update as ours: clipping, then fused AdamW on FP32 weights."""
    with device:
        model = transformers_model(cfg, **implementations)
    masters = list(model.parameters())
    if cfg.mixed_precision.bf16:
        masters = [weight.detach().clone() for weight in masters]
        model.bfloat16()
    weights = list(model.parameters())
    optimizer = torch.optim.AdamW(masters, lr=cfg.optimizer.lr, weight_decay=0.1, fused=True)
    samples, numbers = open_samples(cfg), itertools.count()

    def step() -> float:
        ids = torch.stack([torch.from_numpy(samples[next(numbers)]) for _ in range(cfg.train.global_batch_size)])
        microbatches, losses = ids.to(device).split(cfg.train.micro_batch_size), []
        for rows in microbatches:
            labels = rows[:, 1:].contiguous()
            loss = model(rows[:, :-1], labels=labels, shift_labels=labels).loss / len(microbatches)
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


def matmul_flops(device: torch.device) -> int:
    """The work in one step of :func:`matmul`."""
    return 2 * _matmul_side(device) ** 3 * _MATMUL_REPEATS


@contextlib.contextmanager
def matmul(cfg: ConfigContainer, device: torch.device) -> Iterator[Step]:
    """Nothing but large square products: the speed that no training step can pass."""
    side, dtype = _matmul_side(device), torch.bfloat16 if cfg.mixed_precision.bf16 else torch.float32
    left, right, out = (widened(torch.randn(side, side, dtype=dtype, device=device)) for _ in range(3))

    def step() -> float:
        for _ in range(_MATMUL_REPEATS):
            torch.mm(left, right, out=out)
        return out[0, 0].item()

    yield step


_MATMUL_REPEATS = 20


def _matmul_side(device: torch.device) -> int:
    return 8192 if device.type == "cuda" else 1024
