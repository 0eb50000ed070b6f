"""Ranges in PyTorch's trace for the passes and the modules. They are put in place only while it records.

They add no tensor operation, autograd node or module hook, which CUDA graphs and fused experts would refuse.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core.utils import unwrap_model
from torch import nn

from perf_recipes.results import marks
from perf_recipes.runtime.patches import schedule_marks
from perf_recipes.runtime.patches.patch import applied
from perf_recipes.runtime.patches.schedule_marks import within
from perf_recipes.runtime.trainer import Trainer

_PASSES = {"forward-compute": marks.FORWARD, "backward-compute": marks.BACKWARD}


class _MarkedTimer:
    """Megatron-Core's schedules start and stop one of these around each pass and each transfer."""

    def __init__(self, name: str | None, timer: Any, opened: dict[str, contextlib.ExitStack]) -> None:
        self._name, self._timer, self._opened = name, timer, opened

    def start(self, barrier: bool = False) -> None:
        if self._timer:
            self._timer.start()
        if self._name:
            self._opened[self._name] = stack = contextlib.ExitStack()
            stack.enter_context(torch.profiler.record_function(self._name))

    def stop(self, barrier: bool = False) -> None:
        if self._name in self._opened:
            self._opened.pop(self._name).close()
        if self._timer:
            self._timer.stop()


def _marking_timers(own: Callable[[str], Any] | None, passes: dict[str, str]) -> Callable[..., _MarkedTimer]:
    opened: dict[str, contextlib.ExitStack] = {}

    def timer(name: str, log_level: int | None = None) -> _MarkedTimer:
        mark = marks.PIPELINE_WAIT if name.endswith(("-send", "-recv")) else passes.get(name)
        return _MarkedTimer(mark, own(name) if own else None, opened)

    return timer


def _modules(trainer: Trainer) -> Iterator[tuple[str, nn.Module]]:
    """On a GPU, compiled functions call some of the norms, and would be compiled again for a changed one."""
    chunks, on_gpu = unwrap_model(trainer.model), trainer.backend.device.type == "cuda"
    for index, chunk in enumerate(chunks):
        model = next(module for module in chunk.modules() if hasattr(module, "decoder"))  # within Megatron-FSDP's too
        for path, module in model.named_modules(prefix=f"chunk{index}" * (len(chunks) > 1)):
            has_work = path.endswith("core_attention") or next(module.parameters(), None) is not None
            if module is not model and has_work and not (on_gpu and type(module).__name__.endswith("Norm")):
                yield path, module


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    own, had = vars(owner).get(name), name in vars(owner)
    vars(owner)[name] = value
    try:
        yield
    finally:
        if had:
            vars(owner)[name] = own
        else:
            del vars(owner)[name]


@contextlib.contextmanager
def marked(trainer: Trainer) -> Iterator[None]:
    """A module's range holds its forward pass with its hooks. PyTorch itself links each backward operator to that."""
    combined = trainer.cfg.comm_overlap.overlap_moe_expert_parallel_comm
    with contextlib.ExitStack() as stack:
        if combined:
            stack.enter_context(applied(schedule_marks.PATCHES))
        for_schedule = _marking_timers(trainer.config.timers, {} if combined else _PASSES)
        stack.enter_context(_replaced(trainer.config, "timers", for_schedule))
        stack.enter_context(_replaced(trainer, "_update", within(marks.OPTIMIZER, trainer._update)))
        stack.enter_context(_replaced(trainer.data, "load", within(marks.DATA, trainer.data.load)))
        for path, module in _modules(trainer):
            stack.enter_context(_replaced(module, "_call_impl", within(marks.MODULE + path, module._call_impl)))
        yield
