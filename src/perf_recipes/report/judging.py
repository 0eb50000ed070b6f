"""The verdict on one run."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from perf_recipes.logs import Verdict
from perf_recipes.report.history import History
from perf_recipes.report.signatures import Failure
from perf_recipes.report.thresholds import holds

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
    """What ended the last launch. A launcher's complaint after a finished run or a planned stop is none."""
    last = history.attempts[-1]
    failure = last.failure
    if failure and failure.kind in ("launcher", "time_limit") and last.stopped:
        return None
    if failure and failure.kind == "launcher" and last.done and reached_the_end(history):
        return None
    return failure


def first_error(history: History) -> Failure | None:
    """The first that counts against the run, or else the first that made it restart."""
    counted = [failure for failure in (*history.fatal.values(), final_failure(history)) if failure]
    earlier = (attempt.failure for attempt in history.attempts[:-1] if attempt.failure and not attempt.stopped)
    return min(counted, key=lambda failure: (failure.distance, failure.line), default=None) or next(earlier, None)


def workload_reasons(history: History, steps: int) -> Iterator[Reason]:
    """What is wrong with the run, however fast it was."""
    if hardware := history.fatal.get("hardware"):
        yield Reason(HARDWARE, str(hardware))
    if nan := history.fatal.get("nan"):
        yield Reason(WORKLOAD, str(nan))
    failure = final_failure(history)
    if failure and failure.kind not in history.fatal:
        yield Reason(WORKLOAD, str(failure))
    if history.skipped and not nan:
        scaling = history.loss_scaled and history.skipped < steps
        why = ", as FP16 does while it finds its loss scale" if history.loss_scaled else ""
        yield Reason(None if scaling else WORKLOAD, f"{history.skipped} of {steps} steps made no update{why}.")
    if history.unreadable:
        yield Reason(None, f"Step lines with no readable time or loss: {history.unreadable}. Is the log cut or mixed?")
    if history.missing:
        spans = [str(first) if first == last else f"{first} to {last}" for first, last in history.missing[:4]]
        yield Reason(None, f"Steps are missing from the log, among them {', '.join(spans)}.")
    last = history.attempts[-1]
    if failure or (reached_the_end(history) and (last.points or last.done)):
        return
    if history.last_step is None:
        yield Reason(None, "The log has no steps. The last rank prints them, so give a log that includes it.")
    elif not last.points:
        yield Reason(None, f"The last launch took no step. The one before reached step {history.last_step}.")
    elif stopped := last.stopped:
        yield Reason(None, f"It ended early, at step {history.last_step} of {history.total_steps}: {stopped}.")
    elif not history.fatal:
        yield Reason(None, f"The log ends at step {history.last_step} of {history.total_steps}, with no error.")


def threshold_reasons(thresholds: Mapping[str, str], measured: Mapping[str, float | None]) -> Iterator[Reason]:
    """A threshold on a figure that the input does not give is not met."""
    for key, value in measured.items():
        if (expression := thresholds.get(key)) is None:
            continue
        if value is None:
            yield Reason(None, f"{key} has a threshold, and the input does not give it.")
        elif not holds(expression, value):
            yield Reason(THRESHOLD, f"{key} is {value:.6g}, and must meet {expression}.")
