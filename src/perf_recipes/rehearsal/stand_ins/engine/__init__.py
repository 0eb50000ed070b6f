"""Transformer Engine: its real Python layer, over a stand-in for its extension `transformer_engine_torch`."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

from perf_recipes.rehearsal.gpu import memory
from perf_recipes.rehearsal.stand_ins.engine import (
    attention,
    enums,
    gemm,
    grouped,
    layers,
    nccl_ep,
    optimizer,
    quantize,
    userbuffers,
)
from perf_recipes.rehearsal.stand_ins.library import absent, provide

_EXTENSION = "transformer_engine_torch"
_PARTS = (attention, gemm, grouped, layers, nccl_ep, optimizer, quantize)

# What the libraries of a current container report.
_FACTS = {
    "get_cudnn_version": 92400,
    "get_cublasLt_version": 130500,
    "get_num_cublas_streams": 4,
    "get_stream_priority_range": (0, -5),
    "device_supports_multicast": True,
    "ubuf_built_with_mpi": False,
    "nvte_built_with_cublasmp": False,
}


def _unknown(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return absent(f"{_EXTENSION}.{name}")


def _from_pointer(real: Any) -> Any:
    """Graphs give memory back to their pool by swapping a tensor for one made from its raw pointer."""
    return lambda value: memory.unowned(value) if getattr(value, "is_cuda", False) else real(value)


def forget_gpu() -> None:
    """Drop what was learnt of the GPU while importing: one warm process serves a whole generation."""
    for function in vars(sys.modules["transformer_engine.pytorch.utils"]).values():
        if hasattr(function, "cache_clear"):
            function.cache_clear()


def install(folder: str) -> None:
    """Import the Transformer Engine that lies in `folder`."""
    enums.match_release(Path(folder, "transformer_engine", "pytorch"))
    provide(
        _EXTENSION,
        {name: kernel for part in _PARTS for name, kernel in part.KERNELS.items()},
        **{name: lambda *args, fact=fact: fact for name, fact in _FACTS.items()},
        **enums.TYPES,
        **userbuffers.TYPES,
        get_fused_attn_backend=attention.choose_backend,
        __getattr__=_unknown,
    )
    provide(f"{_EXTENSION}.grouped_mlp_experimental", grouped.EXPERIMENTAL, __getattr__=_unknown)
    os.environ["NVTE_PROJECT_BUILDING"] = "1"  # its own switch for not loading shared libraries
    sys.path.insert(0, folder)

    # The package's __init__ loads the extension, so the loader is replaced before that runs.
    spec = importlib.util.find_spec("transformer_engine")
    assert spec is not None and spec.loader is not None
    package = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    vars(importlib.import_module("transformer_engine.common")).update(load_framework_extension=lambda framework: None)
    importlib.import_module("transformer_engine.pytorch")
    sys.modules["transformer_engine.jax"] = None  # type: ignore[assignment]
    spec.loader.exec_module(package)

    vars(package).update(_nccl_ep_library_installed=lambda: True, _nccl_runtime_version=lambda: (2, 30, 7))
    if importlib.util.find_spec("transformer_engine.pytorch.ep"):
        vars(importlib.import_module("transformer_engine.pytorch.ep")).update(_check_nccl_runtime_version=lambda: None)
    weak_ref = _from_pointer(package.pytorch.utils.make_weak_ref)
    for module in (package.pytorch.utils, package.pytorch.graph):
        module.make_weak_ref = weak_ref
