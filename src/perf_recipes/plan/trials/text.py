"""A tuning in words."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from perf_recipes.plan.text import seconds
from perf_recipes.plan.trials.record import WINNER, Comparison, Trial, Tuning
from perf_recipes.terminal import wrap


def trial_line(trial: Trial) -> str:
    """Its run folder's name, what ran, and how that ended."""
    what = f"the recipe itself ({trial.layout})" if not trial.option else trial.layout
    ended = "out of memory" if trial.out_of_memory else f"failed. {trial.error}"
    ended = f"{seconds(trial.step_s)} s" if trial.step_s else ended
    return f"{Path(trial.run).name}. {'Again, ' * trial.is_repeat}{what}: {ended}"


def tuning_text(tuning: Tuning) -> str:
    """What `tune report` prints."""
    return "\n".join(_lines(tuning))


def _lines(tuning: Tuning) -> Iterator[str]:
    yield f"Measured step times of {tuning.title}\n"
    yield from (line for trial in tuning.trials for line in wrap("  ", trial_line(trial)))
    state = f"The search ended because {tuning.stopped}" if tuning.stopped else "The job is running, or was killed"
    spent = f"{tuning.spent_gpu_hours:,.4g} of {tuning.budget_gpu_hours:,.4g} GPU-hours"
    yield f"\n{state}. It has used {spent}."
    if (found := tuning.comparison) is None:
        yield f"{tuning.result}. No trial has run to its end. Their logs are in {Path(tuning.folder, 'trials')}."
        return
    yield f"Winner: {found.winner.layout if found.winner.option else 'the recipe itself'}"
    yield from (line for text in found.winner.warnings for line in wrap("  warning: ", text))
    yield from [f"  {shlex.join(found.winner.overrides)}"] * bool(found.winner.overrides)
    noise = "" if found.step_noise_s is None else f" +/- {seconds(found.step_noise_s)}"
    yield f"A step takes {seconds(found.step_s)}{noise} s. {_gain(tuning, found)}"
    if tuning.result != "PASSED":
        yield f"{tuning.result}. To go on, run the same command with this --out, and enough --gpu-hours and --measure."
    yield f"Its recipe is {Path(tuning.folder, WINNER)}."


def _gain(tuning: Tuning, found: Comparison) -> str:
    if found.gain is None or found.recipe_step_s is None:
        own = [trial for trial in tuning.trials if not trial.option]
        why = "did not run in the same job" if any(trial.step_s for trial in own) else "failed"
        return f"There is no gain to report: the recipe itself {why if own else 'does not pass check on these GPUs'}."
    if not found.winner.option:
        return "No gain beyond the noise."
    against = f"over the recipe's {seconds(found.recipe_step_s)} s"
    if found.gain_noise is None:
        return f"The gain {against} looks like {found.gain:.1%}, but too few runs were repeated to confirm it."
    figure = f"{found.gain:.1%} +/- {found.gain_noise:.1%} {against} (95% intervals)"
    return f"The gain is {figure}." if found.gain > found.gain_noise else f"No gain beyond the noise: {figure}."
