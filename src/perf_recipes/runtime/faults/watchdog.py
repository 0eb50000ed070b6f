"""Ends the whole job soon after one rank fails, dies or hangs, with one message that names that rank.

Ranks talk through the job's key-value store, which works when collectives do not. The first to know a cause posts
it, and every rank ends with that text. A rank that sees only a symptom calls the roll: each rank's listener thread
answers with what its training thread is doing, and a rank that does not answer is dead or stopped.
"""

import contextlib
import errno
import json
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
from perf_recipes.runtime.faults.stops import Stops

_LONGEST_ANSWER_S = 10.0


class Watchdog:
    """One rank's part. Get one from `guarded`."""

    def __init__(self, cfg: ConfigContainer, stops: Stops, last_words: Callable[[str], None]) -> None:
        self._cfg, self._stops, self._last_words = cfg, stops, last_words
        self._rank, self._size, self._trainer = dist.get_rank(), dist.get_world_size(), threading.get_ident()
        # By default just ahead of NCCL's own timeout, whose message names no culprit.
        self._limit_s = cfg.dist.hang_timeout_seconds or 54.0 * cfg.dist.distributed_timeout_minutes
        self._answer_s = min(max(self._limit_s / 2, 2.0), _LONGEST_ANSWER_S)
        self._poll_s = min(max(self._size / 2000, 0.25), self._answer_s / 3)
        self._since, self._strict = time.monotonic(), False
        self._ended, self._concluding = threading.Event(), threading.Lock()
        self.hosts: list[str] = [socket.gethostname()] * self._size
        if self._size > 1:
            dist.all_gather_object(self.hosts, socket.gethostname())
            runs = [time.time_ns()]  # a store may outlive a run
            dist.broadcast_object_list(runs)
            own_connection = dist.distributed_c10d._get_default_store().clone()
            self._store: Any = torch._C._distributed_c10d.PrefixStore(f"watchdog/{runs[0]}", own_connection)
            for duty in (self._listen, self._keep_time):
                threading.Thread(target=duty, daemon=True).start()

    def progressed(self, *, strict: bool) -> None:
        """Restart the clock. With `strict`, what comes next must end in time; otherwise ranks need only stay alive."""
        self._since, self._strict = time.monotonic(), strict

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
        cause = self._ask_store(lambda: self._post((echo and self._absent(self._roll_call())) or own))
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
                roll = alarms - 1  # until there is a cause, each alarm is a roll
                self._store.append(f"answers/{roll}", json.dumps({"rank": self._rank, **self._status()}) + "\n")
                self._store.add(f"answered/{roll}", 1)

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
        answers = self._roll_call()
        if self._since != since or self._ended.is_set():
            return None
        if absent := self._absent(answers):
            return self._post(absent)
        if not self._strict or time.monotonic() - since < self._limit_s:
            return None
        stalled = f"No step ended in {self._limit_s:g} s (dist.hang_timeout_seconds)"
        busy = [rank for rank, answer in answers.items() if not answer["waiting"]]
        if not busy:
            return self._post(f"{stalled}, and every rank is waiting in a collective. Suspect the network.")
        if len(busy) == self._size:
            return self._post(
                f"{stalled}; rank 0 is in {answers[0]['place']}. Raise the limit if steps take that long."
            )
        culprits = messages.name_ranks(busy, self.hosts)
        return self._post(
            f"{stalled}: the others are waiting for {culprits}, which hangs in {answers[busy[0]]['place']}."
        )

    def _status(self) -> dict[str, Any]:
        frame = waiting.frame_of(self._trainer)
        in_wait = frame is not None and waiting.is_in_wait(frame)
        return {"waiting": in_wait or waiting.has_unfinished_collective(), "place": frame and waiting.place(frame)}

    def _roll_call(self) -> dict[int, dict[str, Any]]:
        """Ranks that call at about the same time share one roll, so the store sees a few requests from each."""
        roll = self._store.add("rolls ended", 0)
        if self._store.add(f"callers/{roll}", 1) == 1:
            self._store.set(f"answers/{roll}", "")
            self._store.add("alarms", 1)
        deadline = time.monotonic() + self._answer_s
        while self._store.add(f"answered/{roll}", 0) < self._size and time.monotonic() < deadline:
            if self._store.check(["cause"]):
                break
            time.sleep(self._poll_s)
        self._store.compare_set("rolls ended", str(roll), str(roll + 1))
        answers = map(json.loads, self._store.get(f"answers/{roll}").splitlines())
        return {answer["rank"]: answer for answer in sorted(answers, key=lambda answer: answer["rank"])}

    def _absent(self, answers: dict[int, dict[str, Any]]) -> str | None:
        if not (silent := [rank for rank in range(self._size) if rank not in answers and rank != self._rank]):
            return None
        return (
            f"No answer from {messages.name_ranks(silent, self.hosts)}: killed, stopped, or cut off from the network. "
            "The kernel kills a process when its node runs out of memory; see that node's logs."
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
        asking.join(2 * self._answer_s + self._size / 100)
        if result:
            return result[0]
        return (
            f"No answer from the job's store, on the node of {messages.name_ranks([0], self.hosts)}: that rank or its "
            "launcher was killed, stopped, or cut off from the network."
        )

    def _abort(self, cause: str, *, speak: bool) -> None:
        """The training thread is stuck in a call that cannot be interrupted."""
        if self._ended.is_set() or not self._concluding.acquire(blocking=False):
            return
        with contextlib.suppress(OSError):
            self._last_words(cause)
            record_error(TrainingError(cause))
            if speak or self._rank == 0:
                print(f"error: {cause}", file=sys.stderr, flush=True)
        time.sleep(2 * self._poll_s)
        os._exit(1)


@contextlib.contextmanager
def guarded(cfg: ConfigContainer, stops: Stops, last_words: Callable[[str], None]) -> Iterator[Watchdog]:
    """Watch the job, and turn any error into a `TrainingError` with its first cause. Every rank must enter it."""
    watchdog = Watchdog(cfg, stops, last_words)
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
