"""Requests to save and exit: signals and limits."""

import contextlib
import enum
import signal
import threading
import time
from collections.abc import Iterator

from perf_recipes.config import ConfigContainer
from perf_recipes.resolve.saving import unsavable


class Reason(enum.Enum):
    """Why a run stops before its last step. Ranks vote for one by its place in this list."""

    SIGTERM = "SIGTERM"
    SIGUSR1 = "SIGUSR1"
    TIME = "train.exit_duration_in_mins"
    INTERVAL = "train.exit_interval"


class Stops:
    """What this rank has been asked. It acts only on what all ranks have agreed, through the step's last collective."""

    def __init__(self, cfg: ConfigContainer) -> None:
        minutes = cfg.train.exit_duration_in_mins
        self._deadline = None if minutes is None else time.monotonic() + 60 * minutes
        self._interval = cfg.train.exit_interval
        self.signalled: Reason | None = None

    def wanted(self, step: int) -> Reason | None:
        """At the end of `step`."""
        if self.signalled:
            return self.signalled
        if self._deadline is not None and time.monotonic() >= self._deadline:
            return Reason.TIME
        return Reason.INTERVAL if self._interval and step % self._interval == 0 else None


def is_worth_saving(cfg: ConfigContainer) -> bool:
    """A cluster benchmark on synthetic tokens is not worth terabytes of disk."""
    wanted = cfg.checkpoint.save_interval or cfg.dataset.kind != "mock" or cfg.target.proxy == "local"
    return bool(wanted) and not unsavable(cfg)


def expects_to_save(cfg: ConfigContainer) -> bool:
    """Whether it can come to a save without SIGUSR1, which no launcher sends to a benchmark."""
    return bool(is_worth_saving(cfg) or cfg.train.exit_interval or cfg.train.exit_duration_in_mins is not None)


def _signals(cfg: ConfigContainer, own_data: bool) -> list[Reason]:
    if unsavable(cfg):
        return []
    return [Reason.SIGUSR1, Reason.SIGTERM] if own_data or is_worth_saving(cfg) else [Reason.SIGUSR1]


@contextlib.contextmanager
def listening(cfg: ConfigContainer, *, own_data: bool = False) -> Iterator[Stops]:
    """Take over the signals until the run ends. Python allows that only in the main thread."""
    stops = Stops(cfg)

    def note(number: int, frame: object) -> None:
        stops.signalled = Reason(signal.Signals(number).name)

    with contextlib.ExitStack() as undo:
        for reason in _signals(cfg, own_data) if threading.current_thread() is threading.main_thread() else ():
            number = signal.Signals[reason.value]
            undo.callback(signal.signal, number, signal.signal(number, note) or signal.SIG_DFL)
        yield stops
