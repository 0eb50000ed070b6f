"""Running candidates for a few steps on this machine, to rank them by what they really take."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from perf_recipes.errors import TrainingError
from perf_recipes.plan.calibration import Folder
from perf_recipes.plan.ranking import Candidate
from perf_recipes.plan.trials.loop import Limits, Loop, name_of
from perf_recipes.plan.trials.options import Runnable, option_of
from perf_recipes.plan.trials.record import Trial, Tuning
from perf_recipes.plan.trials.running import refuse_bad_input, refuse_unwritable, run_here
from perf_recipes.plan.trials.surrogate import Outcome


def measure(
    candidates: Sequence[Candidate], out: Folder, progress: Callable[[str], object] = lambda line: None
) -> list[Candidate]:
    """Run each in a folder under `out`, one after another. The fastest comes first, and any that failed come last.

    Raises:
        ConfigError: This machine cannot run them, or `out` cannot be written.
        TrainingError: Every run failed.
    """
    refuse_unwritable(Path(out))
    runnables = {
        option_of(one.plan.config, {"place": place}): Runnable(one.plan.config, one.overrides, one.layout)
        for place, one in enumerate(candidates)
    }
    tuning = Tuning("", "", str(out), 0)

    def runner(runnable: Runnable, seconds: float) -> tuple[str, Outcome]:
        folder = Path(out, str(1 + [one is runnable for one in runnables.values()].index(True)))
        progress(f"Running {len(tuning.trials) + 1} of {len(candidates)}: {runnable.layout}")
        refuse_bad_input(outcome := run_here(runnable, folder, seconds))
        return str(folder), outcome

    Loop(list(runnables), runnables.get, runner, tuning, Limits()).search(tries_all=True)
    trials = {trial.option: trial for trial in tuning.trials}
    tried = [_tried(one, trials[name_of(option)]) for one, option in zip(candidates, runnables, strict=True)]
    times = [one.measured_step_s for one in tried if one.measured_step_s]
    if not times:
        raise TrainingError(
            f"No candidate could be measured. {tried[0].reason if tried else 'There were no candidates.'}"
        )
    ranked = [_with_result(one, place, min(times)) for place, one in enumerate(tried, start=1)]
    return sorted(ranked, key=lambda one: (one.measured_step_s is None, one.measured_step_s))


def _tried(candidate: Candidate, trial: Trial) -> Candidate:
    reason = candidate.reason if trial.step_s else f"The trial in {trial.run} failed. {trial.error}"
    return replace(candidate, run=trial.run, measured_step_s=trial.step_s, reason=reason)


def _with_result(one: Candidate, predicted_place: int, best_s: float) -> Candidate:
    if one.measured_step_s is None:
        return one
    slower = one.measured_step_s / best_s - 1
    result = f"Measured {slower:.1%} slower than the best" if slower else "The fastest measured"
    return replace(one, reason=f"{result}; predicted rank: {predicted_place}.")
