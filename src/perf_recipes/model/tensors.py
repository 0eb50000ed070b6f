"""What a layer holds, and the parts of its work."""

from typing import Literal, NamedTuple

from perf_recipes.model.work import Work

Lifetime = Literal["saved", "logits", "paged", "recomputed", "offloaded", "workspace", "graph", "library", "lasting"]
"""`saved`, `logits` and, in the paged stash, `paged` last until the backward pass. A `workspace` is what one phase of
that pass needs beside them. `graph` is an input or output at a fixed address, which only a CUDA graph holds.
`library` is a buffer outside PyTorch's allocator, which all layers share. `lasting` is the layer's own, and is
held once for the whole run, however many microbatches are in flight."""


class Tensor(NamedTuple):
    """What one microbatch makes a layer hold on one rank."""

    name: str
    values: float
    bytes_each: float
    lifetime: Lifetime = "saved"
    recomputed_by: tuple[str, ...] = ()
    """The entries of `model.recompute_modules` that drop it."""
    offloaded_by: str = ""
    """The entry of `model.offload_modules` that moves it to the host."""
    scope: str = ""
    """An entry of `model.cuda_graph_modules` that captures it without the rest of the layer."""


class Operation(NamedTuple):
    """A part of a layer's work that is recomputed or captured as one. The last two fields are as in `Tensor`."""

    work: Work
    recomputed_by: tuple[str, ...] = ()
    scope: str = ""
