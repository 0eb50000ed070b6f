"""In a rehearsal process: turns what the ledger hears into a `Trace`."""

import contextlib
import enum
import functools
import itertools
import os
import sys
from collections import defaultdict
from types import CodeType, FrameType
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from comparison.trace import START_UP, STEADY, TEARDOWN, Event, Phase, Trace
from perf_recipes.config import ConfigContainer
from perf_recipes.rehearsal.gpu import driver, graphs
from perf_recipes.rehearsal.gpu.dispatch import STATE
from perf_recipes.rehearsal.gpu.memory import GPU, device_of, is_meta
from perf_recipes.rehearsal.ledger import Ledger
from perf_recipes.runtime.ranks import Ranks

# We wrap the model with Megatron-Core's helper, and Bridge has a copy of its own.
_LOOPS = ("perf_recipes.runtime.", "megatron.bridge.", "megatron.training.models.dist_utils.")
_TRANSPARENT = ("torch.", "perf_recipes.rehearsal.", "comparison.", "contextlib", "functools")
# What a loop calls for its log and its batches. The same code counts as the library's where the model calls it.
_HOUSEKEEPING = (
    "megatron.core.timers.",
    "megatron.training.utils.log_utils.",
    "megatron.bridge.training.utils.train_utils.training_log",
    "perf_recipes.runtime.losses.LossMeter.",
    "megatron.core.datasets.",
    "megatron.core.utils.get_batch_on_this_cp_rank",
)
_COPYING_BATCHES = (
    "megatron.core.datasets.",
    "megatron.core.rerun_state_machine.RerunDataIterator.",
    "megatron.core.full_cuda_graph.copy_tensors_in_struct",
    "megatron.core.full_cuda_graph.clone_tensors_in_struct",
)
_FIRST_ADDRESS = 1 << 40  # of the rehearsal's made-up ones, which depend on what was allocated before


class Built(BaseException):
    """Ends a loop that is to take no step."""


class Tracer:
    """A loop calls `end_phase` when it is ready to train and after each step, and `finish` when it has returned."""

    def __init__(self, cfg: ConfigContainer, ranks: Ranks, ledger: Ledger, steps: int) -> None:
        self.trace, self._phase, self._ledger = Trace(), Phase(), ledger
        # The last step is not the steady one, because a loop may do more after it.
        numbered = [STEADY if step == steps - 1 else f"step {step}" for step in range(1, steps + 1)]
        self._names = iter([START_UP, *numbered, TEARDOWN])
        self._events: dict[Event, Event] = {}
        self._numbers: defaultdict[str, itertools.count] = defaultdict(lambda: itertools.count(1))
        self._bytes = self._gpu_tensors = 0
        start_as_under_torchrun(cfg, ranks)
        _order_sets_of_parameters()
        self.environment = dict(os.environ)
        if steps:
            ledger.observer = self._hear

    def end_phase(self) -> None:
        phase, (tally, peak) = self._phase, self._ledger.take()
        objects = sum(event.kind == "collective" and "object" in event.name for event in phase.library + phase.loop)
        phase.host_reads, phase.collectives = tally.host_reads.total(), tally.collective_calls.total() + objects
        phase.peak_bytes = peak
        self.trace.phases[next(self._names)], self._phase = phase, Phase()

    def finish(self) -> Trace:
        self.end_phase()
        self._ledger.observer = None
        return self.trace

    def _hear(self, kind: str, name: str, arguments: tuple[Any, ...]) -> None:
        place, by_loop = _origin(sys._getframe(2))
        if kind == "group":  # one loop has Megatron-Core make the groups that the other makes itself
            backend, members, urgent = arguments
            self.trace.facts[f"group.{backend}.{name}"] = f"{_spans(members)}{', high priority' * urgent}"
            return
        if (kind, name) == ("graph", "free"):  # by whoever drops the last reference
            place, by_loop = "any function", False
        if name == "record event":
            arguments[0].label = f"event of {self._label(arguments[1], 'stream')} in {place}"
        self._bytes = self._gpu_tensors = 0
        described = ", ".join(map(self._describe, arguments))
        if kind == "op" and not self._gpu_tensors:
            return
        event = Event(kind, name, described, self._label(torch.cuda.current_stream(), "stream"), place)
        (self._phase.loop if by_loop else self._phase.library).append(self._events.setdefault(event, event))
        if by_loop:
            self._phase.loop_bytes = max(self._phase.loop_bytes, self._bytes)

    def _label(self, thing: Any, noun: str) -> str:
        """Streams and graphs are numbered as they are first used."""
        if thing is torch.cuda.default_stream():
            return "the default stream"
        if not hasattr(thing, "label"):
            priority = getattr(thing, "priority", 0)
            thing.label = f"{noun} {next(self._numbers[noun])}" + f" (priority {priority})" * bool(priority)
        return thing.label

    def _describe(self, value: Any) -> str:
        if isinstance(value, torch.Tensor):
            if is_meta(value) and device_of(value) is GPU:
                self._gpu_tensors += 1
                self._bytes = max(self._bytes, value.numel() * value.element_size())
            return _tensor(type(value), value.dtype, value.shape)
        if isinstance(value, list | tuple):
            runs = ((text, len(list(run))) for text, run in itertools.groupby(map(self._describe, value)))
            return f"[{', '.join(text if count == 1 else f'{count} x {text}' for text, count in runs)}]"
        if isinstance(value, dict):
            return " ".join(f"{key}={self._describe(item)}" for key, item in value.items())
        if isinstance(value, torch.device):
            self._gpu_tensors += value.type != "cpu" and STATE.placing in (None, GPU)
            return "cpu" if value.type == "cpu" else "gpu"
        if isinstance(value, enum.Enum):
            return value.name
        if isinstance(value, float):
            return f"{value:.9g}"
        if isinstance(value, int) and value >= _FIRST_ADDRESS:
            return "address"
        if isinstance(value, str) and value.isdecimal():  # torch's name for a process group: its place among all
            return "a group"
        if value is None or isinstance(value, int | str | torch.dtype):
            return str(value)
        if isinstance(value, driver.Stream | graphs.CUDAGraph):
            return self._label(value, "stream" if isinstance(value, driver.Stream) else "graph")
        if isinstance(value, driver.Event):
            return getattr(value, "label", "an unrecorded event")
        if isinstance(value, torch.ScriptObject) and value._has_method("op"):
            return f"reduction {value.op()}"
        return type(value).__name__


@functools.cache
def _tensor(kind: type, dtype: torch.dtype, shape: torch.Size) -> str:
    """Axes of length 1 and the order of rows change no kernel's work, so rows are counted together."""
    sizes = [size for size in shape if size != 1]
    rows = torch.Size(sizes[:-1]).numel()
    name = str(dtype).removeprefix("torch.") if kind in (torch.Tensor, torch.nn.Parameter) else kind.__name__
    return f"{name}<{f'{rows}x' * (rows != 1)}{sizes[-1] if sizes else 1}>"


def _spans(ranks: tuple[int, ...]) -> str:
    return f"{len(ranks)} ranks: {', '.join(map(str, ranks[:3]))}" + f" ... {ranks[-1]}" * (len(ranks) > 3)


_FUNCTIONS: dict[int, tuple[str, str, CodeType]] = {}
"""By the code's address, since hashing it is slow. Holding the code keeps the address its own."""


def _origin(frame: FrameType | None) -> tuple[str, bool]:
    """The function that made a call, and whether the call is the loop's own."""
    place = entry = ""
    while frame is not None:
        if (known := _FUNCTIONS.get(id(frame.f_code))) is None:
            name = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"
            role = "loop" if name.startswith(_LOOPS) else "" if name.startswith(_TRANSPARENT) else "library"
            known = _FUNCTIONS[id(frame.f_code)] = name, role, frame.f_code
        name, role, _ = known
        if role == "loop":
            housekeeping = name.startswith(_HOUSEKEEPING) or entry.startswith(_HOUSEKEEPING)
            return place or name, not entry or housekeeping or place.startswith(_COPYING_BATCHES)
        if role:
            place, entry = place or name, name
        frame = frame.f_back
    return place, False


def _order_sets_of_parameters() -> None:
    """Megatron-Core goes through sets of parameters, whose order would otherwise follow their addresses."""
    numbers = itertools.count(1)

    def number(tensor: torch.Tensor) -> int:
        if "hash" not in vars(tensor):
            tensor.hash = next(numbers) if isinstance(tensor, torch.nn.Parameter) else id(tensor)
        return tensor.hash

    torch.Tensor.__hash__ = number


def before_cuda() -> contextlib.AbstractContextManager[Any]:
    """For what a loop does before it starts CUDA, which a rehearsal's libraries have been told is running."""
    return mock.patch.object(torch.cuda, "is_initialized", lambda: False)


def start_as_under_torchrun(cfg: ConfigContainer, ranks: Ranks) -> None:
    """Undo what a rehearsal does for our loop, so that each loop sets its variables and joins the job by itself."""
    for name in cfg.env_vars:
        del os.environ[name]
    os.environ.update(
        RANK=str(ranks.rank),
        WORLD_SIZE=str(ranks.world_size),
        LOCAL_RANK=str(ranks.local_rank),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT="29500",
        CUDA_VISIBLE_DEVICES=",".join(map(str, range(ranks.local_world_size))),
    )
    join = functools.partial(dist.init_process_group, "fake", rank=ranks.rank, world_size=ranks.world_size)
    dist.destroy_process_group()
    dist.init_process_group = lambda *args, **options: join(store=dist.HashStore())
