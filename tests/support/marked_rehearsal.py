"""In a rehearsal process: the work of each step up to and after graph capture, with or without a profile's marks."""

import contextlib


def tallies(cfg, backend, ledger, with_marks):
    from perf_recipes.rehearsal.measure import steps_to_settle
    from perf_recipes.runtime.trainer import training
    from perf_recipes.runtime.watching.marking import marked

    found = []
    with training(cfg, backend) as trainer, marked(trainer) if with_marks else contextlib.nullcontext():
        ledger.take()
        for _ in range(steps_to_settle(cfg)):
            trainer.step()
            found.append(ledger.take()[0])
    return found
