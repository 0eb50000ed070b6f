"""The page of a simulated acceptance, in a browser."""

import base64
import json
import sys
from xml.etree import ElementTree

from support.browser import in_chromium, needs_chromium, printed_pages
from support.simulated_cluster import Simulation, plan_for

from perf_recipes.accept.page import to_html

HOSTILE = ["<script>alert(1)</script>", '"><img src=x onerror=alert(1)>', "$\\frac{$ &amp;", "ノード\u202e", "x" * 300]


def page_of(report, tmp_path):
    (page := tmp_path / "report.html").write_text(to_html(json.loads(json.dumps(report))))
    return page


@needs_chromium
def test_hostile_names_stay_text(tmp_path):
    names = [*HOSTILE, *(f"n{number}" for number in range(31))]
    plan = plan_for("gb300", 36, names=names, racks={"</b><iframe>": names[:18], "b": names[18:]})
    report = Simulation(plan, {HOSTILE[0]: ("slow port", 0.5), HOSTILE[1]: ("dies in training", None)}).report()
    document, console = in_chromium(page_of(report, tmp_path))
    assert (console, report["failed_nodes"]) == ([], HOSTILE[:2])
    assert not document.tags & {"script", "iframe"} and "onerror" not in document.attributes
    for words in (*HOSTILE, "Simulated", "For the buyer", "Driver 580.1", "Megatron-Bridge", report["started"][:10]):
        assert words in document.text
    assert " ".join(title.split()[0] for title in document.images) == "Matmul all_reduce: alltoall: All-to-all Scaling"
    for source in document.images.values():
        picture = ElementTree.fromstring(base64.b64decode(source.removeprefix("data:image/svg+xml;base64,")))
        assert len(picture.findall(".//{*}path")) > 10


@needs_chromium
def test_a_large_cluster_prints_to_a_few_pages(tmp_path):
    faults = {"node0007": ("slow GPU", 0.7), "node0500": ("dead port", None), "node1100": ("slow host", 0.6)}
    assert printed_pages(page_of(Simulation(plan_for("gb200", 1152), faults).report(), tmp_path)) <= 6


def test_without_matplotlib_the_verdict_still_has_its_page(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    page = to_html(Simulation(plan_for("h100", 4)).report())
    assert "Cluster acceptance: PASSED" in page and "perf-recipes[html]" in page
