"""What a log says happened, in memory that does not grow with the log. Times are seconds since 1970."""

import collections
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from perf_recipes.logs.failures import Failure
from perf_recipes.results.timing import Point

_MOST_POINTS, _KEPT_WHOLE = 100_000, 12
SIZES = {
    "world_size": "target.num_gpus",
    "global_batch_size": "train.global_batch_size",
    "seq_length": "model.seq_length",
    "num_layers": "model.num_layers",
    "hidden_size": "model.hidden_size",
    "num_experts": "model.num_moe_experts",
}
"""What a log may state of its workload, under Megatron-LM's names, and the config's key for each."""


@dataclass(slots=True)
class Save:
    step: int
    began: float | None
    blocking_s: float | None = None
    """How long training stood still."""
    ended: float | None = None
    whole: bool = False


@dataclass(frozen=True, slots=True)
class Memory:
    """The most that the log shows a rank to have held. With `resident`, it is a CPU process's and not a GPU's."""

    allocated_gib: float
    reserved_gib: float | None
    rank: int | None
    resident: bool = False

    def joined(self, other: "Memory | None") -> "Memory":
        if other is None or other.resident != self.resident:
            return self
        fuller = max(self, other, key=lambda memory: memory.allocated_gib)
        return replace(fuller, reserved_gib=max(self.reserved_gib or 0, other.reserved_gib or 0) or None)


@dataclass(slots=True)
class Attempt:
    """One launch of the job."""

    began: float | None = None
    training_began: float | None = None
    ended: float | None = None
    """The last sign of life."""
    announced: bool = False
    """Whether the log has the launch's first lines."""
    is_ours: bool = False
    sizes: dict[str, str] = field(default_factory=dict)
    total: int | None = None
    resumed: bool = False
    resumed_after: int | None = None
    points: list[Point] = field(default_factory=list)
    saves: list[Save] = field(default_factory=list)
    evaluated: set[int] = field(default_factory=set)
    failure: Failure | None = None
    doubt: Failure | None = None
    """A line of no known kind that looks fatal."""
    last_words: Failure | None = None
    """Such a line, or a warning of NCCL's, with no step after it."""
    stopped: str | None = None
    """The line by which it ended early on purpose."""
    done: bool = False
    ramps: bool = False
    """Whether its global batch changed from step to step."""

    def changes_to(self, later: "Attempt") -> list[str]:
        """Each size that both state, and not alike."""
        now = {name: size for name, size in later.sizes.items() if name != "global_batch_size" or not later.ramps}
        return [f"{name} {was}, then {now[name]}" for name, was in self.sizes.items() if now.get(name, was) != was]

    def saw(self, time: float | None) -> None:
        if time is not None:
            self.began = time if self.began is None else min(self.began, time)
            self.ended = time if self.ended is None else max(self.ended, time)


@dataclass(slots=True)
class History:
    """A whole log. Where it has over 100,000 step lines, neighbours are merged, `stride` into one."""

    attempts: list[Attempt] = field(default_factory=lambda: [Attempt()])
    total_steps: int | None = None
    settings: dict[str, str] = field(default_factory=dict)
    """Those that the log states, under Megatron-LM's names."""
    step_lines: int = 0
    unreadable: int = 0
    """Step lines that lack their time, or their loss without a reason."""
    skipped: int = 0
    loss_scaled: bool = False
    zero_loss: int | None = None
    zero_gradients: int | None = None
    """The first step that shows each."""
    interval: int = 1
    missing: list[tuple[int, int]] = field(default_factory=list)
    """Some of the ranges of steps, first and last, of which the log has no trace."""
    fatal: dict[str, Failure] = field(default_factory=dict)
    """The first NaN and the first hardware fault, which no restart makes good."""
    survived: Failure | None = None
    """The first failure to reach a web service after which training went on."""
    remarks: dict[str, str] = field(default_factory=dict)
    """The first line of each kind that a label or a diagnosis quotes."""
    data_wait_s: collections.deque[float] = field(default_factory=lambda: collections.deque(maxlen=1000))
    slowest: collections.deque[tuple[int, float]] = field(default_factory=lambda: collections.deque(maxlen=1000))
    """From Megatron's straggler detector: the slowest rank, and its share of the fastest one's throughput."""
    memory: Memory | None = None
    stride: int = 1
    held: int = 0

    @property
    def points(self) -> Iterator[Point]:
        return (point for attempt in self.attempts for point in attempt.points)

    @property
    def last_step(self) -> int | None:
        return next((attempt.points[-1].step for attempt in reversed(self.attempts) if attempt.points), None)

    def whole(self, name: str) -> int | None:
        """A setting that is a positive whole number."""
        text = self.settings.get(name, "")
        return int(text) or None if text.isascii() and text.isdigit() and len(text) < 16 else None

    def add(self, point: Point) -> None:
        self.step_lines += 1
        self._append(self.attempts[-1].points, point)
        if self.held > _MOST_POINTS:
            self.stride, self.held = 2 * self.stride, 0
            for attempt in self.attempts:
                points, attempt.points = attempt.points, []
                for old in points:
                    self._append(attempt.points, old)

    def _append(self, points: list[Point], point: Point) -> None:
        if len(points) > _KEPT_WHOLE and points[-1].lines + point.lines <= self.stride:
            points[-1].absorb(point)
        else:
            points.append(point)
            self.held += 1

    def start_of(self, attempt: Attempt) -> int | None:
        """The last step that the attempt did not have to take."""
        return attempt.points[0].step - attempt.points[0].count if attempt.points else attempt.resumed_after

    def kept_until(self) -> list[float]:
        """For each attempt, its last step that no later one took again."""
        limits, limit = [], float("inf")
        for attempt in reversed(self.attempts):
            limits.append(limit)
            if (start := self.start_of(attempt)) is not None:
                limit = min(limit, start)
        return limits[::-1]

    def kept_series(self) -> list[list[Point]]:
        """For each launch, its lines whose steps were not all taken again."""
        pairs = zip(self.attempts, self.kept_until(), strict=True)
        series = [[point for point in attempt.points if point.step - point.count < limit] for attempt, limit in pairs]
        return [points for points in series if points] or [a.points for a in self.attempts if a.points][-1:]
