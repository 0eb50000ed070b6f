"""The report as one HTML file, with no script and nothing to fetch."""

import base64
import importlib.util
from collections.abc import Iterable, Iterator, Sequence
from html import escape

from perf_recipes.config.values import show
from perf_recipes.errors import ConfigError
from perf_recipes.fabric.display import logs_text
from perf_recipes.report import wording
from perf_recipes.report.reporting import Report
from perf_recipes.report.run_report import RunReport
from perf_recipes.report.text import headline, side_by_side

_HEAD = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<link rel="icon" href="data:,">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 1040px; margin: 24px auto;
  padding: 0 20px; overflow-wrap: anywhere }
h1 { font-size: 24px; margin: 0 } h2 { font-size: 18px; margin: 22px 0 0 } h3 { font-size: 15px; margin: 14px 0 4px }
p, ul { margin: 4px 0 } ul { padding-left: 20px } small, footer, .quiet { color: #566070 }
header { border-left: 6px solid; padding: 10px 16px; border-radius: 4px }
.PASSED { border-color: #14733f; background: #e9f6ee } .FAILED { border-color: #b3261e; background: #fcecea }
.INCOMPLETE { border-color: #946200; background: #fdf4dd }
.labels span { display: inline-block; background: #fdf4dd; border-radius: 4px; padding: 2px 8px; margin: 2px 6px 2px 0;
  font-size: 13px }
.cards { display: grid; grid-template-columns: repeat(auto-fit, minmax(210px, 1fr)); gap: 8px; margin-top: 8px }
.cards div { border: 1px solid #dde2e8; border-radius: 4px; padding: 8px 12px; font-size: 13px }
.cards b { display: block; font-size: 21px } .cards small { font-size: 12px }
@media (min-width: 480px) { .cards div:last-child { grid-column: span 2 } }
.plots { display: flex; flex-wrap: wrap; gap: 0 16px } figure { margin: 0; flex: 1 1 380px } .wide { flex-basis: 100% }
img { width: 100%; max-height: 320px } table { border-collapse: collapse; margin-top: 6px } pre { overflow-x: auto }
th, td { text-align: left; padding: 3px 24px 3px 0; border-bottom: 1px solid #dde2e8 }
footer { font-size: 12px; margin-top: 20px }
</style>"""
_METHOD = (
    "Made by perf-recipes. Figures are measured from the log, unless marked as published or predicted. Goodput is the "
    "share of the wall time that went to steps that were kept, at their usual pace. Published results are NVIDIA's, "
    "for Megatron-Bridge."
)


def check_plotting() -> None:
    """Raise `ConfigError` unless a page can be made."""
    if importlib.util.find_spec("matplotlib") is None:
        raise ConfigError("The page's plots need Matplotlib. Run pip install 'perf-recipes[html]'.", ["--html"])


def to_html(report: Report) -> str:
    """The whole page. It needs the `html` extra."""
    check_plotting()
    return "\n".join(_parts(report)) + "\n"


def _parts(report: Report) -> Iterator[str]:
    from perf_recipes.report.plots import plots

    several, summary = len(report.runs) > 1, headline(report)
    names = [f"{wording.letter(index)}. " * several + run.run.name for index, run in enumerate(report.runs)]
    yield _HEAD
    yield _tag("title", f"{report.result}: {', '.join(run.run.name for run in report.runs)}") + "</head><body>"
    yield f'<header class="{report.result}">' + _tag("h1", report.result) + _tag("p", summary[0].upper() + summary[1:])
    yield _list(report.reasons) + "</header>"
    if several:
        yield _tag("h2", "Side by side") + _table([["", *names], *side_by_side(report)[1:]])
    for run, name in zip(report.runs, names, strict=True):
        yield from _run(run, name)
    yield '<div class="plots">'
    for title, svg, wide in plots(report.runs):
        source = f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
        yield f'<figure class="{"wide" * wide}">{_tag("h3", title)}<img alt="{title}" src="{source}"></figure>'
    yield "</div>"
    if report.differences:
        rows = [[key, *map(show, values)] for key, values in report.differences.items()]
        yield _tag("h2", "What differs") + _table([["", *names], *rows])
    if report.fabric:
        yield _tag("h2", "Fabric") + _tag("pre", "\n".join(logs_text(report.fabric)))
    yield _tag("footer", _METHOD) + "</body></html>"


def _run(run: RunReport, name: str) -> Iterator[str]:
    yield _tag("h2", name) + f'<p class="quiet">{escape(wording.subtitle(run))}</p>'
    yield f'<p class="labels">{"".join(_tag("span", label.text) for label in run.labels)}</p><div class="cards">'
    for figure in wording.figures(run):
        yield f"<div>{escape(figure.name)}{_tag('b', figure.value)}{_tag('small', figure.detail)}</div>"
    yield "</div>"
    if remarks := list(wording.remarks(run)):
        yield _tag("h3", "Findings") + _list(remarks)


def _tag(name: str, text: str) -> str:
    return f"<{name}>{escape(text)}</{name}>"


def _list(items: Sequence[str]) -> str:
    return f"<ul>{''.join(_tag('li', item) for item in items)}</ul>" if items else ""


def _table(rows: Sequence[Iterable[str]]) -> str:
    cells = ("".join(_tag("td" if index else "th", cell) for cell in row) for index, row in enumerate(rows))
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"
