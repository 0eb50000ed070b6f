"""In a rehearsal process: our loop, with all that surrounds it in a real run."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from comparison import facts
from comparison.cases import LOOP_KEYS, Case
from comparison.trace import Trace
from comparison.tracer import Built, Tracer, before_cuda
from perf_recipes.config import ConfigContainer
from perf_recipes.rehearsal.ledger import Ledger
from perf_recipes.runtime import distributed
from perf_recipes.runtime.backends.base import Backend
from perf_recipes.runtime.checkpoints import resume
from perf_recipes.runtime.distributed import from_first_rank
from perf_recipes.runtime.environment import exported, own_gpu_only
from perf_recipes.runtime.faults.stops import Stops
from perf_recipes.runtime.run_log import RunLog
from perf_recipes.runtime.supervision import supervise
from perf_recipes.runtime.trainer import Trainer


def trace(cfg: ConfigContainer, backend: Backend, ledger: Ledger, case: Case) -> Trace:
    """A rehearsal's job, for the case's shortened config."""
    tracer, take_steps = Tracer(cfg, backend.ranks, ledger, case.steps), Trainer.steps
    tracer.trace.facts |= {key: facts.text(case.cfg.get(key)) for key in LOOP_KEYS}

    def steps(trainer: Trainer, stops: Stops) -> Iterator[Any]:
        def describe() -> None:
            tracer.trace.facts |= facts.of_run(trainer.model, trainer.optimizer, trainer.schedule, tracer.environment)
            tracer.trace.facts |= facts.schedule_lengths(trainer.schedule, 1)

        if not case.steps:
            describe()
            raise Built
        tracer.end_phase()
        for record in take_steps(trainer, stops):
            if record.step == case.steps:
                describe()
            try:
                yield record
            finally:
                tracer.end_phase()

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(Trainer, "steps", steps))
        for module in (distributed, resume):
            stack.enter_context(mock.patch.object(module, "from_first_rank", _as_if_first))
        stack.enter_context(exported(cfg.env_vars))
        with before_cuda():
            stack.enter_context(own_gpu_only(cfg, backend.ranks))
        log = RunLog(cfg, backend.ranks, Path(stack.enter_context(tempfile.TemporaryDirectory())), None, None)
        with contextlib.suppress(Built):
            supervise(cfg, backend, Stops(cfg), log)  # its losses mean nothing, and are kept nowhere
    return tracer.finish()


def _as_if_first(compute: Callable[[], Any]) -> Any:
    """The broadcast is made, but no first rank is there to send anything."""
    from_first_rank(compute)
    return compute()
