"""A plan as one HTML file, with no script and nothing to fetch."""

from collections.abc import Iterator

from perf_recipes.pages import bullets, check_plotting, figure, head, table, tag
from perf_recipes.plan import text
from perf_recipes.plan.prediction import Plan

_METHOD = (
    "Made by perf-recipes. Every figure is predicted from the config's shapes and from efficiencies fitted to "
    "published runs. Times are those of the average GPU, and only exposed (non-overlapped) communication is counted."
)
_HEADINGS = {
    "fits": ("PASSED", "Predicted to fit"),
    "too close to call": ("INCOMPLETE", "Too close to call"),
    "does not fit": ("FAILED", "Predicted not to fit"),
}


def to_html(plan: Plan) -> str:
    """The whole page. It needs the `html` extra."""
    check_plotting()
    return "\n".join(_parts(plan)) + "\n"


def _parts(plan: Plan) -> Iterator[str]:
    from perf_recipes.plan.plots import plots

    (memory, parts, schedule), (style, verdict) = plots(plan), _HEADINGS[plan.memory.verdict]
    yield head(f"Plan for {text.title(plan)}")
    yield f'<header class="{style}">' + tag("h1", verdict) + tag("p", text.title(plan))
    yield bullets([text.memory_verdict(plan), text.speed(plan)]) + "</header>"
    if notes := [*plan.warnings, *text.notes(plan)]:
        yield tag("h3", "Caveats") + bullets(notes)
    yield tag("h2", "Memory") + figure(*memory, wide=True) + table(text.memory_rows(plan))
    yield (
        tag("h2", "Step time") + figure(*parts, wide=True) + figure(*schedule, wide=True) + table(text.time_rows(plan))
    )
    yield tag("footer", _METHOD) + "</body></html>"
