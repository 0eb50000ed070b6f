"""The small extensions that Megatron-Core compiles on first use."""

import types
from typing import Any

from perf_recipes.rehearsal.gpu import memory
from perf_recipes.rehearsal.stand_ins.library import absent, counted

_EXTENSIONS: dict[str, dict[str, Any]] = {
    "nccl_allocator": {"get_nccl_allocator": object},  # for NCCL's user buffers
    "share_storage_ext": {"share_storage": memory.share},  # for recompute
}


def _compile(name: str, **options: Any) -> Any:
    if name not in _EXTENSIONS:
        absent(f"the extension {name}")()
    return types.SimpleNamespace(**{key: counted(f"megatron.{key}", call) for key, call in _EXTENSIONS[name].items()})


def install() -> None:
    """Replace torch's inline compiler."""
    import torch.utils.cpp_extension

    vars(torch.utils.cpp_extension).update(load_inline=_compile)
