"""Asks every rank what it is doing, through the job's key-value store, which works when collectives do not.

A roll costs the store a few small requests from each rank. One caller reads all the answers and leaves a summary for
the others. Waits are counted in polls and not in seconds, so that time for which this process itself stood still is
not held against anyone.
"""

import json
import time
from dataclasses import asdict, dataclass
from typing import Any

from perf_recipes.runtime.faults.messages import LISTED


@dataclass(frozen=True, slots=True)
class Roll:
    """The outcome. The lists hold the lowest few ranks of their kind."""

    silent: list[int]
    num_silent: int
    busy: list[int]
    """Those that answered, and are not waiting in a collective."""
    num_busy: int
    place: str | None
    """Where the first busy rank is."""
    summarized_by: int


class RollCall:
    """One rank's part. A listener that finds the store's `alarms` raised calls `answer`."""

    def __init__(self, store: Any, rank: int, size: int, poll_s: float, answer_s: float) -> None:
        self._store, self._rank, self._size, self._poll_s = store, rank, size, poll_s
        self._polls = round(answer_s / poll_s)

    def answer(self, roll: int, *, waiting: bool, place: str | None) -> None:
        self._store.append(f"answers/{roll}", json.dumps([self._rank, waiting, place]) + "\n")
        self._store.add(f"answered/{roll}", 1)

    def call(self) -> Roll | None:
        """Ranks that call at about the same time share one roll. `None` if the rank that summarizes it falls silent."""
        roll = self._store.add("rolls ended", 0)
        if self._store.add(f"callers/{roll}", 1) == 1:
            self._store.append(f"answers/{roll}", "")
            self._store.add("alarms", 1)
        summary = f"summary/{roll}"
        for _ in range(self._polls):
            if self._store.add(f"answered/{roll}", 0) >= self._size or self._store.check([summary]):
                break
            if self._store.check(["cause"]):
                return None
            time.sleep(self._poll_s)
        self._store.compare_set("rolls ended", str(roll), str(roll + 1))
        if self._store.add(f"summarizers/{roll}", 1) == 1:
            self._store.set(summary, json.dumps(asdict(self._summarize(roll))))
            self._store.delete_key(f"answers/{roll}")
        for _ in range(self._polls):
            if self._store.check([summary]):
                return Roll(**json.loads(self._store.get(summary)))
            time.sleep(self._poll_s)
        return None

    def _summarize(self, roll: int) -> Roll:
        lines = map(json.loads, self._store.get(f"answers/{roll}").splitlines())
        answers = {rank: (waiting, place) for rank, waiting, place in lines}
        silent = [rank for rank in range(self._size) if rank not in answers and rank != self._rank]
        busy = sorted(rank for rank, (waiting, _) in answers.items() if not waiting)
        place = answers[busy[0]][1] if busy else None
        return Roll(silent[:LISTED], len(silent), busy[:LISTED], len(busy), place, self._rank)
