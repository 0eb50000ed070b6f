"""Triton launches. A Triton kernel cannot allocate, so leaving the launch out keeps every shape."""

from collections.abc import Callable
from typing import Any

from perf_recipes.rehearsal.ledger import LEDGER


def _launcher(kernel: Any, grid: Any) -> Callable[..., None]:
    while hasattr(kernel, "fn"):  # through autotuners and heuristics, to the function
        kernel = kernel.fn
    return lambda *args, **kwargs: LEDGER.used(f"triton.{kernel.__name__}", args, kwargs)


def install() -> None:
    """Replace `kernel[grid](...)`."""
    from triton.runtime.jit import KernelInterface

    KernelInterface.__getitem__ = _launcher
