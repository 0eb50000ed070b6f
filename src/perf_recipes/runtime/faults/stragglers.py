"""Names a rank that keeps the others waiting.

Collectives give all ranks the same step time, so each measures something of its own. On a CPU that is the time it
spends not waiting. A GPU's host runs ahead of it and CUDA graphs hide its kernels, so there it is the time of a fixed
piece of work between steps, which finds a throttled or failing GPU but not a slow host or link.
"""

import collections
import statistics
import threading
import time
from collections.abc import Sequence

import torch
import torch.distributed as dist

from perf_recipes.runtime.faults import messages, waiting

_WINDOW_STEPS = {"cpu": 5, "cuda": 20}
_SLOW = {"cpu": 1.5, "cuda": 1.25}
_WINDOWS = 2  # in a row, before a rank is named
_SAMPLE_S = 0.01


class _WaitSampler:
    """Adds up the time that the calling thread spends in collectives."""

    def __init__(self) -> None:
        self.waited_s, self.ended = 0.0, threading.Event()
        threading.Thread(target=self._sample, args=(threading.get_ident(),), daemon=True).start()

    def _sample(self, thread: int) -> None:
        last = time.perf_counter()
        while not self.ended.wait(_SAMPLE_S):
            frame, before, last = waiting.frame_of(thread), last, time.perf_counter()
            if frame and waiting.is_in_wait(frame):
                self.waited_s += min(last - before, 3 * _SAMPLE_S)  # a longer gap is a pause of the whole process


def probe_s(device: torch.device) -> float:
    """About a millisecond of matmuls; the fastest of three tries."""
    square = torch.ones(2048, 2048, dtype=torch.bfloat16, device=device)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(4)]  # type: ignore[no-untyped-call]
    tall = square.repeat(8, 1)
    for mark in marks:
        tall @ square, tall @ square
        mark.record()
    marks[-1].synchronize()
    return float(min(marks[index].elapsed_time(marks[index + 1]) for index in range(3))) / 1000


class Stragglers:
    """Every rank calls `after_step` after each step, and `close` at the end."""

    def __init__(self, device: torch.device, stage: int, hosts: Sequence[str]) -> None:
        self._device, self._hosts, self._active = device, hosts, len(hosts) > 1
        self._stage = stage if device.type == "cpu" else 0  # the probe is the same work on every stage
        self._sampler = _WaitSampler() if self._active and device.type == "cpu" else None
        self._steps, self._since, self._waited_s = 0, time.perf_counter(), 0.0
        self._streaks: collections.Counter[int] = collections.Counter()

    def after_step(self) -> str | None:
        """A warning, when a rank has just been slow for long enough."""
        self._steps += 1
        if not self._active or self._steps % _WINDOW_STEPS[self._device.type]:
            return None
        table = torch.zeros(len(self._hosts), 2, device=self._device)
        table[dist.get_rank()] = torch.tensor([self._own_s(), self._stage])
        dist.all_reduce(table)
        ratios = slowness(*zip(*table.tolist(), strict=True))
        slow = {rank: ratio for rank, ratio in enumerate(ratios) if ratio >= _SLOW[self._device.type]}
        self._streaks = collections.Counter({rank: self._streaks[rank] + 1 for rank in slow})
        if not (named := [rank for rank in slow if self._streaks[rank] == _WINDOWS]):
            return None
        what = "its own work" if self._sampler else "a fixed matmul"
        return (
            f"slow rank: {messages.name_ranks(named, self._hosts)} has taken {slow[named[0]]:.1f}x as long as its "
            f"peers for {what}, over {_WINDOWS * _WINDOW_STEPS[self._device.type]} steps. Check that node's load and "
            "clocks."
        )

    def close(self) -> None:
        if self._sampler:
            self._sampler.ended.set()

    def _own_s(self) -> float:
        if not self._sampler:
            return probe_s(self._device)
        now, waited_s = time.perf_counter(), self._sampler.waited_s
        own_s = (now - self._since) - (waited_s - self._waited_s)
        self._since, self._waited_s = now, waited_s
        return own_s


def slowness(seconds: Sequence[float], stages: Sequence[float]) -> list[float]:
    """Each rank's time over the lower median of its pipeline stage, or of all ranks if it has a stage to itself."""
    by_stage = collections.defaultdict(list)
    for own, stage in zip(seconds, stages, strict=True):
        by_stage[stage].append(own)
    usual = {stage: statistics.median_low(times if times[1:] else seconds) for stage, times in by_stage.items()}
    return [own / max(usual[stage], 1e-9) for own, stage in zip(seconds, stages, strict=True)]
