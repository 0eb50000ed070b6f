"""A process that a launcher started ends with it. One that is killed outright cannot pass the signal on."""

import os
import signal
import threading
import time

LAUNCHER = "PERF_RECIPES_LAUNCHER_PID"
"""Set by `perf-recipes run` for its child, which may start only after it has died."""


def end_with_launcher() -> None:
    """It does nothing for a process that was started by hand, which may outlive its shell."""
    named = os.environ.pop(LAUNCHER, None)
    if named or "TORCHELASTIC_RUN_ID" in os.environ:
        threading.Thread(target=_watch, args=(int(named or os.getppid()),), name="launcher", daemon=True).start()


def _watch(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGKILL)
