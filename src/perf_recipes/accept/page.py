"""The acceptance report as one HTML file, with no script and nothing to fetch. Its first page is the one to sign."""

import importlib.util
from collections.abc import Iterator
from html import escape
from typing import Any

from perf_recipes.accept.folder import ARCHIVE, SUMS
from perf_recipes.accept.hostlists import compress
from perf_recipes.accept.text import figure_words, limit_words, report_cluster
from perf_recipes.pages import bullets, figure, head, table, tag

_MOST_ON_TOP, _MOST_LISTED, _MOST_NAMED = 8, 60, 80
_STYLE = """<style>
body { font-size: 13px } h2 { font-size: 16px; margin-top: 14px }
table { width: 100% } th, td { padding: 1px 10px 1px 0 }
.facts td:first-child { width: 7em; color: #566070 } .criteria td:nth-child(-n+4) { white-space: nowrap }
.criteria td:first-child { white-space: normal; min-width: 15em }
.criteria td:last-child { color: #566070; font-size: 90% }
.sign { display: flex; gap: 32px; margin-top: 34px; break-inside: avoid }
.sign p { flex: 1; border-top: 1px solid; padding-top: 2px }
.rack { display: flex; flex-wrap: wrap; gap: 2px; margin: 2px 0; align-items: center; break-inside: avoid }
.rack b { min-width: 5em; font-weight: normal }
.rack i { font-style: normal; border: 1px solid; border-radius: 2px; padding: 0 3px; min-width: 6px; height: 1.4em }
.rack .PASSED { border-color: #14733f } .rack .FAILED { border-color: #b3261e; background: #b3261e; color: #fff }
.rack .INCOMPLETE { border-color: #946200 }
@media print { body { font-size: 9px } h2 { font-size: 12px } .second { break-before: page } }
</style>"""
_METHOD = (
    "Figures are measured by the jobs listed in report.json; limits are from the plan. Published training figures are "
    "NVIDIA's, for Megatron-Bridge, and these jobs ran perf-recipes' own loop on the same Megatron-Core. In rehearsal "
    "without GPUs, that loop builds the same configs as Megatron-Bridge's and, for the recipes that were traced, "
    "issues the same kernels and collectives in the same order, apart from the differences that its manual lists. That "
    "shows that the GPUs are given the same work. It does not show that the two are equally fast."
)


def to_html(report: dict[str, Any]) -> str:
    """Without Matplotlib it has no plots, and says so."""
    return "\n".join([*_first_page(report), *_details(report)]) + "\n"


def _some(items: list[str], most: int) -> list[str]:
    cut = [item if len(item) <= 400 else f"{item[:400]}..." for item in items[:most]]
    return cut + [f"{len(items) - most} more: report.json lists them all."] * (len(items) > most)


def _day(stamp: str) -> str:
    return f"{stamp[:16].replace('T', ' ')} UTC"


def _first_page(report: dict[str, Any]) -> Iterator[str]:
    result, cluster = report["result"], report_cluster(report)
    yield head(f"Cluster acceptance: {result}") + _STYLE
    yield f'<header class="{escape(result)}">' + tag("h1", f"Cluster acceptance: {result}")
    yield "".join(f"<p>{tag('b', note)}</p>" for note in report["notes"][:1])
    yield bullets(_some(report["reasons"], _MOST_ON_TOP)) or tag("p", "Every node took part in every stage and passed.")
    yield "</header>"
    names = compress(node for nodes in report["domains"].values() for node in nodes)
    facts = {
        "Date": " to ".join(map(_day, filter(None, (report["started"], report["ended"])))),
        "Cluster": f"{cluster}; {' '.join(filter(None, (report['launcher'], report['place'])))}",
        "Nodes": _some([names], 1)[0],
        "Failed": _some([compress(report["failed_nodes"]) or "none"], 1)[0],
        "Not tested": _some([compress(report["untested_nodes"]) or "none"], 1)[0],
        "Software": "; ".join(f"{name} {version}" for name, version in report["software"].items()),
        "Plan": " ".join([f"{report['suite']}, {len(report['jobs']):,} jobs.", *report["notes"][1:]]),
        "Reruns": "; ".join(map(_rerun, report["reruns"])),
        "Evidence": (sums := report["evidence_sha256"]) and f"{ARCHIVE}, whose {SUMS} has the SHA-256 {sums}",
    }
    rows = "".join(f"<tr>{tag('td', name)}{tag('td', text)}</tr>" for name, text in facts.items() if text)
    yield f'<table class="facts">{rows}</table>'
    criteria = [
        [one["name"], one["result"], figure_words(one), limit_words(one), one["source"]] for one in report["criteria"]
    ]
    heading = ["Criterion", "Result", "Worst figure", "Limit", "Source"]
    yield f'{tag("h2", "Criteria")}<div class="criteria">{table([heading, *criteria])}</div><div class="sign">'
    yield "".join(tag("p", f"For the {side}: name, signature and date") for side in ("supplier", "buyer")) + "</div>"


def _rerun(earlier: dict[str, Any]) -> str:
    nodes = f" for {compress(earlier['failed_nodes'])}" * bool(earlier["failed_nodes"])
    return f"result was {earlier['result']}{nodes} on {_day(earlier['ended'])}; the jobs that had not passed were rerun"


def _details(report: dict[str, Any]) -> Iterator[str]:
    yield f'<div class="second">{tag("h2", "Nodes")}</div>'
    yield from _map(report)
    if report["reasons"][_MOST_ON_TOP:]:
        yield tag("h2", "Other reasons") + bullets(_some(report["reasons"][_MOST_ON_TOP:], _MOST_LISTED))
    if importlib.util.find_spec("matplotlib"):
        from perf_recipes.accept.plots import plots

        yield f'<div class="plots">{"".join(figure(title, svg, wide=False) for title, svg in plots(report))}</div>'
    else:
        yield tag("p", "The plots need Matplotlib. Run pip install 'perf-recipes[html]', then `accept report --html`.")
    if searched := [job for job in report["jobs"] if job["purpose"] != "first" or job["result"] != "PASSED"]:
        rows = [
            [job["benchmark"], _some([compress(job["nodes"])], 1)[0], job["purpose"], job["reason"] or "passed"]
            for job in searched[:_MOST_LISTED]
        ]
        yield tag("h2", "Failures, repeats and fault isolation jobs")
        yield table([["Benchmark", "Nodes", "Job", "Outcome"], *rows])
        yield tag("p", f"report.json has {len(searched) - _MOST_LISTED} more.") * (len(searched) > _MOST_LISTED)
    if report["remarks"]:
        yield tag("h2", "Remarks") + bullets(_some(report["remarks"], _MOST_LISTED // 2))
    yield tag("footer", _METHOD) + "</body></html>"


def _map(report: dict[str, Any]) -> Iterator[str]:
    """In a large cluster only the nodes that did not pass show their names."""
    states = dict.fromkeys(report["untested_nodes"], "INCOMPLETE") | dict.fromkeys(report["failed_nodes"], "FAILED")
    usual = "PASSED" if report["finished"] else "INCOMPLETE"
    is_small = sum(map(len, report["domains"].values())) <= _MOST_NAMED
    yield tag("p", "Red: failed. Yellow: not tested in every stage. Green: no fault was traced to the node.")
    for rack, nodes in report["domains"].items():
        cells = [
            f'<i class="{states.get(node, usual)}" title="{escape(node)}">'
            f"{escape(node) * (is_small or node in states)}</i>"
            for node in nodes
        ]
        label = rack if len(rack) <= 16 else f"...{rack[-13:]}"
        yield f'<div class="rack">{tag("b", label) * bool(rack)}{"".join(cells)}</div>'
