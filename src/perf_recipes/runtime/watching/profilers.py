"""PyTorch's profiler, Nsight Systems' capture range and CUDA memory snapshots, over a window of steps."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from perf_recipes.config import ConfigContainer
from perf_recipes.results import marks
from perf_recipes.results.folder import PROFILES as PROFILES
from perf_recipes.results.folder import TRACE_SUFFIX
from perf_recipes.runtime.environment import exported
from perf_recipes.runtime.ranks import Ranks

if TYPE_CHECKING:
    from perf_recipes.runtime.trainer import Trainer

_KINETO_LEVEL = "KINETO_LOG_LEVEL"
_MEMORY_EVENTS = 100_000  # the newest allocations and frees that a snapshot holds

type _Profiler = Callable[[], AbstractContextManager[object]]
type _Marker = Callable[[str], AbstractContextManager[object]]


class Window:
    """Keeps profilers on during `steps`, and marks each of those steps for them."""

    def __init__(self, steps: range, profilers: list[_Profiler], markers: list[_Marker]) -> None:
        self._steps, self._waiting, self._markers = steps, profilers, markers
        self._running, self._marks = contextlib.ExitStack(), contextlib.ExitStack()

    def before_step(self, step: int) -> None:
        if step in self._steps:
            while self._waiting:
                self._running.enter_context(self._waiting.pop(0)())
            for marker in self._markers:
                self._marks.enter_context(marker(f"{marks.STEP}{step}"))

    def after_step(self, step: int) -> None:
        if step in self._steps:
            self._marks.close()
            if step == self._steps[-1]:
                self._running.close()

    def close(self) -> None:
        """A run that ends within the window still leaves what it has recorded."""
        self._marks.close()
        self._running.close()


@contextlib.contextmanager
def profiling(cfg: ConfigContainer, ranks: Ranks, folder: Path, trainer: "Trainer | None") -> Iterator[Window]:
    """This rank's window. As in Megatron, it opens once `profile_step_start` steps are done."""
    wanted = cfg.profiling
    profilers: list[_Profiler] = []
    markers: list[_Marker] = []
    if ranks.rank not in wanted.profile_ranks:
        yield Window(range(0), profilers, markers)
        return
    import torch

    if wanted.use_pytorch_profiler:
        profilers.append(functools.partial(_trace, folder / PROFILES / f"rank{ranks.rank}{TRACE_SUFFIX}"))
        if trainer:
            from perf_recipes.runtime.watching.marking import marked

            profilers.append(functools.partial(marked, trainer))
        markers.append(torch.profiler.record_function)
    if wanted.use_nsys_profiler:
        profilers.append(_nsight)
        markers.append(torch.cuda.nvtx.range)
    with contextlib.ExitStack() as stack:
        if wanted.record_memory_history:
            path = folder / (wanted.memory_snapshot_path or Path(PROFILES, "memory.pickle"))
            # It records from now, so that a run which runs out of memory early leaves a snapshot too.
            history = stack.enter_context(contextlib.ExitStack())
            history.enter_context(_memory_history(path.with_stem(f"{path.stem}_{ranks.rank}")))
            profilers.append(lambda: history)
        window = Window(range(wanted.profile_step_start + 1, wanted.profile_step_end + 1), profilers, markers)
        stack.callback(window.close)
        yield window


@contextlib.contextmanager
def _trace(path: Path) -> Iterator[None]:
    from torch import cuda, profiler

    kinds = profiler.ProfilerActivity
    activities = [kinds.CPU, kinds.CUDA] if cuda.is_initialized() else [kinds.CPU]  # type: ignore[no-untyped-call]
    path.parent.mkdir(parents=True, exist_ok=True)
    with _kineto_silent() if activities == [kinds.CPU] else contextlib.nullcontext():
        with profiler.profile(activities=activities, record_shapes=True) as profile:
            yield
        profile.export_chrome_trace(str(path))


def _kineto_silent() -> contextlib.AbstractContextManager[None]:
    """The profiler's library logs it as an error that a CPU run has no GPU. An exported level wins."""
    return exported({_KINETO_LEVEL: os.environ.get(_KINETO_LEVEL, 6)})


@contextlib.contextmanager
def _nsight() -> Iterator[None]:
    """What `nsys profile --capture-range=cudaProfilerApi` captures, with Megatron-Core's own NVTX ranges."""
    import torch
    from megatron.core.utils import configure_nvtx_profiling

    cuda: Any = torch.cuda
    with cuda.profiler.profile():
        configure_nvtx_profiling(True)
        yield
        configure_nvtx_profiling(False)


@contextlib.contextmanager
def _memory_history(path: Path) -> Iterator[None]:
    import torch

    memory: Any = torch.cuda.memory
    path.parent.mkdir(parents=True, exist_ok=True)
    memory._record_memory_history(stacks="python", max_entries=_MEMORY_EVENTS)
    try:
        yield
    finally:
        memory._dump_snapshot(str(path))
        memory._record_memory_history(enabled=None)
