"""The report as one HTML file, with no script and nothing to fetch."""

from collections.abc import Iterator
from html import escape

from perf_recipes.config.values import show
from perf_recipes.fabric.display import logs_text
from perf_recipes.pages import bullets, check_plotting, figure, head, table, tag
from perf_recipes.report import wording
from perf_recipes.report.profiles import display
from perf_recipes.report.reporting import Report
from perf_recipes.report.run_report import RunReport
from perf_recipes.report.text import (
    MOST_COLUMNS,
    differences,
    grouped,
    headline,
    in_rows,
    profile_columns,
    side_by_side,
)

_MOST_ON_TOP = 8
_METHOD = (
    "Made by perf-recipes. Figures are measured from the log, unless marked as published or predicted. Goodput is "
    "the fraction of wall time spent on useful steps, not counting steps redone after a restart. Each warm-up or "
    "stalled step counts as one median step of useful time; the excess is lost. Published results are NVIDIA's, for "
    "Megatron-Bridge."
)


def to_html(report: Report) -> str:
    """The whole page. It needs the `html` extra."""
    check_plotting()
    return "\n".join(_parts(report)) + "\n"


def _parts(report: Report) -> Iterator[str]:
    from perf_recipes.report.plots import plots

    several, summary = len(report.runs) > 1, headline(report)
    names = [f"{wording.letter(index)}. " * several + run.run.name for index, run in enumerate(report.runs)]
    yield head(f"{report.result}: {', '.join(run.run.name for run in report.runs)}")
    warning = None if report.reasons else report.speed_warning
    colour, banner = ("caution", f"{report.result}, but {warning}") if warning else (report.result, report.result)
    yield f'<header class="{colour}">' + tag("h1", banner) + tag("p", summary[0].upper() + summary[1:])
    yield bullets(report.reasons[:_MOST_ON_TOP]) + "</header>"
    if others := report.reasons[_MOST_ON_TOP:]:
        yield tag("h2", "Other reasons") + bullets(others)
    if many := len(report.runs) > MOST_COLUMNS:
        yield tag("h2", "Runs") + table(in_rows(report))
    elif several:
        yield tag("h2", "Side by side") + table([["", *names], *side_by_side(report)[1:]])
    for run, name in zip(report.runs, names, strict=True):
        yield from _briefly(run, name) if many else _run(run, name)
    yield '<div class="plots">'
    for title, svg, wide in plots(report.runs):
        yield figure(title, svg, wide=wide)
    yield "</div>"
    if columns := profile_columns(report):
        yield display.section(columns)
    if report.differences:
        changed, more = differences(report)
        rows = [[key, *([grouped(values)] if many else map(show, values))] for key, values in changed.items()]
        yield tag("h2", "What differs") + table([["", *(["Values"] if many else names)], *rows])
        yield from (tag("p", sentence) for sentence in more)
    if report.fabric:
        yield tag("h2", "Fabric") + tag("pre", "\n".join(logs_text(report.fabric)))
    yield tag("footer", _METHOD) + "</body></html>"


def _briefly(run: RunReport, name: str) -> Iterator[str]:
    yield tag("h3", name) + f'<p class="quiet">{escape(wording.subtitle(run))}</p>'
    yield bullets([*(label.text for label in run.labels), *wording.remarks(run)])


def _run(run: RunReport, name: str) -> Iterator[str]:
    yield tag("h2", name) + f'<p class="quiet">{escape(wording.subtitle(run))}</p>'
    yield f'<p class="labels">{"".join(tag("span", label.text) for label in run.labels)}</p><div class="cards">'
    for card in wording.figures(run):
        yield f"<div>{escape(card.name)}{tag('b', card.value)}{tag('small', card.detail)}</div>"
    yield "</div>"
    if remarks := list(wording.remarks(run)):
        yield tag("h3", "Findings") + bullets(remarks)
