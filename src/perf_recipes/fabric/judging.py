"""The verdict on one run."""

import math
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from perf_recipes.fabric.references import SHARE, Reference, gpu_named, reference_for
from perf_recipes.fabric.runs import Run, size_text
from perf_recipes.logs import Verdict

LARGE = 250 * 2**20
"""From here on, bandwidth and not latency sets the time."""


@dataclass(slots=True)
class Judged:
    """A run with its faults. One that has none passes only if it was held to something."""

    run: Run
    gpu: str | None = None
    reference: Reference | None = None
    limit: float | None = None
    peers: float | None = None
    """What the better of the other pairs reached in the same test."""
    faults: list[tuple[Verdict, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def result(self) -> Verdict:
        """Its worst fault."""
        held = self.limit is not None or self.peers is not None
        return Verdict.worst([Verdict.PASSED if held else Verdict.INCOMPLETE, *(kind for kind, _ in self.faults)])

    @property
    def reasons(self) -> list[str]:
        """Why it did not pass."""
        if self.faults or self.result is Verdict.PASSED:
            return [text for _, text in self.faults]
        run = self.run
        size = f" at {size_text(run.largest.size)}" if run.largest and run.largest.size else ""
        if run.named == "guessed":
            return ["its rows fit more than one collective, so it has no reference. Give --collective or --min-busbw."]
        if self.gpu is None and not any(device.name for device in run.devices):
            return ["the log does not name its GPU, so it has no reference. Give --gpu or --min-busbw."]
        nodes = f" on {len(run.hosts)} node{'s' * (len(run.hosts) > 1)}" if run.hosts else ""
        system = f"{run.ranks or 'an unknown number'} x {self.gpu or run.devices[0].name}{nodes}"
        return [f"there is no reference for {system}{size}, so its speed is not judged. Give --min-busbw."]


def judge(run: Run, gpu: str | None, limits: Mapping[str | None, float]) -> Judged:
    """Hold the largest message to the user's limit for its collective (or for `None`), or to a published figure."""
    names = {device.name for device in run.devices} - {"", "NVIDIA Graphics Device"}  # an early driver's name
    judged = Judged(run, gpu or (gpu_named(min(names)) if names else None), faults=list(_faults(run)))
    if run.status != "complete" or not (row := run.largest):
        return judged
    if row.size and all(half.wrong is None for half in row.halves):
        judged.notes.append("Results were not checked for correctness. Run with -c 1.")
    judged.limit, origin = limits.get(run.collective, limits.get(None)), "your limit"
    if judged.limit is None:
        if not gpu and not names and run.ranks == 72:
            judged.gpu = "gb200"
            judged.notes.append("The log names no GPU: its 72 ranks are taken for a GB200 rack. Give --gpu if not.")
        if not (reference := reference_for(run, judged.gpu, row.size)):
            return judged
        judged.reference, judged.limit = reference, reference.floor
        origin = "the published limit" if reference.limit else f"{SHARE:.0%} of the published {reference.measured:g}"
        origin += f" for {reference.ranks} x {reference.gpu} at {size_text(reference.size)} ({reference.source})"
        judged.notes.append(f"{run.collective} is held to {reference.floor:g} GB/s, {origin}.")
        if reference.measured and reference.floor <= row.busbw < SHARE * reference.measured:
            judged.notes.append(f"{row.busbw:g} GB/s passes, but is well under the published {reference.measured:g}.")
    if not row.busbw >= judged.limit:
        size = f" at {size_text(row.size)}" if row.size else ""
        judged.faults.append((Verdict.FAILED, f"{row.busbw:g} GB/s{size} is under {judged.limit:g}, {origin}."))
    return judged


def _faults(run: Run) -> Iterator[tuple[Verdict, str]]:
    """What is wrong on any system."""
    halves = [half for row in run.rows for half in row.halves]
    if run.error:
        yield Verdict.FAILED, f"it failed{f' on {run.failed_host}' if run.failed_host else ''}: {run.error}."
    elif not run.ended:
        yield Verdict.INCOMPLETE, f"it was cut off after {len(run.rows)} rows, with no footer. Run it again."
    elif not run.rows:
        yield Verdict.INCOMPLETE, "it has no row that can be read. Give the whole log, as it was printed."
    # Before 2022 the column held a rounding error, such as 5e-07, and not a count.
    if run.out_of_bounds or any(half.wrong is not None and not half.wrong < 1 for half in halves):
        yield Verdict.FAILED, "it computed wrong values. Suspect a GPU or a link."
    if run.below_own_limit:
        yield Verdict.FAILED, f"its average of {run.avg_busbw:g} GB/s is under NCCL_TESTS_MIN_BW."
    if not all(math.isfinite(half.busbw) for half in halves):
        yield Verdict.INCOMPLETE, "a bandwidth is not a number. Run it again."
    elif run.avg_busbw is not None and run.largest and run.largest.size:
        mean = statistics.fmean(half.busbw for half in halves)
        if not math.isclose(mean, run.avg_busbw, rel_tol=2e-4, abs_tol=0.006):
            message = f"its rows average {mean:.5g} GB/s and its footer says {run.avg_busbw:g}"
            yield Verdict.INCOMPLETE, f"{message}, so rows are missing or garbled. Give the whole log of one job."
    if run.ranks == 1:
        yield Verdict.INCOMPLETE, "it had one rank, so nothing crossed the fabric. Start one rank for each GPU."
    yield from _collapse(run)


def _collapse(run: Run) -> Iterator[tuple[Verdict, str]]:
    """On a sound fabric, bandwidth rises with size and then stays."""
    best: dict[tuple[str, str | None], float] = {}
    fall = None
    for row in sorted(run.rows, key=lambda row: row.size):
        peak = best[row.dtype, row.redop] = max(best.get((row.dtype, row.redop), 0), row.busbw)
        if row.size >= LARGE and row.busbw < peak / 2:
            fall = f"it collapsed from {peak:g} GB/s to {row.busbw:g} at {size_text(row.size)}."
    if fall:
        yield Verdict.FAILED, fall
