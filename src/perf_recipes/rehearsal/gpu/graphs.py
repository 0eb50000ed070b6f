"""CUDA graphs. Capture runs the code and counts nothing; each replay counts what was captured."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from perf_recipes.rehearsal.gpu.driver import Stream, nothing
from perf_recipes.rehearsal.ledger import LEDGER, Pool, Tally

_pools: defaultdict[object, Pool] = defaultdict(Pool)
_handles = itertools.count(1)


def _new_handle() -> tuple[int, int]:
    return next(_handles), 0


class CUDAGraph:
    """A graph, as the tally of its work and a share in a memory pool."""

    register_generator_state = instantiate = nothing

    def __init__(self, keep_graph: bool = False) -> None:
        self._work: Tally | None = None
        self._handle: object = None
        self._outside = Tally()

    def capture_begin(self, pool: object = None, **options: Any) -> None:
        LEDGER.refuse_in_capture()
        self._handle = pool or _new_handle()
        LEDGER.capturing, LEDGER.pool = True, _pools[self._handle]
        LEDGER.pool.graphs += 1
        self._outside, LEDGER.tally = LEDGER.tally, Tally()
        LEDGER.issued("graph", "begin capture", self)

    def capture_end(self) -> None:
        self._work, LEDGER.tally = LEDGER.tally, self._outside
        LEDGER.capturing, LEDGER.pool = False, None
        LEDGER.tally.events["graph captures"] += 1
        LEDGER.issued("graph", "end capture", self)

    def replay(self) -> None:
        if self._work is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        LEDGER.tally.add(self._work)
        LEDGER.tally.events["graph replays"] += 1
        LEDGER.issued("graph", "replay", self)

    def pool(self) -> object:
        return self._handle

    def reset(self) -> None:
        if self._handle is not None:
            _pools[self._handle].graphs -= 1
            LEDGER.allocate(0, _pools[self._handle])
            LEDGER.issued("graph", "free")
        self._work = self._handle = None

    __del__ = reset


@contextlib.contextmanager
def _capture(graph: CUDAGraph, pool: object = None, stream: Stream | None = None, **options: Any) -> Iterator[None]:
    with stream or Stream():
        graph.capture_begin(pool)
        try:
            yield
        finally:
            graph.capture_end()


def install() -> None:
    """Replace torch's graph API."""
    for module in (torch.cuda, torch.cuda.graphs):
        vars(module).update(
            CUDAGraph=CUDAGraph,
            graph=_capture,
            graph_pool_handle=_new_handle,
            is_current_stream_capturing=lambda: LEDGER.capturing,
        )
    vars(torch._C).update(
        _graph_pool_handle=_new_handle,
        _cuda_beginAllocateCurrentThreadToPool=lambda device, handle: setattr(LEDGER, "pool", _pools[handle]),
        _cuda_endAllocateToPool=lambda device, handle: setattr(LEDGER, "pool", None),
    )
