"""The verdict on one run."""

import itertools
import statistics
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from perf_recipes.logs import Verdict
from perf_recipes.logs.failures import Failure
from perf_recipes.report.history import Attempt, History
from perf_recipes.report.inputs import Run
from perf_recipes.thresholds import holds

_ABSURD_LOSS = 100
"""Guessing among a million words has a loss of 14."""
WORKLOAD, THRESHOLD, HARDWARE = "WorkloadFailed", "ThresholdViolation", "HardwareFailureDetected"


class Reason(NamedTuple):
    """With a code it fails the run, and without one it leaves the run incomplete."""

    code: str | None
    text: str

    def __str__(self) -> str:
        return f"{self.code}: {self.text}" if self.code else self.text


def verdict_of(reasons: list[Reason]) -> Verdict:
    if any(reason.code for reason in reasons):
        return Verdict.FAILED
    return Verdict.INCOMPLETE if reasons else Verdict.PASSED


def reached_the_end(history: History) -> bool:
    """Megatron logs no last line when the steps are not a multiple of the interval."""
    if history.last_step is None or history.total_steps is None:
        return False
    left = history.total_steps - history.last_step
    return left <= 0 or (history.attempts[-1].done and left < history.interval)


def final_failure(history: History) -> Failure | None:
    """What ended the last launch. A launcher's complaint after a planned stop is none."""
    last = history.attempts[-1]
    if last.stopped:
        return None if last.failure and last.failure.kind in ("launcher", "time_limit") else last.failure
    return last.failure


def first_error(history: History) -> Failure | None:
    """The first that counts against the run, or else the first that made it restart."""
    counted = [failure for failure in (*history.fatal.values(), final_failure(history)) if failure]
    earlier = (attempt.failure for attempt in history.attempts[:-1] if attempt.failure and not attempt.stopped)
    doubt = history.attempts[-1].doubt
    return (
        min(counted, key=lambda failure: (failure.kind != "hardware", failure.distance), default=None)
        or doubt
        or next(earlier, None)
    )


def workload_reasons(run: Run, steps: int) -> Iterator[Reason]:
    """What is wrong with the run, however fast it was."""
    yield from _faults(run.history, steps)
    yield from _numbers(run)
    yield from _ending(run.history)
    yield from _other_jobs(run.history)
    if run.contradictions:
        yield Reason(None, f"The log does not match the specified workload: {'; '.join(run.contradictions.values())}.")


def _faults(history: History, steps: int) -> Iterator[Reason]:
    if hardware := history.fatal.get("hardware"):
        yield Reason(HARDWARE, str(hardware))
    if nan := history.fatal.get("nan"):
        yield Reason(WORKLOAD, str(nan))
    failure = final_failure(history)
    if failure and failure.kind not in history.fatal:
        yield Reason(WORKLOAD, str(failure))
    if not failure and (doubt := history.attempts[-1].doubt) and not history.attempts[-1].stopped:
        yield Reason(None, f"This line looks fatal: {doubt}. If it is harmless, pass part of its text to --ignore.")
    if history.skipped and not nan:
        scaling = history.loss_scaled and history.skipped < steps
        why = ", as FP16 does while it finds its loss scale" if history.loss_scaled else ""
        yield Reason(
            None if scaling else WORKLOAD, f"{history.skipped} of {steps} steps skipped the optimizer update{why}."
        )
    if history.unreadable:
        yield Reason(
            None,
            f"Step lines with no readable time or loss: {history.unreadable}. The log may be truncated or interleaved "
            "with other output.",
        )
    if history.missing:
        spans = [str(first) if first == last else f"{first} to {last}" for first, last in history.missing[:4]]
        yield Reason(None, f"Steps are missing from the log, among them {', '.join(spans)}.")


def _numbers(run: Run) -> Iterator[Reason]:
    """A flat loss is normal on uniformly random tokens, and so is a spike that passes."""
    history, losses = run.history, [point.loss for points in run.series for point in points if point.loss is not None]
    if losses:
        levels = [statistics.median(losses[start : start + 5]) for start in range(0, max(len(losses) - 4, 1), 5)]
        best, level, last = min(losses[0], *levels), statistics.median(losses[-5:]), losses[-1]
        if last > min(_ABSURD_LOSS, max(3 * best, best + 10)) or level > max(2 * best, best + 2):
            yield Reason(WORKLOAD, f"The loss diverged: it was {best:.4g}, and ended at {last:.4g}.")
        elif max(losses) > max(_ABSURD_LOSS, 3 * losses[0]):
            yield Reason(WORKLOAD, f"The loss exploded from {losses[0]:.4g} to {max(losses):.4g}.")
    if history.zero_loss:
        yield Reason(
            WORKLOAD, f"At step {history.zero_loss}, the loss is 0 or negative, which is impossible in real training."
        )
    # Megatron works out the norm only to clip by it.
    clipped = run.config.optimizer.clip_grad if run.config else history.settings.get("clip_grad") not in ("0", "0.0")
    if history.zero_gradients and clipped:
        yield Reason(
            None, f"At step {history.zero_gradients}, the gradient norm is 0, so nothing may have been learned."
        )


def _other_jobs(history: History) -> Iterator[Reason]:
    attempts = [attempt for attempt in history.attempts if attempt.points or attempt.sizes]
    if sign := next(filter(None, (_sign_of_another(history, *pair) for pair in itertools.pairwise(attempts))), None):
        yield Reason(None, f"The input contains more than one job ({sign}). Use a separate log for each job.")


def _sign_of_another(history: History, first: Attempt, later: Attempt) -> str | None:
    """A job may start over after a failure, and may change its sizes when it resumes."""
    if first.points and later.points:
        ended, began = first.points[-1].time, later.points[0].time
        if ended and began and began - later.points[0].seconds / 2 < ended - 1:
            return "their steps overlap in time"
    if later.resumed or not later.points:
        return None
    if changes := first.changes_to(later):
        fresh = not history.start_of(later) or first.total != later.total
        return "; ".join(changes) if fresh else None
    if first.total and first.total != later.total and not history.start_of(later):
        return f"{first.total} steps, then {later.total}"
    finished = first.points and first.points[-1].step == first.total and not first.failure
    return "one starts after another has finished" if finished and not history.start_of(later) else None


def _ending(history: History) -> Iterator[Reason]:
    last = history.attempts[-1]
    if final_failure(history):
        return
    if reached_the_end(history) and (last.points or last.done):
        if last.saves and not last.saves[-1].whole:
            began = f"The checkpoint save at step {last.saves[-1].step} began"
            yield Reason(
                None,
                f"{began}, but the log does not show that it completed. Rank 0 prints that line, so include its log.",
            )
        elif last.is_ours and not last.done:
            yield Reason(None, "The run reached its last step, but the log ends before the 'finished' line.")
    elif last.stopped and last.is_ours and not last.points:
        yield Reason(None, f"The last launch ended before its first step: {last.stopped}.")
    elif history.last_step is None:
        yield Reason(None, "The log has no steps. The last rank prints them, so give a log that includes it.")
    elif not last.points:
        yield Reason(None, f"The last launch completed no steps. The previous launch reached step {history.last_step}.")
    elif stopped := last.stopped:
        yield Reason(None, f"The run ended early, at step {history.last_step} of {history.total_steps}: {stopped}.")
    elif not history.fatal:
        words = f"after this line: {last.last_words}" if last.last_words else "and gives no cause"
        yield Reason(None, f"The log ends at step {history.last_step} of {history.total_steps}, {words}.")


def threshold_reasons(thresholds: Mapping[str, str], measured: Mapping[str, float | None]) -> Iterator[Reason]:
    """A threshold on a figure that the input does not give is not met."""
    for key, value in measured.items():
        if (expression := thresholds.get(key)) is None:
            continue
        if value is None:
            yield Reason(None, f"{key} has a threshold, but cannot be measured from this input.")
        elif not holds(expression, value):
            yield Reason(THRESHOLD, f"{key} is {value:.6g}, but must meet {expression}.")
