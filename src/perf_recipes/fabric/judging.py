"""The verdict on one run."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from perf_recipes.config.gpus import GPUS, GpuName
from perf_recipes.fabric.ceilings import Link, ceilings, most_possible
from perf_recipes.fabric.references import SHARE, Reference, gpu_named, reference_for
from perf_recipes.fabric.runs import Row, Run, size_text
from perf_recipes.logs import Verdict
from perf_recipes.logs.failures import UNKNOWN

LARGE = 250 * 2**20
"""From here on, bandwidth and not latency sets the time."""
_FULL_SHARE = 8 * 2**20
"""A message fills the links from 1 GiB on, if it has this much for each rank."""


@dataclass(slots=True)
class Judged:
    """A run with its faults. One that has none passes only if it was held to something."""

    run: Run
    gpu: GpuName | None = None
    reference: Reference | None = None
    limit: float | None = None
    peers: float | None = None
    """What the better of the other pairs reached in the same test."""
    faults: list[tuple[Verdict, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    link: Link | None = None
    """What joins a pair of a rack system's nodes, where the other pairs show it."""
    undecided: str | None = None
    """Why its links' ceiling neither passes nor fails it."""
    has_threshold: bool = False

    @property
    def result(self) -> Verdict:
        """Its worst fault."""
        held = self.limit is not None or self.peers is not None or self.has_threshold
        return Verdict.worst([Verdict.PASSED if held else Verdict.INCOMPLETE, *(kind for kind, _ in self.faults)])

    @property
    def reasons(self) -> list[str]:
        """Why it did not pass."""
        if self.faults or self.result is Verdict.PASSED:
            return [text for _, text in self.faults]
        run = self.run
        size = f" at {size_text(run.largest.size)}" if run.largest and run.largest.size else ""
        if self.undecided:
            return [self.undecided]
        if run.named == "guessed":
            return [
                "the collective cannot be identified from the rows, so there is no reference bandwidth. Use "
                "--collective or --min-busbw."
            ]
        if self.gpu is None and not any(device.name for device in run.devices):
            return ["the log does not name its GPU, so there is no reference bandwidth. Use --gpu or --min-busbw."]
        nodes = f" on {len(run.hosts)} node{'s' * (len(run.hosts) > 1)}" if run.hosts else ""
        system = f"{run.ranks or 'an unknown number'} x {self.gpu or run.devices[0].name}{nodes}"
        return [
            f"there is no reference bandwidth for {system}{size}, so its speed is not judged. Set a limit with "
            "--min-busbw."
        ]


def judge(run: Run, gpu: GpuName | None, limits: Mapping[str | None, float]) -> Judged:
    """Hold the largest message to the user's limit for its collective (or for `None`), or to a published figure."""
    names = run.products
    judged = Judged(run, gpu_named(names[0]) if names else gpu, faults=list(_faults(run)))
    if names and gpu == "vrnvl72" and not judged.gpu and "NVIDIA" in names[0]:  # its product name is not known
        judged.gpu = gpu
    elif names and gpu and judged.gpu != gpu:
        judged.faults.append((Verdict.INCOMPLETE, f"the test ran on {names[0]}, not on {gpu}. Give that system's log."))
    if run.rows or run.ended or run.error:  # otherwise its list of ranks may have been cut
        judged.faults += _device_faults(run, judged.gpu)
    if run.status != "complete" or not (row := run.largest):
        return judged
    if row.size and all(half.wrong is None for half in row.halves):
        judged.notes.append("Results were not checked for correctness. Run with -c 1.")
    judged.limit, origin = limits.get(run.collective, limits.get(None)), "your limit"
    most = most_possible(run, judged.gpu, usual_network=judged.limit is None)
    if (top := max(half.busbw for one in run.rows for half in one.halves)) > most:
        message = f"{top:g} GB/s exceeds what the links can carry ({most:.0f} GB/s), so the measurement is invalid"
        unless = ", unless the network is faster than standard for this system; in that case set --min-busbw" * (
            top <= most_possible(run, judged.gpu, usual_network=False)
        )
        judged.faults.append((Verdict.INCOMPLETE, f"{message}{unless}."))
    if judged.limit is None:
        if not gpu and not names and run.ranks == 72:
            judged.gpu = "gb200"
            judged.notes.append(
                "The log names no GPU: its 72 ranks are assumed to be a GB200 rack. If they are not, set --gpu."
            )
        if not (reference := reference_for(run, judged.gpu, row.size)):
            return judged
        judged.reference, judged.limit = reference, reference.floor
        origin = "the published limit" if reference.limit else f"{SHARE:.0%} of the published {reference.measured:g}"
        origin += f" for {reference.ranks} x {reference.gpu} at {size_text(reference.size)} ({reference.source})"
        judged.notes.append(f"{run.collective} must reach {reference.floor:g} GB/s, {origin}.")
        if reference.measured and reference.floor <= row.busbw < SHARE * reference.measured:
            judged.notes.append(f"{row.busbw:g} GB/s passes, but is well under the published {reference.measured:g}.")
    if not row.busbw >= judged.limit:
        size = f" at {size_text(row.size)}" if row.size else ""
        judged.faults.append((Verdict.FAILED, f"{row.busbw:g} GB/s{size} is under {judged.limit:g}, {origin}."))
    return judged


def hold_to_ceiling(judged: Judged) -> None:
    """For a run that has no limit. One under the share of a sound run and above that of a broken one is undecided."""
    run, row = judged.run, judged.run.largest
    if judged.limit is not None or judged.gpu is None or run.status != "complete" or row is None:
        return
    if not (found := ceilings(run, judged.gpu, judged.link)) or 0 < row.size < LARGE:
        return
    best, worst = found[0], found[-1]
    full = not row.size or row.size >= max(0.99 * 2**30, _FULL_SHARE * (run.ranks or 0))
    ceiling = f"the {best.link} ceiling of {best.rate:.0f}"
    if row.busbw >= best.sound:
        judged.limit = round(best.sound, 1)
        share = f"{best.sound / best.rate:.0%} of {ceiling}"
        judged.notes.append(f"No reference is published for {run.collective or 'a run'}, so the limit is {share} GB/s.")
    elif row.busbw < (floor := round(worst.broken / (1 if full else 4), 1)):
        judged.limit = floor
        message = f"{row.busbw:g} GB/s is far under the {worst.link} ceiling of {worst.rate:.0f}"
        judged.faults.append((Verdict.FAILED, f"{message}. If the links are slower by design, set --min-busbw."))
    else:
        hint = (
            "If the nodes share a rack, they are not communicating over NVLink. If they do not, set a limit with"
            if found[1:]
            else "Set a limit with"
        )
        share = f"{row.busbw:g} GB/s is {row.busbw / best.rate:.0%} of {ceiling}"
        judged.undecided = f"{share}, too low to pass without a reference. {hint} --min-busbw."


def _device_faults(run: Run, gpu: GpuName | None) -> Iterator[tuple[Verdict, str]]:
    if len({gpu_named(name) or name for name in run.products}) > 1:
        odd = min(run.products, key=[device.name for device in run.devices].count)
        host = next(device.host for device in run.devices if device.name == odd)
        yield Verdict.FAILED, f"the GPU models differ: {' and '.join(run.products[:4])}. {host} has {odd}."
    users = defaultdict(set)
    for device in run.devices:
        if ":" in device.bus or device.bus not in ("", "0x00", "0x01"):  # a short one leaves out the PCI domain
            users[device.host, device.bus].add(device.process)
    if shared := next((place for place, processes in users.items() if len(processes) > 1), None):
        yield Verdict.FAILED, f"several ranks share the GPU {shared[1]} of {shared[0]}. Start one rank for each GPU."
    counts = Counter(device.host for device in run.devices) if run.hosts and not run.is_table_row else Counter()
    if not counts or run.label:
        return
    (host, fewest), most = counts.most_common()[-1], max(counts.values())
    whole = GPUS[gpu].gpus_per_node if gpu else most
    if most > whole and not shared:
        yield Verdict.INCOMPLETE, f"the test ran {most} ranks on a node of {whole} GPUs. Start one rank for each GPU."
    elif fewest < most or whole % fewest:
        yield (
            Verdict.INCOMPLETE,
            f"{host} ran only {fewest} of {whole if whole % most else most} GPUs. Check nvidia-smi there.",
        )


def _faults(run: Run) -> Iterator[tuple[Verdict, str]]:
    """What is wrong on any system."""
    halves = [half for row in run.rows for half in row.halves]
    if run.error:
        yield Verdict.FAILED, f"the test failed{f' on {run.failed_host}' if run.failed_host else ''}: {run.error}."
    elif not run.ended:
        yield Verdict.INCOMPLETE, f"the log is truncated after {len(run.rows)} rows, with no footer. Rerun the test."
    elif not run.rows:
        yield Verdict.INCOMPLETE, "the log has no readable result rows. Give the whole log, as it was printed."
    if (trouble := run.trouble) and trouble.kind == "hardware":
        yield Verdict.FAILED, f"the hardware reported a fault: {trouble}."
    elif trouble and not run.error:
        yield Verdict.INCOMPLETE if trouble.kind == UNKNOWN else Verdict.FAILED, f"the log has an error: {trouble}."
    # Before 2022 the column held a rounding error, such as 5e-07, and not a count.
    if run.out_of_bounds or any(half.wrong is not None and not half.wrong < 1 for half in halves):
        yield Verdict.FAILED, "the collective computed wrong values. Suspect a GPU or a link."
    if run.below_own_limit:
        yield Verdict.FAILED, f"the average of {run.avg_busbw:g} GB/s is under NCCL_TESTS_MIN_BW."
    if not all(math.isfinite(half.busbw) for half in halves):
        yield Verdict.INCOMPLETE, "a bandwidth is not a number. Rerun the test."
    elif run.avg_busbw is not None and run.largest and run.largest.size:
        mean = statistics.fmean(half.busbw for half in halves)
        if not math.isclose(mean, run.avg_busbw, rel_tol=2e-4, abs_tol=0.006):
            message = f"the rows average {mean:.5g} GB/s but the footer says {run.avg_busbw:g}"
            yield Verdict.INCOMPLETE, f"{message}, so rows are missing or garbled. Give the whole log of one job."
    if run.ranks == 1:
        yield (
            Verdict.INCOMPLETE,
            "the test ran only one rank, so nothing crossed the fabric. Start one rank for each GPU.",
        )
    yield from _collapse(run)


def _collapse(run: Run) -> Iterator[tuple[Verdict, str]]:
    """On a sound fabric, bandwidth rises with size and then stays."""
    series: dict[tuple[str, str | None], list[Row]] = defaultdict(list)
    for row in sorted(run.rows, key=lambda row: row.size):
        series[row.dtype, row.redop].append(row)
    fall = None
    for rows in series.values():
        peak = 0.0
        for row in rows:
            peak = max(peak, row.busbw)
            if row.size >= LARGE and row.busbw < peak / 2:
                fall = f"bandwidth collapsed from {peak:g} GB/s to {row.busbw:g} at {size_text(row.size)}."
        # No message takes longer than a larger one, and one that fills the links is about as fast as any.
        fastest = 0.0
        for row in reversed(rows):
            full = row.size >= max(2**30, _FULL_SHARE * (run.ranks or math.inf))
            if row.size >= LARGE and (row.busbw < 0.8 * fastest * row.size or (full and row.busbw < peak / 2)):
                fall = fall or (
                    f"bandwidth collapsed to {row.busbw:g} GB/s at {size_text(row.size)}, though another size "
                    f"reached {peak:g}."
                )
            fastest = max(fastest, row.busbw / (row.size or 1))
    if fall:
        yield Verdict.FAILED, fall
