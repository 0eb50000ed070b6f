"""Traces of many cases, each made in a rehearsal process."""

import importlib
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from comparison.cases import Case
from comparison.trace import Trace
from perf_recipes.rehearsal import wheel
from perf_recipes.rehearsal.processes import Job, RehearsalError, run_jobs, warm_process

type Traces = dict[int, Trace | RehearsalError]
"""By rank."""


def batches(cases: Iterable[Case]) -> Iterator[Sequence[Case]]:
    """A few cases at a time that share a warm process, as the functions below require."""
    for _, group in itertools.groupby(sorted(cases, key=_warm_process), _warm_process):
        yield from itertools.batched(group, 4)


def _warm_process(case: Case) -> tuple[Any, ...]:
    return warm_process(case.cfg)


def ours(cases: Sequence[Case]) -> list[Traces]:
    return _trace("comparison.our_loop", cases, [()] * len(cases), preload=False)


def bridge(cases: Sequence[Case], adopted: Sequence[list[str]]) -> list[Traces]:
    """`adopted` has, for each case, the keys of which Bridge is to take our values."""
    return _trace("comparison.bridge_loop", cases, [(keys,) for keys in adopted], preload=True)


def _trace(module: str, cases: Sequence[Case], extras: Sequence[tuple[Any, ...]], preload: bool) -> list[Traces]:
    jobs = [
        Job(case.shortened(), rank, _call, (module, case, *extra))
        for case, extra in zip(cases, extras, strict=True)
        for rank in case.ranks
    ]
    results = iter(run_jobs(jobs, wheel.DEFAULT_VERSION, min(os.cpu_count() or 1, 8), module if preload else None))
    return [{rank: next(results) for rank in case.ranks} for case in cases]


def _call(cfg: Any, backend: Any, ledger: Any, module: str, *arguments: Any) -> Trace:
    """The module loads torch, so only a rehearsal process may import it."""
    return importlib.import_module(module).trace(cfg, backend, ledger, *arguments)
