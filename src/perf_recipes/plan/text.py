"""Plans and candidates in words and tables, for the terminal and the page alike."""

import math
import shlex
from collections.abc import Iterator, Sequence

from perf_recipes.plan.prediction import Plan
from perf_recipes.plan.pricing import PARTS
from perf_recipes.plan.ranking import Candidate
from perf_recipes.terminal import wrap
from perf_recipes.tuning import precision_of

MEMORY_PARTS = ("weights", "gradients", "optimizer", "activations", "buffers")


def to_text(result: Plan | Sequence[Candidate]) -> str:
    """What `plan` prints for a plan, or `tune` for its candidates."""
    return "\n".join(_plan_lines(result) if isinstance(result, Plan) else _candidate_lines(result))


def seconds(value: float) -> str:
    """Three significant digits, and never an exponent."""
    return f"{value:,.{min(max(2 - math.floor(math.log10(value)), 0), 9) if value > 0 else 0}f}"


def title(plan: Plan, *, ran_here: bool = False) -> str:
    """What the plan is of."""
    cfg, target = plan.config, plan.config.target
    system = plan.calibration.system if plan.calibration else target.gpu
    name = ("a local proxy of " if target.proxy == "local" else "") + (target.recipe or "the config")
    where = f"{target.num_gpus} rank{'s' * (target.num_gpus > 1)} of this machine"
    return f"{name} on {where if ran_here else f'{target.num_gpus} x {system}'}, {precision_of(cfg)}"


def memory_verdict(plan: Plan) -> str:
    """Whether it fits, and by how much."""
    memory, spare = plan.memory, plan.headroom_gib
    if spare is None:
        return f"The highest-memory rank reserves {memory.peak_reserved_gib:,.1f} GiB."
    if memory.verdict == "too close to call":
        least = max(rank.allocated_gib + rank.overhead_gib for rank in memory.ranks)
        said = (
            f"The highest-memory rank needs {least:,.1f} to {memory.needed_gib:,.1f} of {memory.capacity_gib:.1f} GiB"
        )
        return f"{said}, allowing for {memory.doubt}." if memory.doubt else f"{said}."
    left = f"{spare:,.1f} GiB to spare" if spare >= 0 else f"{-spare:,.1f} GiB over capacity"
    return f"The highest-memory rank uses {memory.peak_used_gib:,.1f} of {memory.capacity_gib:.1f} GiB: {left}."


def speed(plan: Plan) -> str:
    """The step time with its range, and the rates."""
    low, high = map(seconds, plan.step_range_s)
    rates = f"{plan.tokens_per_s_per_gpu:,.0f} tokens/s/GPU, {seconds(plan.tflops_per_gpu)} TFLOP/s/GPU"
    return f"A step takes {seconds(plan.step_s)} s ({low} to {high}): {rates}."


def memory_rows(plan: Plan) -> list[list[str]]:
    """A heading, then each pipeline rank in GiB."""
    names, capacity = (*MEMORY_PARTS, "allocated", "reserved", "overhead"), plan.memory.capacity_gib
    rows = [["PP rank", *(name.capitalize() for name in names), "Headroom"]]
    for rank in plan.memory.ranks:
        spare = "-" if capacity is None else f"{capacity - rank.used_gib:,.1f}"
        rows.append([str(rank.rank), *(f"{getattr(rank, f'{name}_gib'):,.1f}" for name in names), spare])
    return rows


def time_rows(plan: Plan) -> list[list[str]]:
    """A heading, then each part that takes any time."""
    shown = {PARTS[name]: part for name, part in plan.parts_s.items() if part >= 0.0005 * plan.step_s}
    rows = [[name.capitalize(), seconds(part), f"{part / plan.step_s:.1%}"] for name, part in shown.items()]
    return [["Part", "Seconds", "Share"], *rows]


def notes(plan: Plan) -> list[str]:
    """The calibration and the caveats."""
    if (fitted := plan.calibration) is None:
        return list(plan.caveats)
    said = f"Times are calibrated to {', '.join(fitted.runs)}, which took {fitted.scale:.3g} times the prediction"
    if any(not math.isclose(factor, fitted.scale, rel_tol=0.01) for factor in fitted.factors.values()):
        said += f" ({', '.join(f'{name} {factor:.2f}' for name, factor in fitted.factors.items())})"
    if (fitted.allocated, fitted.reserved) != (1, 1):
        said += (
            f". Memory is calibrated too: {fitted.allocated:.2f} times the predicted allocation and "
            f"{fitted.reserved:.2f} times the predicted reservation"
        )
    return [f"{said}.", *plan.caveats]


def _plan_lines(plan: Plan) -> Iterator[str]:
    yield f"Predicted for {title(plan)}"
    yield "\nPeak memory per GPU, in GiB"
    yield from _table(memory_rows(plan))
    yield "\nStep time on the average GPU; only exposed (non-overlapped) communication is counted"
    yield from _table(time_rows(plan))
    yield ""
    yield from (line for note in notes(plan) for line in wrap("! ", note))
    yield f"{plan.memory.verdict.upper()}. {memory_verdict(plan)}"
    yield speed(plan)


def _candidate_lines(candidates: Sequence[Candidate]) -> Iterator[str]:
    best = candidates[0]
    cfg, how = best.plan.config, "measured" if best.measured_step_s else "predicted"
    what = title(best.plan, ran_here=bool(best.measured_step_s))
    yield f"The best {how} layouts for {what}, at a global batch of {cfg.train.global_batch_size}"
    for place, one in enumerate(candidates, start=1):
        figures = one.to_json()
        rate = f"{seconds(figures['step_s'])} s per step, {figures['tokens_per_s_per_gpu']:,.0f} tokens/s/GPU"
        spare = "" if one.plan.headroom_gib is None else f", {one.plan.headroom_gib:,.1f} GiB to spare"
        yield f"\n{place}. {one.layout}"
        yield f"   {rate} ({figures['source']}); {figures['peak_reserved_gib']:,.1f} GiB{spare} (predicted)"
        yield from wrap("   ", one.reason) if one.reason else ()
        yield from (line for text in one.plan.warnings for line in wrap("   warning: ", text))
        yield f"   {shlex.join(one.overrides)}"
    yield ""
    for note in dict.fromkeys(note for one in candidates if not one.measured_step_s for note in notes(one.plan)):
        yield from wrap("! ", note)
    if best.measured_step_s:
        yield f"The runs are in {', '.join(sorted(one.run for one in candidates if one.run))}."
    else:
        yield (
            f"No layout has been run, and predicted step times may be off by {best.plan.spread:.0%}. --measure K runs "
            "the best K."
        )
    yield "To use a layout, add the overrides on its last line to your command."


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *figures in rows:
        yield f"  {name:<{first}}" + "".join(f"  {cell:>{width}}" for cell, width in zip(figures, widths, strict=True))
