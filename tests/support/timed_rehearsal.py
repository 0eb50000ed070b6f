"""In a rehearsal process: a step's timers, with events that all lie a millisecond apart."""


def settled_step(cfg, backend, ledger):
    import torch

    from perf_recipes.rehearsal.sampling import steps_to_settle
    from perf_recipes.runtime.trainer import training

    torch.cuda.Event.elapsed_time = lambda began, ended: 1.0
    with training(cfg, backend) as trainer:
        for _ in range(steps_to_settle(cfg)):
            calls = []
            ledger.observer = lambda kind, name, arguments, calls=calls: calls.append(kind)
            record = trainer.step()
        return record.timers_s, [kind for kind in calls if kind.startswith("host")]
