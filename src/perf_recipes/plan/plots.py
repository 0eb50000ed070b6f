"""The plan's plots, as SVG, drawn by Matplotlib."""

from matplotlib.axes import Axes
from matplotlib.patches import Patch

from perf_recipes.model.pipeline import Schedule
from perf_recipes.pages.drawing import new_axes, style, svg
from perf_recipes.plan.prediction import Plan
from perf_recipes.plan.pricing import PARTS
from perf_recipes.plan.text import MEMORY_PARTS
from perf_recipes.plan.timeline import timeline

_WIDTH, _TALLEST, _MOST_PASSES = 10.4, 3.3, 1500
_MEMORY_COLOURS = ("#0072b2", "#56b4e9", "#009e73", "#e69f00", "#cc79a7")
_TIME_COLOURS = (
    *("#0072b2", "#56b4e9", "#009e73", "#8fd1b8"),
    *("#d55e00", "#f0e442", "#e69f00", "#a05a2c", "#cc79a7", "#7a4f9a"),
    *("#c4c4c4", "#8a8a8a", "#444444"),
)
_PASS_COLOURS = {True: ("#0072b2", "#56b4e9"), False: ("#d55e00", "#e69f00")}


def plots(plan: Plan) -> list[tuple[str, str]]:
    """The title and the SVG of the memory bars, the step's parts and the pipeline's timeline."""
    with style():
        return [
            ("Peak memory per pipeline rank", _memory(plan)),
            ("Step time breakdown", _parts(plan)),
            _schedule(plan),
        ]


def _memory(plan: Plan) -> str:
    ranks, capacity = plan.memory.ranks, plan.memory.capacity_gib
    axes, left = _by_rank(len(ranks), "GiB"), [0.0] * len(ranks)
    bars = {name: [getattr(rank, f"{name}_gib") for rank in ranks] for name in MEMORY_PARTS}
    bars["reserved, unallocated"] = [rank.reserved_gib - rank.allocated_gib for rank in ranks]
    bars["overhead"] = [rank.overhead_gib for rank in ranks]
    for (name, sizes), colour in zip(bars.items(), (*_MEMORY_COLOURS, "#c4c4c4", "#8a8a8a"), strict=True):
        axes.barh(range(len(ranks)), sizes, left=left, color=colour, label=name, height=0.75)
        left = [sum(pair) for pair in zip(left, sizes, strict=True)]
    if capacity:
        axes.axvline(capacity, color="#b3261e", linestyle="--", linewidth=1.2, label=f"the GPU's {capacity:.0f} GiB")
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=8, frameon=False)
    return svg(axes)


def _parts(plan: Plan) -> str:
    axes, left = new_axes(_WIDTH, 1.6), 0.0
    for (key, name), colour in zip(PARTS.items(), _TIME_COLOURS, strict=True):
        if (seconds := plan.parts_s[key]) >= 0.005 * plan.step_s:
            axes.barh(0, seconds, left=left, color=colour, label=f"{name} {seconds / plan.step_s:.0%}")
            left += seconds
    low, high = plan.step_range_s
    spread = [[plan.step_s - low], [high - plan.step_s]]
    axes.errorbar(plan.step_s, -0.6, xerr=spread, fmt="o", ms=4, capsize=3, color="#1c2430", label="range")
    axes.set(xlabel="seconds", yticks=[], ylim=(-0.85, 0.5))
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=5, frameon=False)
    return svg(axes)


def _schedule(plan: Plan) -> tuple[str, str]:
    """A long step is drawn with fewer microbatches: its middle only repeats."""
    ranks, _, actual, group = schedule = Schedule.of(plan.config)
    drawn = min(actual, group * max(min(_MOST_PASSES // (2 * len(plan.stages_s) * group), max(16 // group, 3)), 1))
    bars: dict[tuple[int, str], list[tuple[float, float]]] = {}
    for (stage, _, is_forward), (start, end) in timeline(plan.stages_s, schedule._replace(microbatches=drawn)).items():
        chunk, rank = divmod(stage, ranks)
        bars.setdefault((rank, _PASS_COLOURS[is_forward][chunk % 2]), []).append((start, end - start))
    axes = _by_rank(ranks, "seconds")
    for (rank, colour), spans in bars.items():
        axes.broken_barh(spans, (rank - 0.4, 0.8), facecolor=colour, edgecolor="white", linewidth=0.3)
    shades = " (shades distinguish virtual stages)" * (len(plan.stages_s) > ranks)
    keys = [
        Patch(color=_PASS_COLOURS[True][0], label="forward"),
        Patch(color=_PASS_COLOURS[False][0], label=f"backward{shades}"),
    ]
    axes.legend(handles=keys, loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False)
    axes.set_xlim(left=0)
    return "Pipeline timeline" + f", with {drawn} of the {actual} microbatches" * (drawn < actual), svg(axes)


def _by_rank(ranks: int, unit: str) -> Axes:
    axes = new_axes(_WIDTH, min(1.1 + 0.25 * ranks, _TALLEST))
    axes.set(xlabel=unit, ylabel="PP rank", yticks=range(0, ranks, -(-ranks // 16)), ylim=(ranks - 0.5, -0.5))
    return axes
