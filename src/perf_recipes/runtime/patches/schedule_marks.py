"""Marks for combined 1F1B, which apply on either backend, and only while PyTorch's profiler records."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from perf_recipes.results import marks
from perf_recipes.runtime.patches.patch import Patch

_NODE = "megatron.core.pipeline_parallel.utils:ScheduleNode"
_WHY = "Combined 1F1B interleaves the two passes, and does not tell the config's timers where each begins."


def within(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with a range around each call."""

    def call(*args: Any, **options: Any) -> Any:
        with torch.profiler.record_function(name):
            return function(*args, **options)

    return call


PATCHES: tuple[Patch, ...] = (
    Patch(f"{_NODE}.forward", functools.partial(within, marks.FORWARD), _WHY),
    Patch(f"{_NODE}.backward", functools.partial(within, marks.BACKWARD), _WHY),
)
