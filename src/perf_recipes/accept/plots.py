"""The report's plots, from its JSON. Importing this module loads Matplotlib."""

import statistics
from collections.abc import Iterator
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator

from perf_recipes.accept.stages import PAIRS, TOKENS
from perf_recipes.fabric.runs import size_text
from perf_recipes.pages.drawing import new_axes, style, svg

_SIZE, _MOST_TICKS = (5.2, 3.1), 24
_RED, _GREEN = "#b3261e", "#14733f"


def plots(report: dict[str, Any]) -> list[tuple[str, str]]:
    """Each one that has data, with its title."""
    with style():
        drawn = [*_matmuls(report), *_curves(report), *_pairs(report), *_scaling(report)]
        return [(title, svg(axes)) for title, axes in drawn]


def _plain(text: str) -> str:
    """A label that Matplotlib neither reads as mathematics nor lacks a letter for."""
    return "".join(letter if " " <= letter <= "~" else "?" for letter in text[-40:]).replace("$", r"\$").lstrip("_")


def _places(report: dict[str, Any]) -> dict[str, int]:
    return {node: at for at, node in enumerate(node for nodes in report["domains"].values() for node in nodes)}


def _name_nodes(axis: Any, places: dict[str, int], turn: int) -> None:
    names = list(places)[:: -(-len(places) // _MOST_TICKS)]
    axis.set_ticks([places[name] for name in names], [_plain(name[-14:]) for name in names], rotation=turn, fontsize=7)


def _matmuls(report: dict[str, Any]) -> Iterator[tuple[str, Axes]]:
    places, jobs = _places(report), [job for job in report["jobs"] if "matmul" in job["figures"]]
    if jobs:
        axes = new_axes(*_SIZE)
        colours = [_GREEN if job["result"] == "PASSED" else _RED for job in jobs]
        axes.scatter([places[job["nodes"][0]] for job in jobs], [job["figures"]["matmul"] for job in jobs], 12, colours)
        axes.set(ylabel="TFLOP/s", ylim=(0, 1.1 * max(job["figures"]["matmul"] for job in jobs)))
        _name_nodes(axes.xaxis, places, 90)
        yield "Matmul rate of each node's slowest processor", axes


def _curves(report: dict[str, Any]) -> Iterator[tuple[str, Axes]]:
    series: dict[str, dict[str, dict[int, list[float]]]] = {}
    for job in (job for job in report["jobs"] if job["curves"] and job["stands"]):
        for collective, curve in job["curves"].items():
            for size, busbw in curve:  # Jobs of other sizes round a message down by a little.
                points = series.setdefault(collective, {}).setdefault(job["benchmark"], {})
                points.setdefault(1 << max(size - 1, 0).bit_length(), []).append(busbw)
    for collective, benchmarks in series.items():
        axes = new_axes(*_SIZE)
        for name, points in benchmarks.items():
            sizes, figures = zip(*sorted(points.items()), strict=True)
            (line,) = axes.plot(sizes, [*map(statistics.median, figures)], marker="o", markersize=3, label=_plain(name))
            axes.fill_between(sizes, [*map(min, figures)], [*map(max, figures)], color=line.get_color(), alpha=0.15)
        axes.set_xscale("log", base=2)
        axes.set(xlabel="message size", ylabel="bus bandwidth, GB/s", ylim=(0, None))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: size_text(size)))
        axes.legend(frameon=False, fontsize=7)
        yield f"{collective}: the median job, and the range", axes


def _pairs(report: dict[str, Any]) -> Iterator[tuple[str, Axes]]:
    """A large cluster's nodes share cells, and a cell shows its slowest pair. One that failed outright counts as 0."""
    places = _places(report)
    jobs = [job for job in report["jobs"] if job["benchmark"] == PAIRS and job["result"] != "INCOMPLETE"]
    if not jobs:
        return
    step = -(-len(places) // 48)
    side = -(-len(places) // step)
    cells = [[float("nan")] * side for _ in range(side)]
    for job in sorted(jobs, key=lambda job: -job["figures"].get("alltoall", 0)):
        one, other = (places[node] // step for node in job["nodes"])
        cells[one][other] = cells[other][one] = job["figures"].get("alltoall", 0)
    axes, edges = new_axes(*_SIZE), [at * step - 0.5 for at in range(side + 1)]
    mesh = axes.pcolormesh(edges, edges, cells, vmin=0, cmap="viridis")
    scale = axes.figure.colorbar(mesh, label="GB/s")
    if scale.solids:
        scale.solids.set_rasterized(False)
    _name_nodes(axes.xaxis, places, 90)
    _name_nodes(axes.yaxis, places, 0)
    yield "All-to-all between pairs of nodes, over the network", axes


def _scaling(report: dict[str, Any]) -> Iterator[tuple[str, Axes]]:
    base_of = {one["name"]: one["base"] for one in report["benchmarks"]}
    series: dict[str, dict[int, list[float]]] = {}
    for job in (job for job in report["jobs"] if TOKENS in job["figures"] and job["stands"]):
        name = job["benchmark"]
        while base_of[name]:
            name = base_of[name]
        points = series.setdefault(name.rpartition(",")[0], {})
        points.setdefault(len(job["nodes"]), []).append(job["figures"][TOKENS])
    if not series:
        return
    axes = new_axes(*_SIZE)
    for name, points in series.items():
        nodes, first = sorted(points), statistics.median(points[min(points)])
        shares = [100 * statistics.median(points[count]) / first for count in nodes]
        axes.plot(nodes, shares, marker="o", markersize=3, label=_plain(name))
    axes.set(xlabel="nodes", ylabel="per-node speed, % of smallest job", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(frameon=False, fontsize=7, ncols=1 + len(series) // 8)
    yield "Scaling of training", axes
