"""Ends the whole job soon after one rank fails, dies or hangs, with one message that names that rank.

Ranks talk through the job's key-value store, which works when collectives do not. The first to know a cause posts
it, and every rank ends with that text. A rank that sees only a symptom calls the roll: each rank's listener thread
answers with what its training thread is doing. A rank that does not answer is dead or stopped, or is in a call that
holds Python's interpreter lock, as HybridEP is while it runs the compiler.
"""

import contextlib
import errno
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from perf_recipes.config import ConfigContainer
from perf_recipes.errors import ConfigError, TrainingError
from perf_recipes.runtime.faults import messages, waiting
from perf_recipes.runtime.faults.error_file import DISK_FULL, record_error
from perf_recipes.runtime.faults.roll_call import Roll, RollCall
from perf_recipes.runtime.faults.stops import Stops
from perf_recipes.runtime.run_log import RunLog

_LONGEST_ANSWER_S = 10.0
_PATIENCE = 4
"""For how many hang limits a rank may be silent while it starts, compiles, saves or evaluates."""


class Watchdog:
    """One rank's part. Get one from `guarded`."""

    def __init__(self, cfg: ConfigContainer, stops: Stops, log: RunLog) -> None:
        self._cfg, self._stops, self._log = cfg, stops, log
        self._rank, self._size, self._trainer = dist.get_rank(), dist.get_world_size(), threading.get_ident()
        # By default just ahead of NCCL's own timeout, whose message names no culprit.
        self._limit_s = cfg.dist.hang_timeout_seconds or 54.0 * cfg.dist.distributed_timeout_minutes
        self._answer_s = min(max(self._limit_s / 2, 2.0), _LONGEST_ANSWER_S)
        self._poll_s = min(max(self._size / 2000, 0.25), self._answer_s / 3)
        self._since, self._strict = time.monotonic(), False
        self._silent_since: dict[int, float] = {}
        self._ended, self._concluding = threading.Event(), threading.Lock()
        self.hosts: list[str] = [socket.gethostname()] * self._size
        if self._size > 1:
            dist.all_gather_object(self.hosts, socket.gethostname())
            runs = [time.time_ns()]  # a store may outlive a run
            dist.broadcast_object_list(runs)
            own_connection = dist.distributed_c10d._get_default_store().clone()
            self._store: Any = torch._C._distributed_c10d.PrefixStore(f"watchdog/{runs[0]}", own_connection)
            self._rolls = RollCall(self._store, self._rank, self._size, self._poll_s, self._answer_s)
            for duty in (self._listen, self._keep_time):
                threading.Thread(target=duty, daemon=True).start()

    def progressed(self, *, strict: bool) -> None:
        """Restart the clock. With `strict`, what comes next must end in time; otherwise ranks need only stay alive."""
        self._since, self._strict, self._silent_since = time.monotonic(), strict, {}

    def close(self) -> None:
        self._ended.set()

    def explain(self, error: Exception) -> str:
        """The job's first real error, given this rank's."""
        self._concluding.acquire()  # for good: from here this thread ends the process, unless another already is
        me = f"Rank {self._rank} ({self.hosts[self._rank]})"
        first_line = next(iter(str(error).splitlines()), "")
        if isinstance(error, TrainingError | ConfigError):
            own = str(error)
        elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            own = DISK_FULL
        elif messages.is_out_of_memory(error):
            own = f"{me} ran out of memory: {first_line} {messages.memory_advice(self._cfg)}"
        else:
            own = f"{me} failed: {type(error).__name__}: {first_line}"
        if self._size == 1:
            return own
        echo = not isinstance(error, TrainingError | ConfigError) and messages.is_lost_peer(error)
        cause = self._ask_store(lambda: self._post((echo and self._absent(self._rolls.call())) or own))
        if self._rank == 0:
            time.sleep(2 * self._poll_s)  # the store may live in this process, and the others have yet to read it
        return cause or own

    def _listen(self) -> None:
        answered = 0
        with contextlib.suppress(dist.DistError):  # the store's process has ended, which `_keep_time` will find
            while not self._ended.wait(self._poll_s):
                if (alarms := self._store.add("alarms", 0)) == answered:
                    continue
                answered = alarms
                if self._store.check(["cause"]):
                    cause = self._store.get("cause").decode()
                    if not self._ended.wait(2 * self._poll_s + 1):  # the training thread may end by itself
                        self._abort(cause, speak=False)
                    return
                self._rolls.answer(alarms - 1, **self._status())  # until there is a cause, each alarm is a roll

    def _keep_time(self) -> None:
        checked = 0.0
        while not self._ended.wait(self._poll_s):
            idle_s = time.monotonic() - max(self._since, checked)
            # torchrun answers a rank's death with SIGTERM to the others, which here would be a request to save.
            if idle_s > (min(self._limit_s, _LONGEST_ANSWER_S) if self._stops.signalled else self._limit_s):
                if cause := self._ask_store(self._diagnose):
                    self._abort(cause, speak=True)
                checked = time.monotonic()

    def _diagnose(self) -> str | None:
        since = self._since
        roll = self._rolls.call()
        if roll is None or self._since != since or self._ended.is_set():
            return None
        overdue = self._strict and time.monotonic() - since >= self._limit_s
        out_of_patience = self._note_silence(roll) >= _PATIENCE * self._limit_s
        if (overdue or out_of_patience) and (absent := self._absent(roll)):
            return self._post(absent)
        if not overdue:
            return None
        stalled = f"No step ended in {self._limit_s:g} s (dist.hang_timeout_seconds)"
        if not roll.busy:
            return self._post(f"{stalled}, and every rank is waiting in a collective. Suspect the network.")
        if roll.num_busy == self._size:
            return self._post(
                f"{stalled}; rank 0 is in {roll.place}. Raise dist.hang_timeout_seconds only if steps really take "
                "that long."
            )
        culprits = messages.name_ranks(roll.busy, self.hosts, roll.num_busy)
        return self._post(f"{stalled}: the others are waiting for {culprits}, which hangs in {roll.place}.")

    def _note_silence(self, roll: Roll) -> float:
        """The longest that any rank has now been silent. It is named at once, in case something else ends the job."""
        now, before = time.monotonic(), self._silent_since
        self._silent_since = {rank: before.get(rank, now) for rank in roll.silent}
        speaker = roll.summarized_by if 0 in roll.silent else 0
        if not self._strict and self._silent_since.keys() - before.keys() and self._rank == speaker:
            self._log.warning(
                f"no response from {messages.name_ranks(roll.silent, self.hosts, roll.num_silent)}, which may be "
                f"compiling or may have stopped. The job ends if this lasts another {_PATIENCE * self._limit_s:g} s"
            )
        return now - min(self._silent_since.values(), default=now)

    def _status(self) -> dict[str, Any]:
        frame = waiting.frame_of(self._trainer)
        in_wait = frame is not None and waiting.is_in_wait(frame)
        return {"waiting": in_wait or waiting.has_unfinished_collective(), "place": frame and waiting.place(frame)}

    def _absent(self, roll: Roll | None) -> str | None:
        if not roll or not roll.silent:
            return None
        return (
            f"No answer from {messages.name_ranks(roll.silent, self.hosts, roll.num_silent)}: killed, stopped, or cut "
            "off from the network. The kernel kills a process when its node runs out of memory; see that node's logs."
        )

    def _post(self, cause: str) -> str:
        """Returns the cause that was posted first."""
        first: bytes = self._store.compare_set("cause", "", cause)
        self._store.add("alarms", 1)
        return first.decode()

    def _ask_store(self, question: Callable[[], str | None]) -> str | None:
        """A store whose process is stopped neither answers nor fails, so it is asked from a thread that can be left."""
        result: list[str | None] = []

        def ask() -> None:
            with contextlib.suppress(dist.DistError):
                result.append(question())

        (asking := threading.Thread(target=ask, daemon=True)).start()
        for _ in range(round((3 * self._answer_s + self._size / 100) / self._poll_s)):  # this process may stand still
            asking.join(self._poll_s)
        if result:
            return result[0]
        return (
            f"No answer from the job's rendezvous store, on the node of {messages.name_ranks([0], self.hosts)}: that "
            "rank or its launcher was killed, stopped, or cut off from the network."
        )

    def _abort(self, cause: str, *, speak: bool) -> None:
        """The training thread is stuck in a call that cannot be interrupted."""
        if self._ended.is_set() or not self._concluding.acquire(blocking=False):
            return
        with contextlib.suppress(OSError):
            self._log.failure(cause)
            record_error(TrainingError(cause))
            if speak or self._rank == 0:
                print(f"error: {cause}", file=sys.stderr, flush=True)
        time.sleep(2 * self._poll_s)
        os._exit(1)


@contextlib.contextmanager
def guarded(cfg: ConfigContainer, stops: Stops, log: RunLog) -> Iterator[Watchdog]:
    """Watch the job, and turn any error into a `TrainingError` with its first cause. Every rank must enter it."""
    watchdog = Watchdog(cfg, stops, log)
    try:
        yield watchdog
    except Exception as error:
        _fail(error, watchdog.explain(error))
    finally:
        watchdog.close()


def _fail(error: Exception, cause: str) -> NoReturn:
    if cause == str(error):
        raise error
    if type(error).__name__ in cause and not isinstance(error, TrainingError):  # the first error, so worth its trace
        traceback.print_exception(error)
    raise TrainingError(cause) from error
