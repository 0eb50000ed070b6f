"""What the traces of one recipe come to."""

from collections.abc import Callable
from dataclasses import dataclass

from comparison import differences, known
from comparison.cases import Case
from comparison.trace import STEADY, Trace
from comparison.tracing import Traces
from perf_recipes.rehearsal.processes import RehearsalError

type Pair = dict[str, float | None]
"""A figure of "ours" and of "bridge". It is `None` where no step was traced."""


@dataclass(frozen=True, slots=True)
class Outcome:
    """The figures are of the traced rank that has the most: in a steady step, and for memory in the whole run."""

    unexplained: list[str]
    explained: list[str]
    """Each begins with the name of its row in docs/bridge.md."""
    host_reads: Pair
    collectives: Pair
    peak_memory_gib: Pair


def outcome(case: Case, ours: Traces, bridge: Traces) -> Outcome:
    unexplained, explained, rows = [], [], known.adopted(case)
    for rank in case.ranks:
        traces = {"our loop": ours[rank], "Bridge's loop": bridge[rank]}
        if failed := {loop: trace for loop, trace in traces.items() if isinstance(trace, RehearsalError)}:
            unexplained += [f"rank {rank}: {loop} failed: {error}".splitlines()[0] for loop, error in failed.items()]
            continue
        for key, (given, own) in bridge[rank].replaced.items():
            explained += [f"{rows[key]}: {differences.Difference(key, given, own)}"] * (given != own)
        for difference in differences.between(ours[rank], bridge[rank]):
            if row := known.row_of(case, difference):
                explained.append(f"{row}: {difference}")
            else:
                unexplained.append(f"rank {rank}: {difference}")

    def pair(measure: Callable[[Trace], float]) -> Pair:
        return {
            loop: max((measure(t) for t in traces.values() if case.steps and isinstance(t, Trace)), default=None)
            for loop, traces in {"ours": ours, "bridge": bridge}.items()
        }

    return Outcome(
        unexplained,
        list(dict.fromkeys(explained)),
        pair(lambda trace: trace.phases[STEADY].host_reads),
        pair(lambda trace: trace.phases[STEADY].collectives),
        pair(lambda trace: trace.peak_bytes / 2**30),
    )
