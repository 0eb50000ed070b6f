"""How a stand-in takes a library's place."""

import functools
import importlib.machinery
import importlib.metadata
import sys
import types
from collections.abc import Callable
from typing import Any

from perf_recipes.rehearsal.ledger import LEDGER

VERSIONS = {
    "causal-conv1d": "1.6.1",
    "deep-ep": "1.2.1",
    "fla-core": "0.5.1",
    "mamba-ssm": "2.3.1",
    "nvidia-cudnn-frontend": "1.35.1",
}
"""The releases that the stand-ins pose as. Libraries choose their code paths by these."""


def counted(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with each call entered in the ledger under `name`."""

    @functools.wraps(function)
    def kernel(*args: Any, **kwargs: Any) -> Any:
        LEDGER.used(name, args, kwargs)
        return function(*args, **kwargs)

    return kernel


def absent(name: str) -> Callable[..., Any]:
    """A kernel that may be imported, and fails when it is called."""

    def kernel(*args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(f"The rehearsal cannot simulate {name}, so this config is not verified.")

    return kernel


def in_place(*args: Any, **kwargs: Any) -> None:
    """Stands for a kernel that only writes to tensors that its caller allocated."""


def require(condition: object, message: str) -> None:
    """A check that the real kernel makes."""
    if not condition:
        raise RuntimeError(message)


def provide(name: str, kernels: dict[str, Callable[..., Any]] | None = None, **attributes: Any) -> types.ModuleType:
    """Make `name` importable, with `kernels` that are counted and other `attributes` that are not."""
    module = sys.modules[name] = types.ModuleType(name)
    module.__spec__ = importlib.machinery.ModuleSpec(name, None, is_package=True)
    module.__path__ = []
    library = name.partition(".")[0]
    vars(module).update({key: counted(f"{library}.{key}", kernel) for key, kernel in (kernels or {}).items()})
    vars(module).update(attributes)
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)
    return module


def pose_versions() -> None:
    """Report the stand-ins as installed, and FlashAttention, which has none, as absent."""
    real = importlib.metadata.distribution

    def distribution(name: str) -> Any:
        plain = name.lower().replace("_", "-")
        if plain.startswith("flash-attn"):
            raise importlib.metadata.PackageNotFoundError(name)
        return types.SimpleNamespace(version=VERSIONS[plain]) if plain in VERSIONS else real(name)

    vars(importlib.metadata).update(distribution=distribution)
