"""Let Megatron-Core run where there is no CUDA device.

Megatron-Core names `"cuda"` in some hundred places. Rather than alter torch for the whole process, each of its
modules gets a view of torch in which "the current CUDA device" is the CPU. Only tensor methods, which no view can
reach, are patched on torch itself, and like every patch only while training runs.
"""

import contextlib
import functools
import importlib
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from perf_recipes.runtime.patches.patch import Patch

_CPU = torch.device("cpu")

# Megatron-Core imports these on first use, which would be after the views are handed out.
_LATE_MODULES = (
    "megatron.core.models.common.model_chunk_schedule_plan",
    "megatron.core.models.gpt.fine_grained_callables",
    "megatron.core.models.hybrid.hybrid_model",
    "megatron.training.models.dist_utils",
)
# Streams and tensors that Megatron-Core makes once for the process, on the device of its first run.
_KEPT_ON_DEVICE = (
    "megatron.core.pipeline_parallel.utils:_COMM_STREAM",
    "megatron.core.pipeline_parallel.utils:_COMP_STREAM",
    "megatron.core.transformer.moe.moe_utils:MoEAuxLossAutoScaler.main_loss_backward_scale",
    "megatron.core.transformer.moe.shared_experts:SharedExpertMLP.stream",
    "megatron.core.transformer.moe.token_dispatcher:MoEAlltoAllTokenDispatcher.cuda_dtoh_stream",
)


def _nothing(*args: Any, **kwargs: Any) -> None:
    """Stands for calls that only order or await work on a GPU; CPU work is already in order."""


class _Event:
    __init__ = record = wait = synchronize = _nothing

    def query(self) -> bool:
        return True


class _Stream:
    cuda_stream = 0
    device = _CPU
    __init__ = wait_stream = wait_event = synchronize = _nothing

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, 0

    def record_event(self, event: _Event | None = None) -> _Event:
        return event or _Event()


def _is_cuda(device: object) -> bool:
    return isinstance(device, str) and device.startswith("cuda")


class _DeviceType(type):
    """Makes `device("cuda", i)` the CPU and leaves `isinstance(x, device)` true of real devices."""

    def __call__(cls, kind: Any, *index: Any) -> torch.device:
        return _CPU if _is_cuda(kind) else torch.device(kind, *index)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.device)


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def create(*args: Any, **kwargs: Any) -> torch.Tensor:
        if _is_cuda(kwargs.get("device")):
            kwargs["device"] = _CPU
        kwargs.pop("pin_memory", None)
        return factory(*args, **kwargs)

    return create


def _view(module: types.ModuleType, **changes: Any) -> types.ModuleType:
    view = types.ModuleType(module.__name__)
    vars(view).update(vars(module), __getattr__=functools.partial(getattr, module), **changes)
    return view


def _host_torch() -> types.ModuleType:
    stream, unused_state = _Stream(), torch.zeros(1, dtype=torch.uint8)

    def generator_state(*args: Any, **kwargs: Any) -> torch.Tensor:
        return torch.get_rng_state()

    cuda = _view(
        torch.cuda,
        is_available=lambda: False,
        current_device=lambda: _CPU,
        Stream=_Stream,
        Event=_Event,
        current_stream=lambda device=None: stream,
        default_stream=lambda device=None: stream,
        stream=lambda stream: contextlib.nullcontext(),
        set_stream=_nothing,
        synchronize=_nothing,
        empty_cache=_nothing,
        is_current_stream_capturing=lambda: False,
        manual_seed=torch.default_generator.manual_seed,
        get_rng_state=generator_state,
        random=_view(torch.cuda.random, get_rng_state=generator_state),
    )
    factories = {name: _on_cpu(getattr(torch, name)) for name in ("zeros", "ones", "empty", "full", "tensor", "arange")}
    return _view(
        torch,
        cuda=cuda,
        device=_DeviceType("device", (), {}),
        # The CPU's generator now plays the device's, so there is no second one to save, restore or watch.
        get_rng_state=lambda: unused_state,
        set_rng_state=_nothing,
        **factories,
    )


def _split_sizes(tensor: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor


def _as_cuda_type(real: Callable[..., Any]) -> Callable[..., Any]:
    def type_name(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = real(tensor, *args, **kwargs)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    return type_name


def _host_meshes(mesh: Any) -> Any:
    def from_group(group: Any, device_type: str, **layout: Any) -> Any:
        return mesh.from_group(group, "cpu", **layout)

    return types.SimpleNamespace(from_group=from_group)


def _gathering_uneven_parts(real: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def gather(
        part: torch.Tensor, group: Any, output_split_sizes: Any = None, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        if output_split_sizes is None or group.size() == 1:
            return real(part, group, output_split_sizes, *args, **kwargs)
        sizes = list(map(int, output_split_sizes))
        whole = part.new_empty(sum(sizes), *part.shape[1:])
        copies = torch.cat([part] * group.size())
        torch.distributed.all_to_all_single(whole, copies, sizes, [len(part)] * group.size(), group)
        return whole

    return gather


def _gather_matrices(
    own: torch.Tensor, sizes: list[int], group: Any, *, out: torch.Tensor | None = None, async_op: bool = False
) -> tuple[list[torch.Tensor], Any]:
    whole = own.new_empty(sum(sizes)) if out is None else out[: sum(sizes)]
    copies, each = own.detach().repeat(len(sizes)), [len(own)] * len(sizes)
    work = torch.distributed.all_to_all_single(whole, copies, sizes, each, group, async_op)
    return list(torch.split(whole, sizes)), work


def torch_views() -> list[Patch]:
    """One patch for each Megatron-Core module that imports torch, and for what they keep on a device."""
    for name in _LATE_MODULES:
        importlib.import_module(name)
    host = _host_torch()
    kept_state = [Patch(kept, lambda _: None, "a later run on a GPU would inherit it") for kept in _KEPT_ON_DEVICE]
    return kept_state + [
        Patch(f"{name}:torch", lambda _: host, "it allocates on, and takes streams from, the current CUDA device")
        for name, module in list(sys.modules.items())
        if name.startswith("megatron.") and vars(module).get("torch") is torch
    ]


PATCHES = (
    Patch(
        "megatron.core.tensor_parallel.random:_set_cuda_rng_state",
        lambda _: lambda state, *args, **kwargs: torch.set_rng_state(state),
        "the RNG tracker queues its state for a CUDA device that never starts",
    ),
    Patch(
        "megatron.core.transformer.moe.token_dispatcher:maybe_move_tensor_to_cpu",
        lambda _: _split_sizes,
        "the all-to-all dispatcher turns split sizes into arrays only when they are CUDA tensors",
    ),
    Patch(
        "megatron.core.tensor_parallel.mappings:_gather_along_first_dim",
        _gathering_uneven_parts,
        "gloo gathers only equal parts, and the ranks that split an expert receive unequal numbers of tokens",
    ),
    Patch(
        "megatron.core.distributed.param_gather:all_gather_v",
        lambda _: _gather_matrices,
        "gloo gathers only equal parts, and the ranks that share Muon own matrices of unequal sizes",
    ),
    Patch(
        "megatron.core.distributed.fsdp.mcore_adapter_v1:DeviceMesh",
        _host_meshes,
        "Megatron-FSDP's meshes are of CUDA devices, and move each shard to one",
    ),
    Patch(
        "torch:Tensor.cuda",
        lambda _: lambda tensor, *args, **kwargs: tensor,
        "embeddings that two pipeline stages share are moved to the GPU before they are synchronised",
    ),
    Patch("torch:Tensor.record_stream", lambda _: _nothing, "combined 1F1B hands its tensors between streams"),
)

WHILE_BUILDING_OPTIMIZER = (
    Patch("torch:Tensor.type", _as_cuda_type, "the optimizers know precisions by their CUDA type names"),
)
