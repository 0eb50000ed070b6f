"""Every torch op of a rehearsal passes through here, to run on the meta device and be entered in the ledger."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from perf_recipes.rehearsal.gpu import collectives, matmuls, values
from perf_recipes.rehearsal.gpu.memory import GPU, HOST, META, device_of, empty, is_meta, place, recount, storage_of
from perf_recipes.rehearsal.ledger import LEDGER
from perf_recipes.rehearsal.routing import ROUTING, even_shares

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

_aten = torch.ops.aten
_Tensor = torch.Tensor
_empty_strided = torch.empty_strided
_MAX_FOLLOWED = 1 << 21  # elements; enough for the expert numbers of the tokens that DeepEP delivers
_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE


@dataclass(slots=True)
class _State:
    in_kernel: bool = False
    """Torch's own meta kernels are running, and must see devices as they are."""
    placing: torch.device | None = None
    """Where the Python call in progress wants its result."""


STATE = _State()


class OnMeta(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """The mode that a rehearsed rank runs under."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and the guard against it costs more than most ops

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch._C._get_dispatch_mode(_FAKE_MODE) is not None:  # DTensor is working out a sharding: no real work
            return _as_kernel(_as_is, func, args, kwargs)
        for kind in types:
            if kind.__torch_dispatch__ is not _Tensor.__torch_dispatch__:
                return NotImplemented  # a quantized or sharded tensor unwraps itself, and comes back
        handler = _handler(func)
        if handler is None:  # a library's own op, whose Python body is what launches its kernels
            with self:
                return OPDEFS[func._schema.name]._init_fn(*args, **kwargs or {})
        if LEDGER.observer and handler not in (_as_is, collectives.run):
            LEDGER.issued("op", func.__name__, args, kwargs)
        return _as_kernel(handler, func, args, kwargs)


def _as_kernel(handler: Handler, func: Any, args: Any, kwargs: Any) -> Any:
    before, STATE.in_kernel = STATE.in_kernel, True
    try:
        return handler(func, args, kwargs or {})
    finally:
        STATE.in_kernel = before


@functools.cache
def _handler(func: Any) -> Handler | None:
    if func in _SPECIAL:
        return _SPECIAL[func]
    if func.namespace in ("c10d", "_c10d_functional"):
        return collectives.run
    if func._schema.name in OPDEFS and func.namespace != "prims":
        return None
    if func.is_view or func.namespace == "profiler" or func is _aten._unsafe_view.default:
        return _as_is
    if torch.Tag.inplace_view in func.tags or func.overloadpacket in (_aten.set_, _aten.resize_):
        return _reshape_in_place
    if torch.Tag.dynamic_output_shape in func.tags:
        return _data_dependent
    return _multiply if func in matmuls.OPS else _compute


def _as_is(func: Any, args: Any, kwargs: Any) -> Any:
    return func(*args, **kwargs)


def _reshape_in_place(func: Any, args: Any, kwargs: Any) -> Any:
    result = func(*args, **kwargs)
    recount(storage_of(args[0]))
    return result


def _multiply(func: Any, args: Any, kwargs: Any) -> Any:
    if is_meta(args[0]):
        matmuls.count(func, args)
    return _compute(func, args, kwargs)


def _signature(arguments: Any, tensors: list[torch.Tensor]) -> tuple[Any, ...]:
    """All that a meta kernel can see of its arguments. Meta tensors among them are added to `tensors`."""
    parts: list[Any] = []
    for argument in arguments:
        if isinstance(argument, _Tensor):
            if on_meta := is_meta(argument):
                tensors.append(argument)
            parts.append((argument.shape, argument.stride(), argument.dtype, on_meta))
        elif isinstance(argument, list | tuple):
            parts.append(_signature(argument, tensors))
        else:
            parts.append((type(argument), argument))
    return tuple(parts)


# Many meta kernels are slow Python, and a step asks the same few questions thousands of times.
_answers: dict[tuple[Any, ...], Callable[[Any], Any]] = {}


def _compute(func: Any, args: Any, kwargs: Any) -> Any:
    device = kwargs.get("device")
    if device is not None and device.type == "cuda":
        kwargs["device"] = device = META
    if kwargs.get("pin_memory"):
        kwargs["pin_memory"] = False
    tensors: list[torch.Tensor] = []
    key = (func, _signature(args, tensors), *kwargs, _signature(kwargs.values(), tensors))
    if device == HOST or (not tensors and device is None):
        return func(*args, **kwargs)
    if answer := _answers.get(key):
        result = answer(args)
    else:
        result = func(*args, **kwargs)
        if answer := _replay(func, args, result):
            _answers[key] = answer
    where = STATE.placing or (device_of(tensors[0]) if tensors else GPU)
    for output in _outputs(result):
        place(output, where)
        if output.dtype in values.COUNT_TYPES or (tensors and values.is_known(tensors[0])):
            _follow_values(func, args, kwargs, tensors, output, result)
    return result


def _outputs(result: Any) -> Iterator[torch.Tensor]:
    for output in result if isinstance(result, list | tuple) else [result]:
        if isinstance(output, _Tensor) and is_meta(output):
            yield output


def _replay(func: Any, args: Any, result: Any) -> Callable[[Any], Any] | None:
    """A quick way to the same result, if the op is simple enough to have one."""
    if result is None:
        return lambda args: None
    if args and result is args[0]:
        return lambda args: args[0]
    if func._schema.is_mutable or not isinstance(result, _Tensor) or not is_meta(result):
        return None
    shape, stride, dtype = result.shape, result.stride(), result.dtype
    return lambda args: _empty_strided(shape, stride, dtype=dtype, device=META)


def _follow_values(func: Any, args: Any, kwargs: Any, tensors: list[Any], output: Any, result: Any) -> None:
    """Repeat on the host an op that makes counts from counts."""
    if func is _aten.sum.dim_IntList and _is_routing_map(args[0]) and args[1] == [0]:
        tokens, experts = args[0].shape
        shares = even_shares(tokens * ROUTING.topk, ROUTING.experts, ROUTING.multiple)[:experts]
        LEDGER.routed_rows = sum(shares) if ROUTING.gathered_for else tokens * ROUTING.topk * ROUTING.copies
        values.write(output, shares)
    elif output is result and _is_determined(func, tensors, output):
        values.write(output, _on_host(func, args, kwargs))
    elif func._schema.is_mutable:
        values.forget(output)


def _is_determined(func: Any, tensors: list[torch.Tensor], output: torch.Tensor) -> bool:
    if not tensors:
        return func in _CONSTANTS and output.numel() <= 4096
    return all(map(values.is_known, tensors)) and "empty" not in func.__name__ and output.numel() <= _MAX_FOLLOWED


def _is_routing_map(tensor: torch.Tensor) -> bool:
    by_expert = tensor.shape[1:] in ((ROUTING.experts,), (ROUTING.gathered_for,))
    return tensor.dtype in values.COUNT_TYPES and not values.is_known(tensor) and by_expert


def _on_host(func: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(_Tensor, lambda t: values.read(t) if is_meta(t) else t, (args, kwargs))
    return func(*args, **kwargs | ({"device": HOST} if "device" in kwargs else {}))


def _data_dependent(func: Any, args: Any, kwargs: Any) -> Any:
    """An op whose output's size the host must ask the GPU for. Where a mask is unknown, it selects everything."""
    if func is _aten.index.Tensor:
        masks = [index for index in args[1] if index is not None and index.dtype is torch.bool]
        if not masks or not is_meta(args[0]):
            return _compute(func, args, kwargs)
    if not is_meta(args[0]) or kwargs.get("output_size") is not None:
        return _compute(func, args, kwargs)
    LEDGER.read_on_host()
    if func is _aten.masked_select.default and ROUTING.gathered_for:  # the routed tokens' probabilities
        return empty([LEDGER.routed_rows or 0], args[0].dtype)
    if LEDGER.routed_rows and _picks_received_choices(func, args):
        return empty([LEDGER.routed_rows], args[0].dtype)

    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        if not is_meta(tensor) or values.is_known(tensor):
            return values.read(tensor) if is_meta(tensor) else tensor
        return torch.ones((), dtype=tensor.dtype).expand(tensor.shape)

    result = func(*tree_map_only(_Tensor, stand_in, args), **kwargs)
    return tree_map_only(_Tensor, lambda tensor: empty(tensor.shape, tensor.dtype), result)


def _picks_received_choices(func: Any, args: Any) -> bool:
    """Unfused, DeepEP's dispatcher masks out the choices of other ranks' experts, and numbers the rows of the rest."""
    if func is _aten.index.Tensor:
        mask = args[1][0]
        return mask is not None and mask.shape[1:] == (ROUTING.topk,) and not values.is_known(mask)
    return func is _aten.repeat_interleave.Tensor and not values.is_known(args[0])


def _read_scalar(func: Any, args: Any, kwargs: Any) -> Any:
    if not any(map(is_meta, args)):
        return func(*args)
    if device_of(args[0]) is GPU:
        LEDGER.read_on_host()
    return _on_host(func, args, kwargs)


def _copy_to(func: Any, args: Any, kwargs: Any) -> Any:
    source, device = args[0], kwargs.get("device")
    if is_meta(source) and device == HOST:
        dtype = kwargs.get("dtype") or source.dtype
        result = torch.empty(source.shape, dtype=dtype) if _is_small(source) else empty(source.shape, dtype, HOST)
    else:
        result = _compute(func, args, kwargs)
    _transfer(result, source, kwargs.get("non_blocking", False))
    return result


def _copy_into(func: Any, args: Any, kwargs: Any) -> Any:
    target, source = args[:2]
    if is_meta(target) or not is_meta(source):
        _compute(func, args, kwargs)
    _transfer(target, source, args[2] if len(args) > 2 else kwargs.get("non_blocking", False))
    return target


def _is_small(tensor: torch.Tensor) -> bool:
    return math.prod(tensor.shape) <= values.MAX_ELEMENTS


def _transfer(target: torch.Tensor, source: torch.Tensor, non_blocking: bool) -> None:
    """Enter a copy between host and GPU, and carry over what is known of the values."""
    to_gpu, from_gpu = (is_meta(tensor) and device_of(tensor) is GPU for tensor in (target, source))
    are_counts = source.dtype in values.COUNT_TYPES and _is_small(source)
    if from_gpu and not to_gpu:
        # Counts are copied for the host to wait for. Anything else that goes in the background is being offloaded.
        if not non_blocking or (are_counts and not is_meta(target) and not LEDGER.capturing):
            LEDGER.read_on_host()
        else:
            LEDGER.tally.events["bytes offloaded"] += source.nbytes
    elif to_gpu and not from_gpu and not non_blocking and source.dim():
        LEDGER.refuse_in_capture()
    if is_meta(source):
        if not is_meta(target) and _is_small(target):
            target.copy_(values.read(source))
        elif are_counts and values.is_known(source) and is_meta(target) and _is_small(target):
            values.write(target, values.read(source))
    elif is_meta(target) and are_counts and source.dim() <= 1 and source.numel() <= 1024:
        values.write(target, source)


def _shift(func: Any, args: Any, kwargs: Any) -> Any:
    """CUDA's kernel promotes a bool, which the meta kernel refuses."""
    return _compute(func, (args[0].long() if args[0].dtype is torch.bool else args[0], *args[1:]), kwargs)


_CONSTANTS = (_aten.full.default, _aten.zeros.default, _aten.ones.default)
_SPECIAL: dict[Any, Handler] = {
    _aten._local_scalar_dense.default: _read_scalar,
    _aten.equal.default: _read_scalar,
    _aten._to_copy.default: _copy_to,
    _aten.copy_.default: _copy_into,
    _aten.__lshift__.Scalar: _shift,
}
