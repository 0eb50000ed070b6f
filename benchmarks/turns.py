"""Training loops that take their steps in turn, each in a process of its own.

A process's peak memory is then its loop's, and a change in the machine's speed falls on all of them.
"""

import contextlib
import dataclasses
import logging
import math
import multiprocessing
import os
import resource
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from unittest import mock

import torch

from perf_recipes.config import ConfigContainer
from perf_recipes.runtime.backends.portable.allocator import keep_freed_memory

type AfterStep = Callable[[float], None]
type Loop = Callable[[ConfigContainer, torch.device, AfterStep], object]
"""Trains for as long as it is let, and gives `after_step` each loss."""


@dataclasses.dataclass(frozen=True)
class Rules:
    """How the loops are timed."""

    device: str
    threads: int
    warmup: int
    repeats: int
    cpu_time: bool = False
    start_together: bool = False
    """Let the loops build and compile at once, which takes their memory at once."""
    deadline: float | None = None
    """On the monotonic clock. A loop that has not answered by then has no result."""


@dataclasses.dataclass
class Result:
    """One loop's measurements, or why it has none."""

    step_s: list[float] = dataclasses.field(default_factory=list)
    peak_mib: float = math.nan
    error: str | None = None


def stepping(contender: Callable, cfg: ConfigContainer, device: torch.device, after_step: AfterStep) -> None:
    """The loop of a context manager that gives a function for one step."""
    with contender(cfg, device) as step:
        while True:
            after_step(step())


def _resident_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


class _Turn:
    """Answers each request with one step's time and the peak memory so far."""

    def __init__(self, pipe: Connection, rules: Rules) -> None:
        self._pipe, self._on_gpu = pipe, rules.device == "cuda"
        self._clock = time.process_time if rules.cpu_time else time.perf_counter
        self._idle_mib = _resident_mib()
        self._wait()

    def _wait(self) -> None:
        self._pipe.recv()
        self._counts = False  # the first step takes back the memory that was handed to the others
        self._began = self._clock()

    def after_step(self, loss: float) -> None:
        if self._on_gpu:
            torch.cuda.synchronize()
        elapsed = self._clock() - self._began
        if not math.isfinite(loss):
            raise ArithmeticError(f"the loss is {loss}")
        if not self._counts:
            self._counts, self._began = True, self._clock()
            return
        if self._on_gpu:
            torch.cuda.empty_cache()
        peak_mib = torch.cuda.max_memory_allocated() / 2**20 if self._on_gpu else _resident_mib() - self._idle_mib
        self._pipe.send((elapsed, peak_mib))
        self._wait()


def _serve(pipe: Connection, loop: Loop, cfg: ConfigContainer, rules: Rules) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # standard output is for the report alone
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(rules.threads)
    torch.manual_seed(0)
    keep_freed_memory()  # our runtime does this by itself, and any peer could
    device = torch.device("cuda", 0) if rules.device == "cuda" else torch.device("cpu")
    try:
        loop(cfg, device, _Turn(pipe, rules).after_step)
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {error}")


@contextlib.contextmanager
def _started(loop: Loop, cfg: ConfigContainer, rules: Rules) -> Iterator[Connection]:
    # A process that has touched CUDA cannot fork, and its libraries read the recipe's variables as they load.
    processes = multiprocessing.get_context("spawn" if rules.device == "cuda" else "forkserver")
    ours, theirs = processes.Pipe()
    process = processes.Process(target=_serve, args=(theirs, loop, cfg, rules))
    with mock.patch.dict(os.environ, {name: str(value) for name, value in cfg.env_vars.items()}):
        process.start()
    theirs.close()
    try:
        yield ours
    finally:
        process.kill()
        process.join()


def _answer(pipe: Connection, asked: bool, deadline: float | None) -> tuple[float, float] | str:
    try:
        if not asked:
            pipe.send("step")
        return pipe.recv() if pipe.poll(deadline and max(deadline - time.monotonic(), 0)) else "the time ran out"
    except (EOFError, ConnectionError):
        return "its process died"


def take_turns(loops: dict[str, Loop], cfg: ConfigContainer, rules: Rules) -> dict[str, Result]:
    """Every loop's result on one model."""
    results = {name: Result() for name in loops}
    with contextlib.ExitStack() as stack:
        pipes = {name: stack.enter_context(_started(loop, cfg, rules)) for name, loop in loops.items()}
        for pipe in pipes.values() if rules.start_together else ():
            with contextlib.suppress(ConnectionError):  # `_answer` reports it
                pipe.send("step")
        for turn in range(rules.warmup + rules.repeats):
            for name in list(pipes)[:: -1 if turn % 2 else 1]:
                reply = _answer(pipes[name], rules.start_together and not turn, rules.deadline)
                if isinstance(reply, str):
                    results[name] = Result(error=reply.splitlines()[0])
                    del pipes[name]
                elif turn >= rules.warmup:
                    results[name].step_s.append(reply[0])
                    results[name].peak_mib = reply[1]
    return results
