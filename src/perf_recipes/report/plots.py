"""The page's plots, as SVG, drawn by Matplotlib. No text from a log or a name goes into one."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from perf_recipes.config import flops_per_token
from perf_recipes.pages.drawing import new_axes, style, svg
from perf_recipes.report import wording
from perf_recipes.report.run_report import RunReport
from perf_recipes.results.timing import Point

_RUN_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#882255", "#999933")
_TIME_COLOURS = ("#009e73", "#56b4e9", "#0072b2", "#e69f00", "#d55e00", "#555555", "#c4c4c4")
_MOST_DRAWN = 1500


def plots(runs: Sequence[RunReport]) -> Iterator[tuple[str, str, bool]]:
    """The title, the SVG and whether it is wide, of each plot that the runs have data for."""
    with style():
        drawn = []
        if any(point.loss is not None for run in runs for points in run.run.series for point in points):
            drawn.append(("Loss", _loss(runs), False))
        if any(run.timing for run in runs):
            drawn.append(("Step time", _step_time(runs), False))
        if series := _by_size(runs):
            drawn.append(("Scaling", _scaling(series), False))
        if any(run.spent for run in runs):
            drawn.append(("Where the time went", _time(runs), True))
    yield from drawn


def _loss(runs: Sequence[RunReport]) -> str:
    axes = _over_steps("loss")
    for index, run in enumerate(runs):
        points = _thinned([point for points in run.run.series for point in points], "loss")
        _line(axes, index, len(runs), points, [math.nan if point.loss is None else point.loss for point in points])
    return _svg(axes, legend=len(runs) > 1)


def _step_time(runs: Sequence[RunReport]) -> str:
    axes = _over_steps("seconds")
    times: list[float] = []
    for index, run in enumerate(runs):
        if run.timing is None:
            continue
        points, warm_up = _thinned(run.timing.after_warm_up, "seconds"), run.timing.warm_up[:_MOST_DRAWN]
        colour = _line(axes, index, len(runs), points, [point.seconds for point in points])
        steps, seconds = [point.step for point in warm_up], [point.seconds for point in warm_up]
        axes.plot(steps, seconds, "o", ms=3.5, mfc="none", color=colour, label=None if times else "warm-up")
        times += [point.seconds for point in points + warm_up]
    published = sorted({run.comparison.published.step_s for run in runs if run.comparison.published})
    for index, step_s in enumerate(published):
        axes.axhline(step_s, color="#555555", linestyle="--", linewidth=1, label=None if index else "published")
    predicted = sorted({run.expectation.step_range_s for run in runs if run.expectation.step_range_s})
    for index, (low, high) in enumerate(predicted):
        axes.axhspan(low, high, color="#009e73", alpha=0.15, linewidth=0, label=None if index else "predicted")
    if max(times) > 4 * min(times):
        axes.set_yscale("log", base=2)
        axes.yaxis.set_major_formatter("{x:g}")
    else:
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    return _svg(axes, legend=True)


def _by_size(runs: Sequence[RunReport]) -> list[list[tuple[int, float, int]]]:
    """The GPUs, rate and index of the runs of each model, GPU and precision that ran at more than one size."""
    alike: dict[object, list[tuple[int, float, int]]] = {}
    for index, report in enumerate(runs):
        run, rate = report.run, report.rates.tokens_per_s
        if run.config and run.num_gpus and rate:
            key = flops_per_token(run.config), run.gpu, run.precision
            alike.setdefault(key, []).append((run.num_gpus, rate, index))
    return [sorted(points) for points in alike.values() if len({gpus for gpus, _, _ in points}) > 1]


def _scaling(series: list[list[tuple[int, float, int]]]) -> str:
    axes = new_axes(5.1, 2.5)
    for points in series:
        shares = [100 * rate / points[0][1] for _, rate, _ in points]
        label = ", ".join(wording.letter(index) for *_, index in points)
        axes.plot([gpus for gpus, _, _ in points], shares, marker="o", markersize=3, label=label)
    axes.set(xlabel="GPUs", ylabel="per-GPU speed, % of smallest run", ylim=(0, None))
    return _svg(axes, legend=True)


def _time(runs: Sequence[RunReport]) -> str:
    timed = {wording.letter(index): run.spent for index, run in enumerate(runs) if run.spent}
    axes = new_axes(10.4, 1.15 + 0.3 * len(timed))
    left = [0.0] * len(timed)
    for (key, name), colour in zip(wording.TIME_NAMES.items(), _TIME_COLOURS, strict=True):
        shares = [100 * asdict(spent)[key] / spent.wall for spent in timed.values()]
        if max(shares) >= 0.05:
            label = f"{name} {shares[0]:.1f}%" if len(timed) == 1 else name
            axes.barh(list(timed), shares, left=left, color=colour, label=label, height=0.7)
        left = [sum(pair) for pair in zip(left, shares, strict=True)]
    axes.set(xlim=(0, 100), xlabel="% of wall time")
    axes.invert_yaxis()
    if len(runs) == 1:
        axes.set_yticks([])
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=7, frameon=False)
    return _svg(axes, legend=False)


def _thinned(points: list[Point], key: str) -> list[Point]:
    """The highest point of each stretch, so that no spike is lost."""
    size = -(-len(points) // _MOST_DRAWN) or 1
    stretches = (points[start : start + size] for start in range(0, len(points), size))
    return [max(stretch, key=lambda point: getattr(point, key) or 0) for stretch in stretches]


def _line(axes: Axes, index: int, runs: int, points: list[Point], values: list[float]) -> str:
    colour, label = _RUN_COLOURS[index % len(_RUN_COLOURS)], wording.letter(index) if runs > 1 else None
    marker = "." if len(points) < 30 else ""
    axes.plot([point.step for point in points], values, color=colour, linewidth=1.3, marker=marker, label=label)
    return colour


def _over_steps(unit: str) -> Axes:
    axes = new_axes(5.1, 2.5)
    axes.set(xlabel="step", ylabel=unit)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.grid(axis="y", color="#e5e5e5")
    return axes


def _svg(axes: Axes, *, legend: bool) -> str:
    if legend:
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=6, frameon=False, borderaxespad=0, columnspacing=1)
    return svg(axes)
