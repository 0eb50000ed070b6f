"""Digests of our traces, as they were when they last agreed with Bridge's. Tests compare them without Bridge."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from comparison.trace import Trace
from comparison.tracing import Traces

FILE = Path(__file__).with_suffix(".json")

type Fingerprint = dict[str, str]


def of(traces: Traces) -> Fingerprint:
    """A line for each section of the facts and for each phase, on each rank."""
    lines = {}
    for rank, trace in traces.items():
        if not isinstance(trace, Trace):
            raise trace
        sections = defaultdict(list)
        for key, value in sorted(trace.facts.items()):
            sections[key.partition(".")[0]].append(f"{key}={value}")
        lines[f"rank {rank}, facts"] = ", ".join(f"{name} {_digest(facts)}" for name, facts in sections.items())
        for name, phase in trace.phases.items():
            kinds = Counter(event.kind for event in phase.library)
            counts = {"kernels": kinds["kernel"] + kinds["op"], "waits": kinds["wait"], "own calls": len(phase.loop)}
            counts |= {"collectives": phase.collectives, "host reads": phase.host_reads, "MiB": phase.peak_bytes >> 20}
            figures = "".join(f"{count} {what}, " for what, count in counts.items())
            lines[f"rank {rank}, {name}"] = figures + _digest(phase.library)
    return lines


def _digest(items: Iterable[object]) -> str:
    return hashlib.sha256("\n".join(map(str, items)).encode()).hexdigest()[:8]


def recorded() -> dict[str, Fingerprint]:
    """By recipe."""
    return json.loads(FILE.read_text("utf-8"))


def record(fingerprints: dict[str, Fingerprint]) -> None:
    FILE.write_text(json.dumps(dict(sorted(fingerprints.items())), indent=1) + "\n", "utf-8")
