"""A benchmark, one job of it, and what came of that job."""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from perf_recipes.errors import ConfigError

Stage = Literal["health", "gpu", "fabric", "training"]
STAGES: tuple[Stage, ...] = ("health", "gpu", "fabric", "training")
Nodes = tuple[str, ...]
Domains = Mapping[str, Sequence[str]]


@dataclass(frozen=True, slots=True)
class Criterion:
    """A figure of which more is better. A job must reach each of the limits that it has.

    Attributes:
        floor: A fixed limit, which `source` explains.
        peers: The share of the median of jobs of its size.
        scaling: The share of the median of the benchmark's `base`.
    """

    name: str
    unit: str
    floor: float | None = None
    source: str = ""
    peers: float | None = None
    scaling: float | None = None


@dataclass(frozen=True, slots=True)
class Work:
    """The command line of a probe or of training, and its predicted time with start-up."""

    args: tuple[str, ...]
    seconds: float
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Benchmark:
    """One measurement, made on groups of nodes.

    Attributes:
        groups: Those that cover the nodes of these domains.
        work: For a number of nodes.
        criteria: By the figure's key.
        least: The fewest nodes that it runs on. Larger jobs have a multiple of `unit`.
        block: Nodes come in runs of this many from one domain.
        link: Whether a job stays in one NVLink domain, or has NVLink between nodes turned off.
        base: The benchmark that it scales up.
        is_soak: It is too long to repeat, so any failure stands.
    """

    name: str
    stage: Stage
    groups: Callable[[Domains], list[Nodes]]
    work: Callable[[int], Work]
    criteria: Mapping[str, Criterion] = field(default_factory=dict)
    least: int = 1
    unit: int = 1
    block: int = 1
    link: Literal["NVLink", "network"] | None = None
    base: str | None = None
    is_soak: bool = False

    def runs_on(self, nodes: int) -> bool:
        """A workload's own settings may rule out a size that `unit` allows."""
        try:
            return nodes >= self.least and nodes % self.unit == 0 and bool(self.work(nodes))
        except ConfigError:
            return False

    @property
    def is_repeated(self) -> bool:
        """Whether the plan's `repeats` apply."""
        return self.stage != "health" and not self.is_soak


@dataclass(frozen=True, slots=True)
class Job:
    """`number` counts the earlier jobs of this benchmark on these nodes.

    Attributes:
        rack_nodes: The most of its nodes that share an NVLink domain.
        alone: Its nodes share a machine with others, so nothing may run beside it.
    """

    benchmark: Benchmark
    nodes: Nodes
    number: int = 0
    rack_nodes: int = 1
    alone: bool = False

    @property
    def name(self) -> str:
        """The same whenever the same job is asked for, which is what lets a run resume."""
        digest = hashlib.sha256(repr((self.benchmark.name, self.nodes, self.number)).encode()).hexdigest()
        return f"{re.sub('[^a-z0-9]+', '-', self.benchmark.name.lower())[:48].strip('-')}-{digest[:10]}"

    @property
    def work(self) -> Work:
        return self.benchmark.work(len(self.nodes))


@dataclass(frozen=True, slots=True)
class Outcome:
    """With no `error`, the job ended cleanly and its results were right.

    Attributes:
        blamed: Nodes against which the evidence is direct, with the reason.
        is_wrong: It computed wrong values, which a clean repeat does not undo.
        is_unknown: It says nothing of its nodes: it was cancelled, or never began.
        details: What the report draws or quotes.
    """

    error: str | None = None
    figures: dict[str, float] = field(default_factory=dict)
    blamed: dict[str, str] = field(default_factory=dict)
    is_wrong: bool = False
    is_unknown: bool = False
    details: dict[str, Any] = field(default_factory=dict)
