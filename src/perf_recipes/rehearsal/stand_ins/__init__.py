"""Shape-only stand-ins for compiled code, a module for each library.

They allocate what the real kernels return, keep their cheap checks, and compute nothing. All Python above them is the
libraries' own.
"""

from perf_recipes.rehearsal.stand_ins import (
    apex,
    cudnn,
    deep_ep,
    engine,
    fla,
    inline,
    kittens,
    library,
    mamba,
    sparse_attention,
    triton,
)


def install(engine_folder: str) -> None:
    """Call this before Megatron-Core is imported, which looks for each library once."""
    library.pose_versions()
    for module in (triton, apex, cudnn, deep_ep, mamba, fla, sparse_attention, kittens, inline):
        module.install()
    engine.install(engine_folder)
