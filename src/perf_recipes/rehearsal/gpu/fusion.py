"""`torch.compile`. The function runs as written, but a fused kernel never stores its intermediate tensors."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from perf_recipes.rehearsal.ledger import LEDGER


def _compile(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    if function is None:
        return _compile

    @functools.wraps(function)
    def fused(*args: Any, **kwargs: Any) -> Any:
        with LEDGER.in_one_kernel():
            return function(*args, **kwargs)

    return fused


def install() -> None:
    """Replace the compiler, before the libraries decorate their functions with it."""
    vars(torch).update(compile=_compile)
    vars(torch.jit).setdefault("script", _compile)  # Gone from torch 2.16; an older image's engine still imports it.
