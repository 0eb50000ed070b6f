"""Kill a run at random moments until it finishes."""

import random
import time

from support import tiny
from support.commands import metrics
from support.jobs import Job, assert_identical, command, finish


def _config(steps):
    cfg = tiny.deepseek()
    cfg.model.update(expert_model_parallel_size=2, moe_router_force_load_balancing=True)
    cfg.train.train_iters = cfg.scheduler.lr_decay_iters = steps
    cfg.checkpoint.update(save_interval=1, most_recent_k=2)
    return cfg


def _await(job, words, count=1):
    while job.output.count(words) < count and all(process.is_alive() for process in job.processes):
        time.sleep(0.005)


def kill_and_resume(folder, kills, seed):
    """Returns how many kills struck a live run, and how many of those left a partial save or deletion."""
    steps, chance = 2 + 2 * kills, random.Random(seed)
    finish(_config(steps), folder / "whole", ranks=2)
    step_s = max(row["step_s"] for row in metrics(folder / "whole")[1:])
    struck = mid_save = 0
    for _ in range(kills):
        job = Job(command(_config(steps), folder / "cut", ranks=2), ranks=2)
        _await(
            job,
            *chance.choice([("parameters;", 1), ("saving checkpoint", 1), ("scheduled an", 1), ("scheduled an", 2)]),
        )
        time.sleep(chance.uniform(0, step_s))
        struck += all(process.is_alive() for process in job.processes)
        victim = chance.choice(job.processes)
        victim.kill()
        time.sleep(chance.uniform(0, 0.2))  # the other rank goes on for a moment, as under a launcher
        job.kill()
        mid_save += any((folder / "cut" / "checkpoints").glob(".partial-*"))
        assert "damaged" not in job.output
    assert "damaged" not in finish(_config(steps), folder / "cut", ranks=2)
    whole, cut = ([(row["step"], row["loss"]) for row in metrics(folder / name)] for name in ("whole", "cut"))
    assert cut == whole and [step for step, _ in cut] == list(range(1, steps + 1))
    assert_identical(folder / "cut", folder / "whole")
    return struck, mid_save
