"""A run folder's traces, each held to the step times in its metrics."""

import dataclasses
import re
import statistics
from collections.abc import Iterator
from pathlib import Path

from perf_recipes.errors import ConfigError
from perf_recipes.report.diagnosis import Finding
from perf_recipes.report.inputs import Run
from perf_recipes.report.profiles.breakdown import Profile, read_profile
from perf_recipes.results.folder import PROFILES, TRACE_SUFFIX

_MOST_RANKS = 8


def _rank(path: Path) -> int:
    return int(found[0]) if (found := re.search(r"\d{1,9}", path.name)) else 0


def profiles_of(run: Run) -> Iterator[Profile | Finding]:
    """By rank. A trace that is unreadable, or that does not match the log, is a finding and fails nothing."""
    paths = sorted((run.folder / PROFILES).glob(f"*{TRACE_SUFFIX}"), key=_rank) if run.folder else []
    if not paths:
        return
    logged = {point.step: point.seconds for points in run.series for point in points if point.count == 1}
    for path in paths[:_MOST_RANKS]:
        try:
            profile = read_profile(path)
        except ConfigError as error:
            yield Finding("profile", str(error))
            continue
        known = profile.steps and all(step in logged for step in profile.steps)
        seconds = statistics.fmean(logged[step] for step in profile.steps) if known else None
        yield (profile := dataclasses.replace(profile, rank=_rank(path), logged_step_s=seconds))
        if profile.adds_up is False:
            yield Finding(
                "profile",
                f"The parts of rank {profile.rank}'s profile are {profile.error:+.0%} from the logged step time, so "
                "do not rely on them: the trace may be of another launch, or that rank may have waited between steps.",
            )
    if others := paths[_MOST_RANKS:]:
        yield Finding("profile", f"{len(others)} more traces were not read. Name one to see it, such as {others[0]}.")
