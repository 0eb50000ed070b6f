"""A plan, a status and a report for a terminal, and the words that the page shares with them."""

import functools
import itertools
import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from perf_recipes.accept.hostlists import compress
from perf_recipes.accept.isolation import number
from perf_recipes.terminal import table, wrap

_MOST_REASONS = 30
_table = functools.partial(table, wrap_last=True)


def cluster_words(gpu: str, nodes: int, domains: Sequence[int]) -> str:
    """Such as `36 nodes of gb300, in NVLink domains: 2 of 18`."""
    sizes = ", ".join(f"{count} of {size}" for size, count in Counter(domains).most_common())
    return f"{nodes:,} node{'s' * (nodes > 1)} of {gpu}" + f", in NVLink domains: {sizes}" * bool(domains)


def report_cluster(report: dict[str, Any]) -> str:
    """The same, of a report."""
    sizes = [len(nodes) for nodes in report["domains"].values()]
    return cluster_words(report["gpu"], sum(sizes), [] if "" in report["domains"] else sizes)


def limit_words(row: dict[str, Any]) -> str:
    """With the side of it that passes."""
    return "" if row["limit"] is None else f"≥ {number(row['limit'])}" if row["limit"] else "0"


def figure_words(row: dict[str, Any]) -> str:
    """With its unit."""
    return "not measured" if row["value"] is None else f"{number(row['value'])} {row['unit']}"


def span(counts: Iterable[int]) -> str:
    """Such as `18` or `17-18`."""
    found = sorted(set(counts))
    return "-".join(map(str, dict.fromkeys([found[0], found[-1]])))


def _time(seconds: float) -> str:
    return (
        f"{seconds:.0f} s"
        if seconds < 90
        else f"{seconds / 60:.0f} min"
        if seconds < 5400
        else f"{seconds / 3600:.1f} h"
    )


def plan_text(preview: dict[str, Any]) -> str:
    """Alike jobs share a line."""
    jobs, recipes = [["Stage", "Benchmark", "Jobs", "Nodes", "Each", "GPU-hours"]], dict[str, str]()
    for name, group in itertools.groupby(preview["jobs"], lambda job: job["benchmark"]):
        own = list(group)
        sizes = span(one["nodes"] for one in own)
        cost = f"{sum(one['gpu_hours'] for one in own):,.1f}"
        jobs.append([own[0]["stage"], name, str(len(own)), sizes, _time(max(one["seconds"] for one in own)), cost])
        recipes |= {name: shlex.join(own[0]["args"])} if own[0]["stage"] == "training" else {}
    criteria = [
        [
            row["name"],
            f"no {row['unit']}" if row["limit"] == 0 else f"{limit_words(row)} {row['unit']}".strip(),
            row["source"],
        ]
        for row in preview["criteria"]
    ]
    cluster = cluster_words(preview["gpu"], preview["nodes"], preview["domains"])
    total = f"Predicted for a healthy cluster with no queue wait: {_time(preview['hours'] * 3600)}"
    return "\n".join(
        [
            *(f"The {preview['suite']} plan for {cluster}", "", *_table(jobs), ""),
            *(*_table([["Benchmark", "Recipe"], *map(list, recipes.items())]), ""),
            *(*_table([["Criterion", "Limit", "Source"], *criteria]), ""),
            *(line for note in preview["notes"] for line in wrap("note: ", note)),
            f"{total}, and {preview['gpu_hours']:,.0f} GPU-hours in {len(preview['jobs']):,} jobs.",
        ]
    )


def report_text(report: dict[str, Any]) -> str:
    """The criteria, then the verdict with its reasons."""
    rows = [[row["result"], row["name"], figure_words(row), limit_words(row)] for row in report["criteria"]]
    reasons, more = report["reasons"][:_MOST_REASONS], len(report["reasons"]) - _MOST_REASONS
    return "\n".join(
        [
            *(*_table([["Result", "Criterion", "Worst figure", "Limit"], *rows]), ""),
            *(line for note in report["notes"] for line in wrap("note: ", note)),
            f"{report['result']}: {report_cluster(report)}",
            *(line for reason in reasons for line in wrap("- ", reason)),
            *[f"- {more} more reasons: --json lists them all."] * (more > 0),
        ]
    )


def status_text(status: dict[str, Any]) -> str:
    """What has ended, what is in flight, and what is left."""
    if status["finished"]:
        return f"The acceptance test has finished: {status['result']}."
    lines = ["The acceptance test was cancelled. `accept run` resumes it."] * status["cancelled"]
    lines.append(f"Ended: {', '.join(f'{n} {stage} jobs' for stage, n in status['jobs_ended'].items()) or 'none yet'}")
    lines += [f"Failed nodes: {compress(status['failed_nodes'])}"] * bool(status["failed_nodes"])
    flying = Counter((job["benchmark"], job["state"]) for job in status["in_flight"])
    lines += [f"In flight: {count} of {benchmark}: {state}" for (benchmark, state), count in flying.items()]
    return "\n".join([*lines, *wrap("Remaining: ", "; ".join(status["benchmarks_left"]))])
