"""The verdict on a set of nccl-tests logs."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from perf_recipes.config import GPUS
from perf_recipes.errors import ConfigError
from perf_recipes.fabric.judging import Judged, hold_to_ceiling, judge
from perf_recipes.fabric.pairs import Diagnosis, diagnose
from perf_recipes.fabric.reading import read_runs
from perf_recipes.fabric.runs import COLLECTIVES, Run
from perf_recipes.logs import Verdict, source_name
from perf_recipes.logs.lines import Source

FORMAT_VERSION = 1
_MOST_REASONS = 20


@dataclass(frozen=True, slots=True)
class FabricReport:
    """`reasons` say why it did not pass, and `notes` what the runs were held to."""

    result: Verdict
    reasons: list[str]
    notes: list[str]
    runs: list[Judged]
    pairs: Diagnosis | None
    gaps: Sequence[str] = ()
    """The reasons that are about evidence which is missing, and not about one run."""

    def to_json(self) -> dict[str, Any]:
        """What `fabric check --json` prints."""
        head = {"version": FORMAT_VERSION, "result": self.result, "reasons": self.reasons, "notes": self.notes}
        return head | asdict(self.pairs or Diagnosis()) | {"runs": [_run_json(one) for one in self.runs]}


def check_logs(
    sources: Iterable[Source],
    *,
    gpu: str | None = None,
    collective: str | None = None,
    min_busbw: float | Mapping[str | None, float] | None = None,
) -> FabricReport:
    """Read and judge nccl-tests output.

    Args:
        sources: Files, folders of them, or `-` for standard input.
        gpu: The system, where the logs do not name it.
        collective: The collective, where the logs do not name it.
        min_busbw: GB/s that the largest message must reach, in place of published figures. It may be given by
            collective, with `None` as the key for all others.
    """
    limits: Mapping[str | None, float]
    limits = min_busbw if isinstance(min_busbw, Mapping) else {} if min_busbw is None else {None: min_busbw}
    for name in (collective, *limits):
        if name is not None and name not in COLLECTIVES:
            raise ConfigError(f"{name!r} is not a collective. Choose from {', '.join(COLLECTIVES)}.")
    if gpu is not None and gpu not in GPUS:
        raise ConfigError(f"{gpu!r} is not a known GPU. Choose from {', '.join(GPUS)}, or use --min-busbw.")
    if not all(0 < limit < math.inf for limit in limits.values()):
        raise ConfigError("--min-busbw must be above 0. Give it in GB/s.", ["--min-busbw"])
    read = {source_name(source): read_runs(source, collective) for source in dict.fromkeys(_files(sources))}
    if not any(read.values()):
        where = next(iter(read)) if len(read) == 1 else "those inputs"
        raise ConfigError(f"There is no nccl-tests output in {where}. Give the log of rank 0, or of the MPI launcher.")
    system = next((name for name in GPUS if name == gpu), None)
    runs = [judge(run, system, limits) for found in read.values() for run in found]
    pairs = diagnose(runs)
    for one in runs:
        hold_to_ceiling(one)
    gaps = [f"{name} has no nccl-tests output. If its job hung, run it again." for name in read if not read[name]]
    if unused := sorted(name for name in limits if name and all(one.run.collective != name for one in runs)):
        gaps.append(
            f"--min-busbw sets a limit for {', '.join(unused)}, but the input has no such run. Add that collective's "
            "log."
        )
    if collective and all(one.run.collective != collective for one in runs):
        shown = ", ".join(sorted({str(one.run.collective) for one in runs}))
        gaps.append(f"--collective is {collective}, but the input shows {shown}. Give that collective's log.")
    return _summed(runs, pairs, gaps)


def held_to_threshold(report: FabricReport) -> FabricReport:
    """The same, where the caller holds every run's bandwidth to a threshold of its own."""
    return _summed([replace(one, has_threshold=True) for one in report.runs], report.pairs, report.gaps)


def _summed(runs: list[Judged], pairs: Diagnosis | None, gaps: Sequence[str]) -> FabricReport:
    reasons = list(pairs.findings) if pairs else []
    each = [f"{title(one.run)}: {reason}" for one in runs for reason in one.reasons]
    if len(each) > _MOST_REASONS:
        count = sum(one.result is not Verdict.PASSED for one in runs)
        each = [
            *each[: 0 if reasons else _MOST_REASONS],
            f"{count} of {len(runs)} runs did not pass: --json lists them all.",
        ]
    notes = [note for one in runs for note in one.notes]
    if any(one.peers and one.limit is None for one in runs):
        notes.append(
            "Pairs are compared with one another only. Set --min-busbw to catch a fault that affects all pairs."
        )
    if pairs and len(pairs.domains) > 1:
        sizes = ", ".join(str(len(nodes)) for nodes in pairs.domains)
        notes.append(
            f"Judging by bandwidth, the nodes form NVLink domains of {sizes} nodes. If that does not match your "
            "racks, a rack's NVLink domain is split."
        )
    results = [*(one.result for one in runs), *[Verdict.INCOMPLETE] * bool(gaps)]
    reasons, notes = list(dict.fromkeys([*reasons, *each, *gaps])), list(dict.fromkeys(notes))
    return FabricReport(Verdict.worst(results), reasons, notes, runs, pairs, gaps)


def title(run: Run) -> str:
    """How a message names a run."""
    where = f" on {'+'.join(run.hosts)}" if len(run.hosts) == 2 else ""
    return f"{run.source}, {run.collective or 'a run'}{f' ({run.label})' if run.label else ''}{where}"


def _files(sources: Iterable[Source]) -> Iterator[Source]:
    for source in sources:
        if source != "-" and (folder := Path(source)).is_dir():
            yield from sorted(path for path in folder.rglob("[!.]*") if path.is_file())
        else:
            yield source


def _run_json(one: Judged) -> dict[str, Any]:
    run, row = one.run, one.run.largest
    busbw = row.halves[0].busbw if row else None
    return {
        "source": run.source,
        "collective": run.collective,
        "collective_from": run.named,
        "group": run.label,
        "status": run.status,
        "result": one.result,
        "reasons": one.reasons,
        "gpu": one.gpu,
        "ranks": run.ranks,
        "link": one.link,
        "hosts": run.hosts,
        "rows": len(run.rows),
        "avg_busbw": run.avg_busbw,
        "largest_bytes": (row.size or None) if row else None,
        "largest_busbw": busbw if busbw is not None and math.isfinite(busbw) else None,
        "limit": one.limit,
        "reference": asdict(one.reference) if one.reference else None,
        "error": run.error,
        "failed_host": run.failed_host,
    }
