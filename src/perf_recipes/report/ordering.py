"""A job's entries in the order of their times, however its pods' files were given or joined.

They are sorted on disk, so memory does not grow with the log.
"""

import contextlib
import datetime
import math
import pickle
import sqlite3
from collections.abc import Iterable, Iterator

from perf_recipes.logs.failures import CONNECTION, NCCL_WARNING, POSSIBLE, Failure
from perf_recipes.report.scanning import Entry, Event
from perf_recipes.report.step_lines import StepLine

_MOST_WAITING, _SKEW_S, _YEAR_1973 = 5000, 1.1, 94_694_400

type _Row = tuple[float, float, bytes]
"""An entry's place by the program's clock and by the collector's, and the entry."""


def in_order(files: Iterable[Iterable[Entry]]) -> Iterator[tuple[Entry, float | None]]:
    """Each entry, with its time by the one clock that serves the whole job."""
    clocks = _Clocks()
    with contextlib.closing(sqlite3.connect("")) as spool:  # a temporary file
        spool.execute("CREATE TABLE entries (own REAL, collected REAL, entry BLOB)")
        for entries in files:
            spool.executemany("INSERT INTO entries VALUES (?, ?, ?)", _Placing(clocks).rows(entries))
        if clocks.first is not None:  # errors that had only torch's stamp to go by
            shift = clocks.dated(clocks.anchor) - clocks.anchor
            spool.execute("UPDATE entries SET own = own + ? WHERE own BETWEEN 0 AND ?", (shift, _YEAR_1973))
        column = "collected" if clocks.collector_serves else "own"
        for (row,) in spool.execute(f"SELECT entry FROM entries ORDER BY {column}, rowid"):
            entry: Entry = pickle.loads(row)
            time = entry.collected if clocks.collector_serves else entry.own
            if isinstance(failure := entry.what, Failure):
                failure.time = time or (failure.time and clocks.dated(failure.time))
            yield entry, time


class _Clocks:
    """A collector's clock is on every line, so it is the better one, if it keeps pace with the steps."""

    def __init__(self) -> None:
        self.first: float | None = None
        self.anchor = 0.0
        """A time in 1972 from one of torch's stamps."""
        self._steps = self._in_pace = 0
        self._collected = False

    def saw(self, entry: Entry, before: Entry | None) -> None:
        """`before` is the step line before, if this is one."""
        self.first = self.first or entry.own
        self._collected |= entry.collected is not None
        if before is None:
            return
        self._steps += 1
        if entry.collected is not None and before.collected is not None:
            gap = entry.collected - before.collected
            own_gap = gap if entry.own is None or before.own is None else entry.own - before.own
            self._in_pace += gap > 0 and abs(gap - own_gap) < _SKEW_S

    @property
    def collector_serves(self) -> bool:
        return self._collected and (self._in_pace >= 0.9 * self._steps if self._steps else self.first is None)

    def dated(self, time: float) -> float:
        """A stamp that had no year gets the one that puts it nearest to the job."""
        if time >= _YEAR_1973 or (first := self.first) is None:
            return time
        moment, year = datetime.datetime.fromtimestamp(time, datetime.UTC), _year(first)
        day = moment.replace(day=28) if (moment.month, moment.day) == (2, 29) else moment
        times = (
            day.replace(year=near).timestamp() + (moment - day).total_seconds() for near in range(year - 1, year + 2)
        )
        return min(times, key=lambda time: abs(time - first))


def _year(time: float) -> int:
    return min(max(datetime.datetime.fromtimestamp(max(time, 0), datetime.UTC).year, 2), 9998)


class _Placing:
    """A line with no time stays behind the last that had one. But a launch's first lines go with the next that has."""

    def __init__(self, clocks: _Clocks) -> None:
        self._clocks, self._own, self._collected, self._shift = clocks, -math.inf, -math.inf, 0.0
        self._step: Entry | None = None
        self._waiting: list[tuple[float, Entry]] = []
        self._released = False

    def rows(self, entries: Iterable[Entry]) -> Iterator[_Row]:
        starting = placed = False
        for entry in entries:
            self._follow(entry)
            what = entry.what
            starting |= isinstance(what, Event) and what.kind == "start"
            placed |= starting or isinstance(what, StepLine) or entry.own is not None
            self._waiting.append((self._collected, entry))
            if entry.own is not None or isinstance(what, StepLine) or len(self._waiting) > _MOST_WAITING:
                yield from self._release()
                starting = False
            elif placed and not starting:
                yield from self._release()
        if not placed:  # a pod that printed only errors: unless they say when, they are the last launch's
            self._own = math.inf
        yield from self._release()

    def _follow(self, entry: Entry) -> None:
        before = None
        if isinstance(line := entry.what, StepLine):
            before, self._step = self._step, entry
            goes_on = before and isinstance(before.what, StepLine) and line.step > before.what.step
            if goes_on and before and entry.own is not None and before.own is not None and entry.own < before.own:
                self._shift += before.own - entry.own  # the clock was set back
        self._clocks.saw(entry, before)
        self._own = self._own if entry.own is None else entry.own + self._shift
        self._collected = self._collected if entry.collected is None else entry.collected

    def _release(self) -> Iterator[_Row]:
        """An error that comes before all else in its file may be another pod's. Its stamp places it, or it is last."""
        at_the_head = not self._released
        for collected, entry in self._waiting:
            own, at_the_head = (
                self._own,
                at_the_head and not (isinstance(entry.what, Event) and entry.what.kind == "start"),
            )
            if at_the_head and isinstance(failure := entry.what, Failure) and entry.own is None:
                if time := failure.time:
                    own, self._clocks.anchor = time, time if time < _YEAR_1973 else self._clocks.anchor
                elif failure.kind not in (NCCL_WARNING, CONNECTION) and failure.distance != POSSIBLE:
                    own = math.inf
            yield own, collected, pickle.dumps(entry)
        self._waiting, self._released = [], True
