"""Fuse chains of elementwise operations where that pays: on CUDA, and on a CPU if the tensors are large."""

import contextlib
import functools
import importlib.util
import os
import shutil
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Concatenate

import torch
from torch import Tensor

from perf_recipes.config import ConfigContainer

type Kernel[**P, R] = Callable[Concatenate[Tensor, P], R]

_WORTH_COMPILING = 2**19
"""Numbers in a microbatch's hidden state. Compiling for a CPU takes longer than a smaller model's whole run."""
_on_cpu = False


@functools.cache
def can_compile() -> bool:
    """Triton builds its launchers with the host's C compiler, which slim containers lack."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return bool(compiler) and importlib.util.find_spec("triton") is not None


def _can_compile_for_cpu() -> bool:
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    return has_headers and shutil.which(os.environ.get("CXX", "g++")) is not None


@contextlib.contextmanager
def compiling(cfg: ConfigContainer, device: torch.device) -> Iterator[None]:
    """Decide for a run whether `fused` functions are compiled, and the small ones that Megatron-Core wraps itself."""
    global _on_cpu
    size = cfg.train.micro_batch_size * cfg.model.seq_length * cfg.model.hidden_size
    _on_cpu = device.type == "cpu" and size >= _WORTH_COMPILING and _can_compile_for_cpu()
    compiles = _on_cpu or (device.type == "cuda" and can_compile())
    try:
        with contextlib.nullcontext() if compiles else torch.compiler.set_stance("force_eager"):
            yield
    finally:
        _on_cpu = False


def fused[**P, R](function: Kernel[P, R]) -> Kernel[P, R]:
    """Run ``function`` under ``torch.compile`` on a GPU, and on a CPU where `compiling` has chosen to."""
    return _compiled_where(function, lambda first: can_compile() if first.is_cuda else first.is_cpu and _on_cpu)


def fused_on_cuda[**P, R](function: Kernel[P, R]) -> Kernel[P, R]:
    """For one that sums over positions, which the CPU's compiler does more slowly than PyTorch's own kernels."""
    return _compiled_where(function, lambda first: first.is_cuda and can_compile())


def _compiled_where[**P, R](function: Kernel[P, R], pays: Callable[[Tensor], bool]) -> Kernel[P, R]:
    compiled = functools.cache(lambda: torch.compile(function))

    def call(first: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> R:
        chosen = compiled() if not torch.compiler.is_compiling() and pays(first) else function
        return chosen(first, *args, **kwargs)

    return functools.update_wrapper(call, function)
