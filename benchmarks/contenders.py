"""What `train_speed.py` compares. Each contender is a context manager that gives a function for one whole step."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from peers import Step, peer_models, peer_steps

from perf_recipes.config import ConfigContainer
from perf_recipes.runtime.backends.portable.backend import PortableBackend
from perf_recipes.runtime.backends.portable.matmul import product, widened
from perf_recipes.runtime.patches import kernels
from perf_recipes.runtime.patches.patch import Patch, applied
from perf_recipes.runtime.ranks import Ranks
from perf_recipes.runtime.trainer import training

type Contender = Callable[[ConfigContainer, torch.device], contextlib.AbstractContextManager[Step]]

OURS = "perf-recipes"


def contenders(cfg: ConfigContainer, *, compiled: bool) -> dict[str, Contender]:
    """Ours, then every peer. Which of a peer's settings are fastest depends on the machine, so they all run."""
    found: dict[str, Contender] = {OURS: _ours}
    for name, (build, settings) in peer_models(cfg).items():
        found[name] = functools.partial(peer_steps, build=functools.partial(build, **settings), compiled=False)
        if compiled and settings.get("experts_implementation") != "eager":
            found[f"{name}, compiled"] = functools.partial(found[name], compiled=True)
    # Its Mamba and delta net layers need other libraries, and its attention kernel does not take latent attention.
    if not (cfg.model.hybrid_layer_pattern or cfg.model.linear_attention_freq or cfg.model.multi_latent_attention):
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


def matmul_flops(device: torch.device) -> int:
    """The work in one step of :func:`matmul`."""
    return 2 * _matmul_side(device) ** 3 * _MATMUL_REPEATS


@contextlib.contextmanager
def matmul(cfg: ConfigContainer, device: torch.device) -> Iterator[Step]:
    """Nothing but large square products: the speed that no training step can pass."""
    side, dtype = _matmul_side(device), torch.bfloat16 if cfg.mixed_precision.bf16 else torch.float32
    left, right = (widened(torch.randn(side, side, dtype=dtype, device=device)) for _ in range(2))

    def step() -> float:
        for _ in range(_MATMUL_REPEATS):
            out = product(left, right.T, left.dtype)  # by the fastest library, as ours are
        return out[0, 0].item()

    yield step


_MATMUL_REPEATS = 20


def _matmul_side(device: torch.device) -> int:
    return 8192 if device.type == "cuda" else 1024
