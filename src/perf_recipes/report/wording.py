"""A report's figures in words, for the terminal and the page alike."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from typing import NamedTuple

from perf_recipes.report.goodput import shows_start, time_to_first_step
from perf_recipes.report.run_report import RunReport
from perf_recipes.results.timing import mean_s, steps_in

UNKNOWN = "-"
TIME_NAMES = {
    "training": "training",
    "start_up": "start-up",
    "saves": "saves",
    "redone": "redone steps",
    "stalls": "stalls",
    "down": "downtime",
    "other": "other",
}


class Figure(NamedTuple):
    name: str
    value: str
    detail: str = ""


def number(value: float | None, unit: str = "") -> str:
    """Four significant digits, and never an exponent."""
    if value is None:
        return UNKNOWN
    return f"{value:,.{min(max(3 - math.floor(math.log10(value)), 0), 9) if value > 0 else 0}f}{unit}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def subtitle(report: RunReport) -> str:
    """What ran, on what, and how far."""
    run, history = report.run, report.run.history
    on_cpus = " on CPU" in history.remarks.get("portable", "")
    parts = [
        run.config and run.config.target.recipe,
        run.num_gpus and f"{run.num_gpus} x {run.gpu or ('CPU rank' if on_cpus else 'GPU')}",
        run.precision,
        f"step {history.last_step} of {history.total_steps}" if history.step_lines else "no steps",
        len(history.attempts) > 1 and f"{len(history.attempts)} launches",
    ]
    return ", ".join(str(part) for part in parts if part)


def figures(report: RunReport) -> list[Figure]:
    """The same names for every run, so that runs line up."""
    run, rates, history = report.run, report.rates, report.run.history
    needs = [flag for flag, known in (("-ng", run.num_gpus), ("-sl", run.seq_length)) if not known]
    counted = "counted from the config" if rates.tflops != rates.logged_tflops else "as logged"
    return [
        Figure("Step time", number(report.step_s, " s"), _step_detail(report)),
        _predicted(report),
        Figure(
            "Tokens/s/GPU",
            number(rates.tokens_per_s),
            f"use --recipe, or {' and '.join(needs)}" if needs and report.timing else "",
        ),
        Figure("TFLOP/s/GPU", number(rates.tflops), counted if rates.tflops else ""),
        _mfu(report),
        _memory(report),
        Figure("First step after", duration(time_to_first_step(history, report.timing))),
        _goodput(report),
        _published(report),
    ]


def _step_detail(report: RunReport) -> str:
    if (timing := report.timing) is None:
        return ""
    count = steps_in(timing.counted)
    parts = [f"mean of {count:,} steps" if count > 1 else "one step"]
    if len(timing.after_warm_up) > 1:
        parts.append(f"p5 to p95: {number(timing.percentile(0.05))} to {number(timing.percentile(0.95), ' s')}")
    graphs = report.run.config and report.run.config.model.cuda_graph_impl != "none"
    if timing.settled:
        parts.append(f"{steps_in(timing.warm_up)} excluded as warm-up{' and graph capture' if graphs else ''}")
    else:
        parts.append("too few steps to exclude all warm-up")
    if timing.stalls and timing.counted is timing.steady:
        parts.append(f"{number(mean_s(timing.after_warm_up), ' s')} with stalls")
    if (stride := report.run.history.stride) > 1:
        parts.append(f"log lines averaged in groups of {stride}")
    return "; ".join(parts)


def _predicted(report: RunReport) -> Figure:
    name, expected = "Predicted step", report.expectation
    if expected.step_range_s is None:
        return Figure(name, UNKNOWN, f"not predicted: {expected.why_not}")
    low, high = expected.step_range_s
    parts = [f"{number(low)} to {number(high, ' s')}"]
    if expected.ratio and report.step_s:
        place = "within" if low <= report.step_s <= high else "outside"
        parts.append(f"the measured step differs by {expected.ratio - 1:+.1%}, {place} that range")
    parts += ["extrapolated: see `perf-recipes plan`"] * bool(expected.caveats)
    return Figure(name, number(expected.step_s, " s"), "; ".join(parts))


def _memory(report: RunReport) -> Figure:
    memory, expected = report.run.history.memory, report.expectation
    measured, predicted = "not in the log", ""
    if expected.peak_allocated_gib:
        sizes = number(expected.peak_allocated_gib, " GiB"), number(expected.peak_reserved_gib, " GiB")
        predicted = "; plan predicts {} allocated and {} reserved".format(*sizes)
    if memory:
        measured = "measured, resident" if memory.resident else "measured, allocated"
        measured += f" on rank {memory.rank}" * (memory.rank is not None)
        measured += f", with {number(memory.reserved_gib, ' GiB')} reserved" * bool(memory.reserved_gib)
    if memory and expected.peak_allocated_gib:
        if memory.resident:
            predicted = f"; plan predicts {sizes[0]} of tensors, and does not count Python or the libraries"
        else:
            predicted += (
                f"; the measured allocation differs by {memory.allocated_gib / expected.peak_allocated_gib - 1:+.1%}"
            )
    return Figure("Peak memory", number(memory.allocated_gib if memory else None, " GiB"), measured + predicted)


def _mfu(report: RunReport) -> Figure:
    rates, run = report.rates, report.run
    if rates.mfu:
        return Figure("MFU", f"{rates.mfu:.1%}", f"of {rates.peak}")
    why = (
        "this device's peak FLOP/s is unknown"
        if run.config
        else "set the precision with -c"
        if run.gpu
        else "use --recipe or -g"
    )
    return Figure("MFU", UNKNOWN, why if rates.tflops else "")


def _goodput(report: RunReport) -> Figure:
    if (spent := report.spent) is None:
        return Figure("Goodput", UNKNOWN, "requires a complete log with timestamps" if report.timing else "")
    lost = [f"{TIME_NAMES[key]} {duration(s)}" for key, s in asdict(spent).items() if key != "training" and s >= 0.05]
    unseen = not all(map(shows_start, report.run.history.attempts))
    detail = f"of {duration(spent.wall)}" + (f"; lost: {', '.join(lost)}" if lost else "")
    return Figure("Goodput", f"{spent.goodput:.1%}", detail + "; the log does not show start-up" * unseen)


def _published(report: RunReport) -> Figure:
    comparison = report.comparison
    if (row := comparison.published) is None:
        return Figure("% of published", UNKNOWN, f"not compared: {comparison.why_not}")
    parts = [f"NVIDIA published {row.tokens_per_s_per_gpu:,} tokens/s/GPU with container {row.container}"]
    parts += comparison.caveats
    if others := comparison.other_containers:
        parts.append(
            "other containers: " + ", ".join(f"{rate:,} with {container}" for container, rate in others.items())
        )
    return Figure("% of published", f"{comparison.ratio:.1%}", "; ".join(parts))


def remarks(report: RunReport) -> Iterator[str]:
    """The diagnosis, and the change from the baseline."""
    if report.is_baseline:
        yield from (f"Problem in the baseline run (does not affect the result): {reason}" for reason in report.reasons)
    if (change := report.change) and change.slowdown is not None:
        yield f"Compared with the baseline, GPU time per token is {change.slowdown:+.1%}; noise is {change.noise:.1%}."
    yield from (finding.text for finding in report.findings)


def letter(index: int) -> str:
    """A run's short name: A to Z, then its number."""
    return chr(ord("A") + index) if index < 26 else str(index + 1)
