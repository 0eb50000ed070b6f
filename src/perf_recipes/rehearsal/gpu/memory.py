"""Storage on the posing GPU. Every tensor there is a meta tensor; what else is known of it hangs on its storage."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from perf_recipes.rehearsal.ledger import LEDGER

META, HOST, GPU = torch.device("meta"), torch.device("cpu"), torch.device("cuda", 0)

is_meta = torch._C.TensorBase.is_meta.__get__  # type: ignore[attr-defined]
storage_of: Any = torch._C.TensorBase.untyped_storage
without_dispatch: Any = torch._C._DisableTorchDispatch

_empty, _resize = torch.empty, torch.UntypedStorage.resize_
_addresses = itertools.count(1 << 40, 1 << 38)


class _Block:
    """The claim of one storage on the GPU's memory, given back when the storage dies."""

    __slots__ = ("pool", "size")

    def __init__(self, size: int) -> None:
        self.size, self.pool = size, LEDGER.pool
        LEDGER.allocate(size, self.pool)

    def __del__(self) -> None:
        LEDGER.allocate(-self.size, self.pool)


def place(tensor: torch.Tensor, device: torch.device = GPU) -> torch.Tensor:
    """Say where a new meta tensor lies: on the GPU, on the host (as large copies do), or truly nowhere (`META`)."""
    storage = storage_of(tensor)
    if storage.posing is None:
        storage.posing = device
        if device is GPU:
            storage.block = _Block(storage.nbytes())
    return tensor


def device_of(tensor: torch.Tensor) -> torch.device:
    """The device that a meta tensor poses on."""
    return storage_of(tensor).posing or GPU


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device = GPU) -> torch.Tensor:
    """A new tensor, as a kernel would allocate it."""
    with without_dispatch():
        return place(_empty(tuple(shape), dtype=dtype, device=META), device)


def like(tensor: torch.Tensor) -> torch.Tensor:
    """A new contiguous tensor of the same shape and type."""
    return empty(tensor.shape, tensor.dtype)


def unowned(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor over the same address that does not keep the memory, as one made from a raw pointer."""
    theirs = storage_of(tensor)
    with without_dispatch():
        ours = storage_of(_empty(theirs.nbytes(), dtype=torch.uint8, device=META))
        ours.posing, ours.address, ours.values = GPU, address(theirs), theirs.values
        alias = _empty(0, dtype=tensor.dtype, device=META)
        return alias.set_(ours, tensor.storage_offset(), tensor.shape, tensor.stride())


def address(storage: Any) -> int:
    """A made-up address. Libraries compare them to see which tensors share memory."""
    if storage.address is None:
        storage.address = next(_addresses)
    return int(storage.address)


def recount(storage: Any) -> None:
    """Follow a change of a storage's size."""
    if storage.block is not None and storage.block.size != storage.nbytes():
        storage.block = None
        storage.block = _Block(storage.nbytes())


def share(target: torch.Tensor, source: torch.Tensor) -> None:
    """Point one tensor's storage at another's memory, which then lasts as long as either."""
    ours, theirs = storage_of(target), storage_of(source)
    _resize(ours, theirs.nbytes())
    ours.block, ours.address = theirs.block, address(theirs)


def _resize_and_count(storage: Any, size: int) -> Any:
    _resize(storage, size)
    recount(storage)
    return storage


def install() -> None:
    """Give storages their extra attributes. Recompute and FSDP free memory by resizing one, which no op reports."""
    storage: Any = torch.UntypedStorage
    real_address = storage.data_ptr
    storage.posing = storage.block = storage.address = storage.values = None
    storage.resize_ = _resize_and_count
    storage.data_ptr = lambda self: address(self) if self.device == META else real_address(self)
