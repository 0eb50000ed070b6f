"""The reports as text. What a log says is printed as it is, never as markup."""

from collections.abc import Iterator

from perf_recipes.fabric.checking import FabricReport
from perf_recipes.fabric.nodes import NodeReport
from perf_recipes.fabric.runs import size_text
from perf_recipes.logs import Verdict
from perf_recipes.terminal import table

_MOST_ROWS = 40


def logs_text(report: FabricReport) -> Iterator[str]:
    """A row for each run, unless there are very many, and then the verdict."""
    rows = [["collective", "ranks", "largest", "busbw", "limit", "average", "result", "where"]]
    for one in report.runs:
        run, row = one.run, one.run.largest
        figures = run.ranks, row.halves[0].busbw if row else None, one.limit, run.avg_busbw
        ranks, *rates = ("-" if figure is None else f"{figure:g}" for figure in figures)
        name = (run.collective or "-") + {"inferred": "*", "guessed": "?"}.get(run.named or "", "")
        where = run.label or ("+".join(run.hosts) if len(run.hosts) == 2 else run.source)
        rows.append([name, ranks, size_text(row.size) if row and row.size else "-", *rates, one.result, where])
    if len(report.runs) <= _MOST_ROWS:
        yield from table(rows)
        unnamed = any(one.run.named in ("inferred", "guessed") for one in report.runs)
        yield (
            "Bandwidths are GB/s."
            + " The log names no collective: * * is inferred from the rows, ? is a guess." * unnamed
        )
    passed = sum(one.result is Verdict.PASSED for one in report.runs)
    suspects = f" Suspect nodes: {', '.join(report.pairs.suspects)}." if report.pairs and report.pairs.suspects else ""
    yield from _ending(report, f"{passed} of {len(report.runs)} runs passed.{suspects}")


def nodes_text(report: NodeReport) -> Iterator[str]:
    """A row for each clique, and then the verdict."""
    rows = [["clique", "nodes", "healthy", "GPUs", "system"]]
    for clique in (*report.cliques, None):
        if nodes := [node for node in report.nodes if node.clique == clique]:
            counts = len(nodes), sum(not node.faults for node in nodes), sum(node.gpus for node in nodes)
            systems = ", ".join(sorted({node.gpu for node in nodes if node.gpu})) or "-"
            rows.append([clique or "(none)", *map(str, counts), systems])
    yield from table(rows)
    for name, present in (report.device_classes or {}).items():
        yield f"DeviceClass {name}: {'present' if present else 'missing'}"
    sound = sum(not node.faults for node in report.nodes)
    yield from _ending(report, f"{sound} of {len(report.nodes)} GPU nodes are healthy.")


def _ending(report: FabricReport | NodeReport, summary: str) -> Iterator[str]:
    yield from (f"note: {note}" for note in report.notes)
    yield f"{report.result}: {summary}"
    yield from (f"- {reason}" for reason in report.reasons)
