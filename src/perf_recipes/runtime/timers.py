"""Where a step's time goes, without waiting for the GPU.

Megatron-Core's own timers synchronize the GPU at each start and stop, which changes what they measure. These put events
in its stream, and read them once the step has ended.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch

from perf_recipes.config import ConfigContainer

DATA, PASSES, OPTIMIZER = "batch-generator", "forward-backward", "optimizer"
_FROM_SCHEDULE = ("forward-compute", "backward-compute")


class _Timer:
    """Has the methods that Megatron-Core's schedules call."""

    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._marks: list[Any] = []

    def start(self, barrier: bool = False) -> None:
        if self._on_gpu:
            self._marks.append(event := torch.cuda.Event(enable_timing=True))  # type: ignore[no-untyped-call]
            event.record()
        else:
            self._marks.append(time.perf_counter())

    stop = start

    def seconds(self) -> float:
        spans = zip(self._marks[::2], self._marks[1::2], strict=True)
        return float(sum(began.elapsed_time(ended) / 1000 if self._on_gpu else ended - began for began, ended in spans))


class _Ignored:
    def start(self, barrier: bool = False) -> None:
        pass

    stop = start


class StepTimers:
    """This rank's timers. At level 0 it has none."""

    def __init__(self, cfg: ConfigContainer, config: Any, device: torch.device) -> None:
        self._on_gpu, level = device.type == "cuda", cfg.logger.timing_log_level
        self._wanted = [DATA, PASSES, OPTIMIZER] if level else []
        self._timers: dict[str, _Timer] = {}
        # A replayed graph runs none of the schedule's Python, and combined 1F1B runs the two passes at once.
        apart = cfg.model.cuda_graph_impl != "full_iteration" and not cfg.comm_overlap.overlap_moe_expert_parallel_comm
        if level == 2 and apart:
            self._wanted += _FROM_SCHEDULE
            config.timers = self._for_schedule

    @contextlib.contextmanager
    def timing(self, name: str) -> Iterator[None]:
        (timer := self._timer(name)).start()
        yield
        timer.stop()

    def take(self) -> dict[str, float]:
        """The seconds since the last call. The GPU must have finished the work."""
        timers, self._timers = self._timers, {}
        return {name: timer.seconds() for name, timer in timers.items()}

    def discard(self) -> None:
        self._timers = {}

    def _for_schedule(self, name: str, log_level: int | None = None) -> _Timer | _Ignored:
        return self._timer(name) if name in _FROM_SCHEDULE else _Ignored()

    def _timer(self, name: str) -> _Timer | _Ignored:
        if name not in self._wanted:
            return _Ignored()
        return self._timers.setdefault(name, _Timer(self._on_gpu and name != DATA))  # batches are the host's work
