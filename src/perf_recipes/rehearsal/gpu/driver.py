"""`torch.cuda` without a driver: the GPU's description, streams, events, generators and memory pools."""

import contextlib
import itertools
import types
from collections import defaultdict
from typing import Any

import torch

from perf_recipes.config import GPUS
from perf_recipes.config.gpus import GpuName
from perf_recipes.rehearsal.gpu.memory import GPU
from perf_recipes.rehearsal.ledger import LEDGER

_properties = types.SimpleNamespace()
_handles = itertools.count()


def nothing(*args: Any, **kwargs: Any) -> None:
    """Stands for a call that sets state that no shape depends on."""


def _host_waits(what: str) -> None:
    LEDGER.refuse_in_capture()
    LEDGER.issued("host wait", what)


class Event:
    """A CUDA event."""

    __init__ = nothing

    def record(self, stream: "Stream | None" = None) -> None:
        LEDGER.issued("wait", "record event", self, stream or _current[0])

    def wait(self, stream: "Stream | None" = None) -> None:
        LEDGER.issued("wait", "for event", self, stream or _current[0])

    def synchronize(self) -> None:
        _host_waits("for event")

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "Event") -> float:
        raise NotImplementedError("A rehearsal measures no time.")


class Stream:
    """A CUDA stream. Work runs in the order in which it is issued."""

    device, device_index = GPU, 0

    def __init__(self, device: Any = None, priority: int = 0, **options: Any) -> None:
        self.cuda_stream = self.stream_id = next(_handles)
        self.priority = priority
        self._outer: list[Stream] = []

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -5

    def record_event(self, event: Event | None = None) -> Event:
        (event := event or Event()).record(self)
        return event

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def wait_stream(self, stream: "Stream") -> None:
        LEDGER.issued("wait", "for stream", stream, self)

    def synchronize(self) -> None:
        _host_waits("for stream")

    def query(self) -> bool:
        return True

    def __enter__(self) -> "Stream":
        self._outer.append(_current[0])
        _current[0] = self
        return self

    def __exit__(self, *error: object) -> None:
        _current[0] = self._outer.pop()


_default = Stream()
_current = [_default]


class _Generator(torch.Generator):
    """The GPU's generator, on the host, with the methods that CUDA graphs use."""

    def __new__(cls, device: Any = None) -> "_Generator":
        return super().__new__(cls)

    def clone_state(self) -> "_Generator":
        return _Generator()

    def graphsafe_get_state(self) -> "_Generator":
        return self

    graphsafe_set_state = set_offset = nothing  # type: ignore[assignment]

    def get_offset(self) -> int:
        return 0


_generator = _Generator()


class MemPool:
    """A pool with an allocator of its own, as NCCL's user buffers have."""

    def __init__(self, allocator: Any = None, **options: Any) -> None:
        self.id, self.allocator = (0, next(_handles)), allocator

    def snapshot(self) -> list[Any]:
        return []


class _NoChange:
    """A context that chooses a device or a pool, neither of which matters here."""

    __init__ = __enter__ = __exit__ = nothing


def describe(name: GpuName, count: int) -> None:
    """Choose the GPU that torch reports."""
    gpu = GPUS[name]
    major, minor = gpu.compute_capability
    vars(_properties).update(name=f"NVIDIA {name.upper()} (rehearsed)", major=major, minor=minor, count=count)
    vars(torch.cuda).update(default_generators=(_generator,) * count)
    vars(_properties).update(total_memory=int(gpu.memory_gib * 2**30), multi_processor_count=132 if major < 10 else 148)


def install(gpu: GpuName) -> None:
    """Replace what would reach the driver."""
    describe(gpu, 1)
    changes = {
        "_initialized": True,
        "_lazy_call": lambda call, **options: call(),
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "is_bf16_supported": lambda *args, **kwargs: True,
        "device_count": lambda: _properties.count,
        "current_device": lambda: 0,
        "get_device_properties": lambda device=None: _properties,
        "get_device_name": lambda device=None: _properties.name,
        "get_device_capability": lambda device=None: (_properties.major, _properties.minor),
        "Stream": Stream,
        "ExternalStream": Stream,
        "Event": Event,
        "current_stream": lambda device=None: _current[0],
        "default_stream": lambda device=None: _default,
        "set_stream": lambda stream: _current.__setitem__(0, stream),
        "stream": lambda stream: stream or contextlib.nullcontext(),
        "synchronize": lambda device=None: _host_waits("for GPU"),
        "get_rng_state": lambda *args, **kwargs: _generator.get_state(),
        "MemPool": MemPool,
        "memory_allocated": lambda device=None: LEDGER.live,
        "memory_reserved": lambda device=None: LEDGER.live,
        "max_memory_allocated": lambda device=None: LEDGER.peak,
        "max_memory_reserved": lambda device=None: LEDGER.peak,
        "mem_get_info": lambda device=None: (_properties.total_memory - LEDGER.live, _properties.total_memory),
        "memory_stats": lambda device=None: defaultdict(lambda: LEDGER.live),
        **dict.fromkeys(("device", "use_mem_pool"), _NoChange),
        **dict.fromkeys(("_lazy_init", "init", "set_device", "empty_cache", "reset_peak_memory_stats"), nothing),
        **dict.fromkeys(("manual_seed", "manual_seed_all", "set_rng_state"), nothing),
    }
    vars(torch.cuda).update(changes)
    vars(torch).update(Generator=_Generator)
    for module in (torch.cuda.random, torch.cuda.memory):
        vars(module).update({name: value for name, value in changes.items() if name in vars(module)})
    vars(torch.cuda.nvtx).update(range_push=nothing, range_pop=nothing)
    vars(torch.accelerator).update(is_available=lambda: False, current_accelerator=nothing)
