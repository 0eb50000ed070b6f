"""Python's view of tensors: those on the meta device say that they are on the GPU, and ones meant for it go there.

Libraries take "meta" to mean "not allocated yet", and use it so themselves, so the two must stay apart.
"""

import functools
import math
import typing
from collections.abc import Callable
from typing import Any

import torch
import torch.utils._device

from perf_recipes.rehearsal.gpu import memory, values
from perf_recipes.rehearsal.gpu.dispatch import STATE
from perf_recipes.rehearsal.gpu.memory import GPU, HOST, META, device_of, is_meta

_Base: Any = torch._C.TensorBase
_real_device = _Base.device.__get__
_have_one_type = torch._has_compatible_shallow_copy_type
_FACTORIES = ("empty", "zeros", "ones", "full", "arange", "rand", "randn", "randint", "eye", "empty_strided")
_LIKE = ("empty_like", "zeros_like", "ones_like", "full_like")
_NEW = ("new_empty", "new_zeros", "new_ones", "new_full")


def _meant(device: Any) -> torch.device:
    """`GPU`, `HOST` or `META`, for any way of naming a device."""
    if isinstance(device, int):
        return GPU
    kind = device.type if isinstance(device, torch.device) else device.partition(":")[0]
    return GPU if kind == "cuda" else META if kind == "meta" else HOST


def _device(tensor: torch.Tensor) -> torch.device:
    return device_of(tensor) if is_meta(tensor) and not STATE.in_kernel else _real_device(tensor)


def _placing(device: torch.device, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    before, STATE.placing = STATE.placing, device
    try:
        return function(*args, **kwargs)
    finally:
        STATE.placing = before


def _is_huge(size: tuple[Any, ...]) -> bool:
    return bool(math.prod(size[0] if size and isinstance(size[0], list | tuple) else size) >= 1 << 24)


def _factory(real: Callable[..., Any], has_default: bool) -> Callable[..., Any]:
    @functools.wraps(real)
    def create(*args: Any, **kwargs: Any) -> Any:
        if STATE.in_kernel:
            return real(*args, **kwargs)
        device = kwargs.get("device")
        if device is None and has_default and torch._C._len_torch_function_stack():
            device = torch.get_default_device()
        meant = None if device is None else _meant(device)
        if kwargs.pop("pin_memory", False):
            on_meta = _placing(HOST, real, *args, **kwargs | {"device": META})
            if on_meta.numel() > values.MAX_ELEMENTS:
                return on_meta
        is_blank = meant in (None, HOST) and real.__name__ in ("empty", "zeros", "ones")
        if (is_blank and _is_huge(args)) or (meant is HOST and real.__name__ in _LIKE and _is_huge(args[0].shape)):
            meant = HOST  # such as a weight initialised on the host, for which this machine may have no room
        elif meant is None or meant is HOST:
            return real(*args, **kwargs)
        return _placing(meant, real, *args, **kwargs | {"device": META})

    return create


def _from_data(real: Callable[..., Any]) -> Callable[..., Any]:
    def on_host(data: Any) -> Any:
        if isinstance(data, list | tuple):
            return [on_host(item) for item in data]
        return data.tolist() if isinstance(data, torch.Tensor) and is_meta(data) else data

    @functools.wraps(real)
    def create(data: Any, *args: Any, device: Any = None, pin_memory: bool = False, **kwargs: Any) -> Any:
        if STATE.in_kernel:
            return real(data, *args, device=device, **kwargs)
        wants_grad = kwargs.pop("requires_grad", False)
        if isinstance(data, torch.Tensor):
            made = real(data, *args, **kwargs)
        else:  # named, because under a default device of "cuda" torch would start the driver
            made = real(on_host(data), *args, device="cpu", **kwargs)
        made = made if device is None else made.to(device)
        return made.requires_grad_() if wants_grad else made

    return create


def _to(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if STATE.in_kernel:
        return _Base.to(tensor, *args, **kwargs)
    if args and isinstance(args[0], torch.Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    if args and isinstance(args[0], str | int | torch.device):
        device, args = args[0], args[1:]
    elif (device := kwargs.pop("device", None)) is None:
        return _Base.to(tensor, *args, **kwargs)
    meant = _meant(device)
    if meant is HOST and not (is_meta(tensor) and tensor.numel() > values.MAX_ELEMENTS):
        return _Base.to(tensor, HOST, *args, **kwargs)
    if is_meta(tensor) and device_of(tensor) is not meant:
        kwargs["copy"] = True
    return _placing(meant, _Base.to, tensor, META, *args, **kwargs)


def _wrapper(cls: type, *args: Any, device: Any = None, **kwargs: Any) -> Any:
    """A quantized or sharded tensor. Its own storage is nominal: the memory is in the tensors that it wraps."""
    meant = HOST if device is None else _meant(device)
    if STATE.in_kernel or device is None:
        return _Base._make_wrapper_subclass(cls, *args, device=device, **kwargs)
    wrapper = _Base._make_wrapper_subclass(cls, *args, device=META, **kwargs)
    memory.storage_of(wrapper).posing = meant
    return wrapper


def _set_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """A tensor may move between host and GPU in this way, but torch does not allow it between host and meta."""
    if is_meta(tensor) == is_meta(data):
        _Base.data.__set__(tensor, data)
    else:
        torch._C._swap_tensor_impl(tensor, data.detach().requires_grad_(tensor.requires_grad))


def _interchangeable(old: torch.Tensor, new: torch.Tensor) -> bool:
    """Modules ask this to know whether moving a parameter makes a new one, as leaving the true meta device does."""
    are_plain = {type(old), type(new)} <= {torch.Tensor, torch.nn.Parameter}
    return old.is_meta == new.is_meta and (are_plain or _have_one_type(old, new))


def _address(tensor: torch.Tensor) -> int:
    if not is_meta(tensor):
        return int(_Base.data_ptr(tensor))
    return memory.address(memory.storage_of(tensor)) + int(tensor.storage_offset()) * tensor.element_size()


def _type(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    result = _Base.type(tensor, *args, **kwargs)
    return result.replace(".meta.", ".cuda.") if isinstance(result, str) else result


def _to_list(tensor: torch.Tensor) -> Any:
    host = _Base.to(tensor, HOST) if is_meta(tensor) else tensor
    with memory.without_dispatch():
        return _Base.tolist(host)


def _is_finite(tensor: torch.Tensor) -> torch.Tensor:
    """Unknown values read as zero, which is finite."""
    result: torch.Tensor = _Base.isfinite(tensor)
    return values.write(result, True) if is_meta(result) and result.numel() <= values.MAX_ELEMENTS else result


def _direct(method: Callable[..., Any]) -> Callable[..., Any]:
    """A `__torch_function__` would send torch's own method back to its replacement here, with the device swapped."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return method(*args, **kwargs)

    return call


def install() -> None:
    """Replace the attributes of `torch` and `torch.Tensor` that name a device."""
    memory.install()
    # Written as text, an annotation such as "type[...]" would later find the method of that name that is set below.
    torch.Tensor.__annotations__ = typing.get_type_hints(torch.Tensor, include_extras=True)
    torch.utils._device._device_constructors()  # cached, and it must list the real functions
    for name in _FACTORIES + _LIKE:
        setattr(torch, name, _factory(getattr(torch, name), has_default=name in _FACTORIES))
    for name in ("tensor", "as_tensor"):
        setattr(torch, name, _from_data(getattr(torch, name)))
    methods: dict[str, Callable[..., Any]] = {
        **{name: _factory(getattr(_Base, name), has_default=False) for name in _NEW},
        "get_device": lambda tensor: 0 if tensor.is_cuda else -1,
        "to": _to,
        "cuda": lambda tensor, device=None, non_blocking=False: tensor.to(GPU, non_blocking=non_blocking),
        "cpu": lambda tensor: tensor.to(HOST),
        "pin_memory": lambda tensor: tensor,
        "is_pinned": lambda tensor: tensor.is_cpu,
        "record_stream": lambda tensor, stream: None,
        "data_ptr": _address,
        "type": _type,
        "tolist": _to_list,
        "isfinite": _is_finite,
        "_make_wrapper_subclass": _wrapper,
    }
    properties: dict[str, Callable[[torch.Tensor], Any]] = {
        "device": _device,
        "is_cuda": lambda tensor: _device(tensor) is GPU,
        "is_cpu": lambda tensor: _device(tensor) == HOST,
        "is_meta": lambda tensor: _device(tensor) == META,
    }
    for name, getter in properties.items():
        setattr(torch.Tensor, name, property(_direct(getter)))
    for name, method in methods.items():
        setattr(torch.Tensor, name, _direct(method))
    torch.Tensor.data = property(_direct(_Base.data.__get__), _direct(_set_data))  # type: ignore[assignment]
    vars(torch).update(isfinite=_direct(_is_finite), _has_compatible_shallow_copy_type=_interchangeable)
