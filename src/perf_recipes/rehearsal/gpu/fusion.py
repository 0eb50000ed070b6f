"""`torch.compile`. The function runs as written, but a fused kernel never stores its intermediate tensors."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from perf_recipes.rehearsal.gpu.memory import empty
from perf_recipes.rehearsal.ledger import LEDGER


@contextlib.contextmanager
def _keeping_inputs(args: tuple[Any, ...]) -> Iterator[None]:
    """A compiled backward pass redoes what was worked out in FP32 from BF16 inputs, and so keeps those instead."""
    narrow = [one for one in args if torch.is_tensor(one) and one.dtype is torch.bfloat16]
    autograd: Any = torch._C._autograd
    if not (narrow and torch.is_grad_enabled()) or autograd._top_saved_tensors_default_hooks(False):
        yield
        return

    def pack(tensor: torch.Tensor) -> tuple[torch.Size, Any]:
        sources = [one for one in narrow if one.numel() == tensor.numel()]
        return tensor.shape, sources if sources and tensor.dtype is torch.float32 else tensor.detach()

    def unpack(packed: tuple[torch.Size, Any]) -> Any:
        shape, kept = packed
        return empty([], torch.float32).expand(shape) if isinstance(kept, list) else kept

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield
    narrow.clear()  # Autograd keeps `pack`, which must not keep them.


def _compile(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    if function is None:
        return _compile

    @functools.wraps(function)
    def fused(*args: Any, **kwargs: Any) -> Any:
        with LEDGER.in_one_kernel(), _keeping_inputs(args):
            return function(*args, **kwargs)

    return fused


def install() -> None:
    """Replace the compiler, before the libraries decorate their functions with it."""
    vars(torch).update(compile=_compile)
    vars(torch.jit).setdefault("script", _compile)  # Gone from torch 2.16; an older image's engine still imports it.
