"""Fuse chains of elementwise operations where that pays: on CUDA, and only there."""

import functools
import importlib.util
import os
import shutil
from collections.abc import Callable
from typing import Concatenate

import torch
from torch import Tensor


@functools.cache
def can_compile() -> bool:
    """Triton builds its launchers with the host's C compiler, which slim containers lack."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return bool(compiler) and importlib.util.find_spec("triton") is not None


def fused_on_cuda[**P, R](function: Callable[Concatenate[Tensor, P], R]) -> Callable[Concatenate[Tensor, P], R]:
    """Run ``function`` under ``torch.compile`` when its first argument is on a GPU.

    A GPU is bound by memory traffic between its matmuls. A CPU is not, and compiling for it takes longer than
    a whole proxy run.
    """
    compiled = functools.cache(lambda: torch.compile(function))

    def call(first: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> R:
        chosen = compiled() if first.is_cuda and can_compile() else function
        return chosen(first, *args, **kwargs)

    return functools.update_wrapper(call, function)
