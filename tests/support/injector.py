"""A real two-rank run that is stalled, killed and resumed from outside, by a clock of the injector's own."""

import os
import signal
import statistics
import time
from dataclasses import dataclass

from support import jobs, tiny
from support.runs import FORKS, free_port

STEPS, SAVE_EVERY, STALL_AFTER, STALL_S, KILL_AFTER, DOWN_S = 16, 10, 7, 2.5, 12, 0.5


@dataclass
class Injected:
    folder: object
    outputs: list
    """What each rank printed."""
    useful_s: float
    logging_s: float
    """From when the log appeared to when it last grew."""
    launch_to_exit_s: float


def _launch(words, outputs):
    shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_PORT": str(free_port()), "FAULT": "slow 1 1"}
    places = [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(2)]
    ranks = [FORKS.Process(target=jobs._rank, args=(*pair, words)) for pair in zip(outputs, places, strict=True)]
    for rank in ranks:
        rank.start()
    return ranks


def _watch(ranks, folder, growth, until=None):
    """When each step appeared in the metrics. It reads no time that the run wrote."""
    seen, count, size = {}, None, 0
    while any(rank.is_alive() for rank in ranks) and until not in seen:
        time.sleep(0.004)
        if (folder / "metrics.jsonl").exists():
            now = (folder / "metrics.jsonl").read_bytes().count(b"\n")
            if count is not None and now > count:
                seen |= dict.fromkeys(range(count + 1, now + 1), time.monotonic())
            count = now
            if size < (size := (folder / "train.log").stat().st_size):
                growth.append(time.monotonic())
    return seen


def run_with_faults(where):
    cfg, folder, outputs = tiny.llama(), where / "run", [where / f"rank{rank}.out" for rank in range(2)]
    cfg.model.num_layers, cfg.train.global_batch_size = 1, 4
    cfg.train.train_iters = cfg.scheduler.lr_decay_iters = STEPS
    cfg.checkpoint.save_interval, cfg.logger.log_throughput = SAVE_EVERY, True
    words, growth = list(map(str, jobs.command(cfg, folder, ranks=2))), []
    for output in outputs:
        output.touch()
    (warm := FORKS.Process(target=int)).start()
    warm.join()

    began, ranks = time.monotonic(), _launch(words, outputs)
    try:
        first = _watch(ranks, folder, growth, until=STALL_AFTER)
        time.sleep(0.2)
        os.kill(ranks[1].pid, signal.SIGSTOP)
        time.sleep(STALL_S)
        os.kill(ranks[1].pid, signal.SIGCONT)
        first |= _watch(ranks, folder, growth, until=KILL_AFTER)
        while not (folder / "checkpoints" / f"iter_{SAVE_EVERY:07d}").exists():
            assert ranks[0].is_alive(), outputs[0].read_text()
            time.sleep(0.01)
        for rank in ranks:
            rank.kill()
            rank.join()
        time.sleep(DOWN_S)
        ranks = _launch(words, outputs)
        second = _watch(ranks, folder, growth)
        assert [rank.exitcode for rank in ranks] == [0, 0], outputs[0].read_text()
    finally:
        for rank in ranks:
            rank.kill()
    ended = time.monotonic()

    # A step that was disturbed, or was a launch's first, is worth a usual one.
    taken = [first[step] - first[step - 1] for step in range(2, SAVE_EVERY + 1) if step != STALL_AFTER + 1]
    taken += [second[step] - second[step - 1] for step in range(SAVE_EVERY + 2, STEPS + 1)]
    useful = sum(taken) + (STEPS - len(taken)) * statistics.median(taken)
    return Injected(folder, [path.read_text() for path in outputs], useful, growth[-1] - growth[0], ended - began)
