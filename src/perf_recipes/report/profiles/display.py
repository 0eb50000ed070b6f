"""Profiles side by side, as tables for the terminal and for the page."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from perf_recipes import pages, terminal
from perf_recipes.report.profiles.breakdown import TOLERANCE, Profile
from perf_recipes.report.profiles.parts import Part

TITLE = "Where a step went"
_MOST_MODULES, _MOST_KERNELS, _KERNEL_WIDTH = 8, 3, 80
_FROM_PLAN = {
    Part.MATMULS: "matmuls",
    Part.ATTENTION: "attention",
    Part.MEMORY_BOUND: "memory_bound",
    Part.OPTIMIZER: "optimizer",
    Part.COMMUNICATION: "tp cp ep pp dp bubble stragglers",  # a rank waits for others inside a collective
    Part.IDLE: "host offload",
}
_COUNTED_IN = {Part.EXPERTS: "in matmuls", Part.QUANTIZING: "in memory-bound"}


class Column(NamedTuple):
    """A profile under its heading, with `plan`'s parts for its run and the GPU that those are for."""

    heading: str
    profile: Profile
    planned_s: Mapping[str, float] | None = None
    planned_on: str | None = None


def _ms(seconds: float, sign: str = "") -> str:
    return f"{seconds * 1e3:{sign},.{1 if abs(seconds) >= 0.01 else 2}f} ms"


def _share(seconds: float, whole: float) -> str:
    return f"{_ms(seconds)} ({seconds / whole:.0%})"


def _planned(parts: Mapping[str, float]) -> list[str]:
    whole = sum(parts.values())
    found = {part: _share(sum(parts.get(key, 0) for key in keys.split()), whole) for part, keys in _FROM_PLAN.items()}
    return [*((found | _COUNTED_IN).get(part, "") for part in Part), _ms(whole), ""]


def _parts(columns: Sequence[Column]) -> list[list[str]]:
    cells = [["", *map(str, Part), "sum", "logged step time"]]
    for heading, profile, _, _ in columns:
        logged = f"{_ms(profile.logged_step_s)} (sum {profile.error:+.1%})" if profile.logged_step_s else "no log"
        shares = (_share(seconds, profile.step_s) for seconds in profile.parts_s.values())
        cells.append([heading, *shares, _ms(profile.step_s), logged])
    if len(columns) == 2:
        first, second = ([*one.profile.parts_s.values(), one.profile.step_s] for one in columns)
        cells.append(["change", *(_ms(new - old, "+") for old, new in zip(first, second, strict=True)), ""])
    planned = [one for one in columns if one.planned_s]
    for heading, _, parts, gpu in planned:
        cells.append([f"{heading} " * (len(planned) > 1) + f"predicted on {gpu}", *_planned(parts or {})])
    return [list(row) for row in zip(*cells, strict=True)]


def _modules(columns: Sequence[Column]) -> list[list[str]]:
    """The longest or, of two profiles, those that changed most."""
    times = [one.profile.modules_s for one in columns]
    totals = {path: [sum(one.get(path, ())) for one in times] for found in times for path in found}
    is_pair = len(columns) == 2
    weights = {path: abs(found[1] - found[0]) if is_pair else max(found) for path, found in totals.items()}
    rows = [["module (forward + backward)", *(one.heading for one in columns), *["change"] * is_pair]]
    for path in sorted(weights, key=weights.__getitem__, reverse=True)[:_MOST_MODULES]:
        own = [" + ".join(map(_ms, one[path])) if path in one else "" for one in times]
        rows.append([path, *own, *([_ms(totals[path][1] - totals[path][0], "+")] if is_pair else [])])
    return rows if weights else []


def _notes(columns: Sequence[Column]) -> Iterator[str]:
    for heading, profile, _, _ in columns:
        steps = profile.steps
        span = f"the mean of {len(steps)} steps from step {steps[0]}" if steps[1:] else steps and f"step {steps[0]}"
        words = [
            f"{heading}: {profile.name}, measured on {profile.device}; {span or 'no steps are marked, so all of it'}."
        ]
        if profile.communication_s:
            words.append(f"Communication took {_ms(profile.communication_s)}, hidden or not.")
        if profile.adds_up is False:
            words.append(f"The parts do not add up to the logged step time within {TOLERANCE:.0%}.")
        yield " ".join(words)
        for name, seconds in list(profile.unrecognized_s.items())[:_MOST_KERNELS]:
            yield f"{heading}: unrecognized, {_ms(seconds)}: {name[:_KERNEL_WIDTH]}"
    if any(one.profile.device == "CPU" for one in columns):
        yield "On a CPU, idle is the time between operators, most of it in Python and the profiler."


def lines(columns: Sequence[Column]) -> Iterator[str]:
    """For a terminal."""
    yield TITLE
    for rows in filter(None, (_parts(columns), _modules(columns))):
        yield from (f"  {line}" for line in terminal.table(rows))
        yield ""
    for note in _notes(columns):
        yield from terminal.wrap("  * ", note)


def section(columns: Sequence[Column]) -> str:
    """For a page."""
    tables = map(pages.table, filter(None, (_parts(columns), _modules(columns))))
    return pages.tag("h2", TITLE) + "".join(tables) + pages.bullets(list(_notes(columns)))
