"""torchrun, but the ranks get the time they need to save, and it ends with a sentence and their status.

Plain torchrun kills its ranks 30 s after a SIGTERM, reports every other status as 1, and adds a traceback of itself.
"""

import contextlib
import logging
import os
import signal
import sys

import psutil

from perf_recipes.cli.orphans import end_with_launcher
from perf_recipes.cli.status import BAD_INPUT, FAILED, STOPPED
from perf_recipes.runtime import machine
from perf_recipes.runtime.loading import collector_paused


def _pass_on(number: int, frame: object) -> None:
    if not (ranks := psutil.Process().children()):
        print(f"The run was stopped by {signal.Signals(number).name} before it began.", file=sys.stderr)
        sys.exit(FAILED)
    for rank in ranks:
        with contextlib.suppress(psutil.NoSuchProcess):
            rank.send_signal(number)


def main() -> int:
    end_with_launcher()
    wanted = os.environ.get(machine.EXPECTED_GPUS, "")
    if wanted.isdecimal() and (seen := machine.visible_gpus()) < int(wanted):  # before waiting for the other nodes
        print(
            f"error: On node {machine.node_name()} the job sees {seen or 'no'} GPU{'s' * (seen > 1)}, but needs "
            f"{wanted}. Check nvidia-smi there, and that the job is allocated GPUs (GRES on Slurm, --runtime-class on "
            "Kubernetes).",
            file=sys.stderr,
        )
        return FAILED
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, _pass_on)
    with collector_paused():
        from torch.distributed.elastic.multiprocessing.api import SignalException
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
        from torch.distributed.run import main as torchrun

    # It would call a rank that saved and stopped a failure. The sentences below say how the run ended.
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    try:
        torchrun(["--signals-to-handle=SIGINT,SIGHUP,SIGQUIT", *sys.argv[1:]])
    except ChildFailedError as error:
        if any(failure.exitcode == STOPPED for failure in error.failures.values()):
            return STOPPED
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0:
            print(f"The run failed: rank {rank} was killed by {failure.signal_name()}.", file=sys.stderr)
        elif isinstance(failure.message, dict):  # from the rank's error file
            print(f"The run failed: {failure.message['message']}", file=sys.stderr)
        elif failure.exitcode == BAD_INPUT:
            return BAD_INPUT
        else:
            print(f"The run failed: rank {rank} ended with status {failure.exitcode}.", file=sys.stderr)
        return FAILED
    except SignalException as error:
        print(f"The run was stopped by {error.sigval.name}.", file=sys.stderr)
        return FAILED
    return 0


if __name__ == "__main__":
    sys.exit(main())
