"""In a rehearsal process: a run whose first step overflows its token budget."""

import io
import logging


def warnings_of_run(cfg, backend, ledger, folder):
    from megatron.core.transformer.moe.paged_stash import PagedStashRunner

    from perf_recipes.runtime.faults.stops import Stops
    from perf_recipes.runtime.run_log import RunLog
    from perf_recipes.runtime.supervision import supervise

    logging.disable(logging.NOTSET)
    logging.root.setLevel(logging.WARNING)  # as in a real run
    outcomes = iter([(0, 3, 0), (0, 0, 0)])
    PagedStashRunner.check_moe_overflow = lambda runner: next(outcomes)
    (folder / "environment.json").write_text("{}")
    supervise(cfg, backend, Stops(cfg), RunLog(cfg, backend.ranks, folder, text := io.StringIO(), None))
    return [line for line in text.getvalue().splitlines(keepends=True) if "warning: " in line]
