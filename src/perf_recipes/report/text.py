"""The report for a terminal."""

from collections.abc import Iterator, Sequence
from itertools import takewhile

from perf_recipes.config.values import show
from perf_recipes.fabric.display import logs_text
from perf_recipes.report import wording
from perf_recipes.report.profiles import display
from perf_recipes.report.reporting import Report
from perf_recipes.terminal import table, wrap

_MOST_DIFFERENCES = 40
MOST_COLUMNS = 3
"""With more runs than this, each has a row in place of a column."""


def to_text(report: Report) -> str:
    """Each run, then all side by side, then the verdict."""
    return "\n".join(_lines(report))


def _lines(report: Report) -> Iterator[str]:
    several = len(report.runs) > 1
    for index, run in enumerate(report.runs):
        yield f"{wording.letter(index)}. " * several + f"{run.run.name}: {wording.subtitle(run)}"
        for name, value, detail in wording.figures(run):
            yield from wrap(f"  {name:<17} {value:<11} ", detail)
        for label in run.labels:
            yield from wrap("  ! ", label.text)
        for remark in wording.remarks(run):
            yield from wrap("  * ", remark)
        yield ""
    if several:
        changed, more = differences(report)
        if len(report.runs) > MOST_COLUMNS:
            yield from table(in_rows(report))
            yield from (line for key, values in changed.items() for line in wrap("  ", f"{key}: {grouped(values)}"))
        else:
            rows = [[key, *cut_to(32, values)] for key, values in changed.items()]
            yield from table(side_by_side(report) + rows)
        yield from [*more, ""]
    if columns := profile_columns(report):
        yield from [*display.lines(columns), ""]
    if report.fabric:
        yield "Fabric"
        yield from (f"  {line}" for line in logs_text(report.fabric))
        yield ""
    yield f"{report.result}: {headline(report)}"
    yield from (f"- {reason}" for reason in report.reasons)


def profile_columns(report: Report) -> list[display.Column]:
    """Each profiled rank of one run, or the first of each of several."""
    columns, several = [], len(report.runs) > 1
    for index, run in enumerate(report.runs):
        gpu = run.run.config.target.gpu if run.run.config else None
        for place, profile in enumerate(run.profiles[:1] if several else run.profiles):
            heading = wording.letter(index) if several else f"rank {profile.rank}"
            columns.append(display.Column(heading, profile, None if place else run.expectation.parts_s, gpu))
    return columns


def side_by_side(report: Report) -> list[list[str]]:
    """A heading, then a row for the verdict and for each figure."""
    columns = [wording.figures(run) for run in report.runs]
    return [
        ["", *map(wording.letter, range(len(columns)))],
        ["Result", *("baseline" if run.is_baseline else run.result for run in report.runs)],
        *([row[0].name, *(figure.value for figure in row)] for row in zip(*columns, strict=True)),
    ]


def in_rows(report: Report) -> list[list[str]]:
    """The same with a row for each run, less the figures that say least."""
    kept = [row for row in side_by_side(report) if row[0] not in ("Predicted step", "First step after")]
    return [list(row) for row in zip(*kept, strict=True)]


def differences(report: Report) -> tuple[dict[str, list[object]], list[str]]:
    """The settings to show, and a sentence about the others. Of runs of different models, only the layouts matter."""
    found, layouts = report.differences, ("target.", "train.", "model.seq_length")
    if len(report.runs) > MOST_COLUMNS and found.keys() & {"model.hidden_size", "model.num_layers"}:
        found = {key: values for key, values in found.items() if key.startswith(layouts) or "parallel_size" in key}
    shown = dict(list(found.items())[:_MOST_DIFFERENCES])
    left = len(report.differences) - len(shown)
    return shown, [f"{left} more settings differ: --json lists them all."] * bool(left)


def cut_to(width: int, values: Sequence[object]) -> list[str]:
    """Long values lose the beginning that they share, and their ends too if they can still be told apart."""
    texts = [show(value) for value in values]
    if (excess := max(map(len, texts)) - width) <= 0:
        return texts
    shared = takewhile(lambda letters: len(set(letters)) == 1, zip(*texts, strict=False))
    start = min(len(list(shared)), excess + 3)
    texts = [f"...{text[start:]}" for text in texts] if start > 3 else texts
    cut = [text if len(text) <= width else f"{text[: width - 3]}..." for text in texts]
    return cut if len(set(cut)) == len(set(texts)) else texts


def grouped(values: Sequence[object]) -> str:
    """Each value with the runs that have it, such as `2 (A, C); 4 (B)`."""
    runs: dict[str, list[str]] = {}
    for index, text in enumerate(cut_to(48, values)):
        runs.setdefault(text, []).append(wording.letter(index))
    return "; ".join(f"{value} ({', '.join(letters)})" for value, letters in runs.items())


def headline(report: Report) -> str:
    """What the verdict rests on."""
    if report.reasons:
        return "a check was not met." if report.result == "FAILED" else "there is not enough evidence to pass."
    held = [f"{key} ({expression})" for key, expression in report.thresholds.items()]
    held += ["the baseline"] * report.runs[0].is_baseline
    parts = [
        "training reached its last step and ended cleanly, with no NaN or divergence and no skipped or missing step."
    ]
    parts += [f"Criteria met: {', '.join(held)}."] * bool(held)
    if warning := report.speed_warning:
        parts.append(f"However, {warning}{'' if 'under' in warning else ': use --threshold or --baseline'}.")
    parts += [f"Lines with {' or '.join(map(repr, report.ignored))} were ignored."] * bool(report.ignored)
    return " ".join(parts)
