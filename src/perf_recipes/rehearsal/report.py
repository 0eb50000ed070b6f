"""What a rehearsal found."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from perf_recipes.rehearsal.ledger import Matmul, Tally

GIB = 2**30
FORMAT_VERSION = 1


@dataclass(frozen=True, slots=True)
class Measurement:
    """What one rehearsal process sends back."""

    step: Tally
    parameters: int
    stage_parameters: int
    weights: dict[tuple[bool, tuple[int, ...]], list[str]]
    """The modules that have a weight of each shape, among experts (true) and elsewhere."""
    peaks: list[int]
    """Bytes at most: while building, then in each step."""
    resident: int
    graphs: int
    stand_ins: set[str]
    cpu_s: float
    host_bytes: int

    def name_of(self, matmul: Matmul) -> str:
        """The modules that a product may belong to."""
        if matmul.weight is None:
            return matmul.kind
        names = self.weights.get((matmul.kind == "experts", matmul.weight))
        names = names or self.weights.get((matmul.kind != "experts", matmul.weight))
        return ", ".join(names) if names else "{} x {}".format(*matmul.weight)


@dataclass(frozen=True, slots=True)
class RankReport:
    """One rank's settled step, at the config's full number of microbatches.

    Attributes:
        parameters: Those that the rank computes with, before any sharding over data-parallel ranks.
        stage_parameters: The distinct ones of its pipeline stage. Over all stages they add up to the model's.
        flops: Of every matmul, attention and scan that it runs, with recompute, routers and padding.
        peak_gib: The most memory in tensors and graph pools at any time from start-up on.
        step_peaks_gib: The same for each step. The first has no optimizer state, and the last replays any graphs.
        resident_gib: What stays between steps.
        matmuls: `{name, kind, role, precision, flops}`.
        collectives: `{op, group, group_size, calls, bytes}`.
        host_reads: How often the host waits for the GPU in the forward and backward passes.
        host_read_places: `{phase, place, count}`, with those of the optimizer and the loop too.
    """

    rank: int
    pipeline_stage: int
    parameters: int
    stage_parameters: int
    flops: int
    peak_gib: float
    step_peaks_gib: list[float]
    resident_gib: float
    offloaded_gib: float
    matmuls: list[dict[str, Any]]
    collectives: list[dict[str, Any]]
    host_reads: int
    host_read_places: list[dict[str, Any]]
    graphs_captured: int
    graph_replays: int
    rehearsal_cpu_s: float
    rehearsal_host_gib: float

    @classmethod
    def of(cls, rank: int, stage: int, step: Tally, runs: list[Measurement]) -> "RankReport":
        """Put together a full step's tally and the runs that it came from, of which the last is the longest."""
        run, products = runs[-1], Counter[tuple[str, str, str, str]]()
        for matmul, flops in step.flops.items():
            products[run.name_of(matmul), matmul.kind, matmul.role, matmul.precision] += flops
        return cls(
            rank=rank,
            pipeline_stage=stage,
            parameters=run.parameters,
            stage_parameters=run.stage_parameters,
            flops=step.flops.total(),
            peak_gib=max(run.peaks) / GIB,
            step_peaks_gib=[peak / GIB for peak in run.peaks[1:]],
            resident_gib=run.resident / GIB,
            offloaded_gib=step.events["bytes offloaded"] / GIB,
            matmuls=[
                dict(zip(("name", "kind", "role", "precision"), key, strict=True), flops=flops)
                for key, flops in sorted(products.items())
            ],
            collectives=[
                key._asdict() | {"calls": calls, "bytes": step.collective_bytes[key]}
                for key, calls in sorted(step.collective_calls.items(), key=lambda item: (item[0].group, item[0].op))
            ],
            host_reads=sum(count for key, count in step.host_reads.items() if key.phase in ("forward", "backward")),
            host_read_places=[key._asdict() | {"count": count} for key, count in sorted(step.host_reads.items())],
            graphs_captured=run.graphs,
            graph_replays=step.events["graph replays"],
            rehearsal_cpu_s=sum(run.cpu_s for run in runs),
            rehearsal_host_gib=max(run.host_bytes for run in runs) / GIB,
        )


@dataclass(frozen=True, slots=True)
class Failure:
    """An error that the cluster would give: at start-up (`rank` is `None`), or on a rank."""

    message: str
    rank: int | None = None
    keys: tuple[str, ...] = ()
    traceback: str = ""


@dataclass(slots=True)
class Rehearsal:
    """The outcome. It holds no loss and no step time, because nothing was computed.

    Attributes:
        microbatches: Those of a full step, to which all counts are scaled.
        rehearsed_microbatches: Those that were run.
        matched_stages: Pairs of pipeline stages whose sends and receives were found to agree in order and size.
    """

    transformer_engine: str
    microbatches: int
    rehearsed_microbatches: list[int]
    steps: int
    ranks: list[RankReport] = field(default_factory=list)
    stand_ins: list[str] = field(default_factory=list)
    matched_stages: list[tuple[int, int]] = field(default_factory=list)
    errors: list[Failure] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether every rehearsed rank got through its steps."""
        return not self.errors
