"""`run_script.py`, with the fault that FAULT names: "KIND RANKS STEP", and STEP is the first that it strikes."""

import ctypes
import os
import resource
import signal
import sys
import time

from perf_recipes.cli import run_script


def hang():
    time.sleep(600)


def compile_holding_the_lock(trainer):
    """As HybridEP does: calls through PyDLL keep Python's interpreter lock. Once, for three hang limits."""
    del FAULTS["compile"]
    ctypes.PyDLL(None).sleep(int(3 * trainer.cfg.dist.hang_timeout_seconds))


def fill_disk():
    """Every file that torch writes is the device that is always full."""
    from torch.distributed.checkpoint.filesystem import FileSystem

    real = FileSystem.create_stream
    FileSystem.create_stream = lambda self, path, mode: real(self, "/dev/full" if "w" in mode else path, mode)


def exhaust_memory():
    import torch

    resource.setrlimit(resource.RLIMIT_AS, (2**36, 2**36))
    torch.empty(2**37, dtype=torch.uint8)


def poison(trainer):
    trainer.model[0].module.register_forward_hook(lambda module, inputs, losses: losses * float("nan"))


FAULTS = {
    "hang": lambda _: hang(),
    "compile": compile_holding_the_lock,
    "gibibyte": lambda _: FAULTS.pop("gibibyte") and b"x" * 2**30,
    "slow": lambda _: time.sleep(0.5),
    "raise": lambda _: 1 / 0,
    "nan": poison,
    "full": lambda _: fill_disk(),
    "memory": lambda _: exhaust_memory(),
    **{name: lambda _, name=name: os.kill(os.getpid(), signal.Signals[name]) for name in signal.Signals.__members__},
}


def lose_interface():
    """As on a cluster whose NCCL works and whose gloo does not."""
    from perf_recipes.runtime.run_log import RunLog

    real = RunLog.hosts
    RunLog.hosts = lambda *args: (real(*args), os.environ.update(GLOO_SOCKET_IFNAME="absent0"))


def inject(kind, rank, step):
    if kind == "interface":
        return lose_interface()
    from perf_recipes.runtime.trainer import Trainer

    real = Trainer.step

    def faulty_step(trainer, *args, **options):
        if os.environ["RANK"] in rank.split(",") and trainer.steps_done + 1 >= int(step) and kind in FAULTS:
            FAULTS[kind](trainer)
        return real(trainer, *args, **options)

    Trainer.step = faulty_step


def main(words):
    if fault := os.environ.get("FAULT"):
        inject(*fault.split())
    if status := run_script.main(words):
        sys.exit(status)


if __name__ == "__main__":
    main(sys.argv[1:])
