"""The few values that a rehearsal knows: small integer tensors, such as token counts, on which shapes depend.

They are kept on the host beside the meta storage, so views share them. Anything else reads as zero.
"""

from collections.abc import Sequence

import torch

from perf_recipes.rehearsal.gpu.memory import empty, storage_of, without_dispatch

COUNT_TYPES = (torch.int64, torch.int32, torch.bool)
MAX_ELEMENTS = 1 << 16
"""A larger tensor that reaches the host is taken for an offloaded one, and gets no real memory."""

_zeros, _empty = torch.zeros, torch.empty


def is_known(tensor: torch.Tensor) -> bool:
    """Whether a meta tensor has values."""
    return storage_of(tensor).values is not None


def read(tensor: torch.Tensor) -> torch.Tensor:
    """A meta tensor's values on the host. If they are known, writing to the result changes them."""
    known = storage_of(tensor).values
    with without_dispatch():
        if known is None:
            return _zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
        view = _empty(0, dtype=tensor.dtype, device="cpu")
        return view.set_(known, tensor.storage_offset(), tensor.shape, tensor.stride())


def write(tensor: torch.Tensor, source: torch.Tensor | Sequence[int] | int) -> torch.Tensor:
    """Give a meta tensor values."""
    storage = storage_of(tensor)
    with without_dispatch():
        if storage.values is None:
            storage.values = storage_of(_zeros(storage.nbytes(), dtype=torch.uint8, device="cpu"))
        read(tensor).copy_(torch.as_tensor(source, device="cpu"))
    return tensor


def forget(tensor: torch.Tensor) -> None:
    """Note that something unknown was written to a meta tensor."""
    storage_of(tensor).values = None


def counts(numbers: Sequence[int], dtype: torch.dtype = torch.int64) -> torch.Tensor:
    """A new tensor on the GPU that holds `numbers`."""
    return write(empty([len(numbers)], dtype), numbers)


def numbers(tensor: torch.Tensor) -> list[int]:
    """What a kernel finds in a tensor of counts. It is an error not to know, as FLOPs depend on it."""
    if tensor.is_cuda and not is_known(tensor):
        raise NotImplementedError("The rehearsal lost track of how many tokens each expert gets.")
    with without_dispatch():
        return (read(tensor) if tensor.is_cuda else tensor).flatten().tolist()
