"""A tuning in its folder: resuming it, keeping its record and its winner up to date, and counting its GPU-hours."""

import hashlib
import itertools
import json
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from perf_recipes.checks import Racks
from perf_recipes.config import to_yaml
from perf_recipes.errors import ConfigError
from perf_recipes.files.writing import replace_text
from perf_recipes.plan.calibration import Folder
from perf_recipes.plan.trials.loop import Limits, Loop
from perf_recipes.plan.trials.options import Options, Runnable
from perf_recipes.plan.trials.record import RECORD, WINNER, Trial, Tuning, load_tuning
from perf_recipes.plan.trials.running import refuse_bad_input, refuse_unwritable, run_here
from perf_recipes.plan.trials.surrogate import Outcome
from perf_recipes.plan.trials.text import trial_line
from perf_recipes.resolve.stages import Subject, resolved
from perf_recipes.runtime import run_folder

_CLOSING_S = 30
"""Kept at the end of a job, to stop a trial and write the result."""
_LONGEST_S = 365 * 86400


@dataclass(frozen=True, slots=True)
class Budget:
    """What a tuning may use, over all its jobs. `trials` and `trial_seconds` are those of `Limits`."""

    gpu_hours: float
    trials: int | None = None
    trial_seconds: float | None = None

    def __post_init__(self) -> None:
        if not 0 < self.gpu_hours < math.inf:
            raise ConfigError(f"--gpu-hours must be a number above 0, not {self.gpu_hours}.", ["--gpu-hours"])
        if self.trials is not None and self.trials < 2:
            raise ConfigError("--measure counts the recipe's own trial, so it must be 2 or more.", ["--measure"])
        if self.trial_seconds is not None and not self.trial_seconds > 0:
            raise ConfigError(f"--trial-time must be above 0, not {self.trial_seconds}.", ["--trial-time"])

    def seconds(self, gpus: int) -> float:
        """For which it can hold so many GPUs."""
        return min(self.gpu_hours * 3600 / gpus, _LONGEST_S)


def tune_here(
    resolution: Subject,
    out: Folder,
    gpu_hours: float,
    *,
    trials: int | None = None,
    trial_seconds: float | None = None,
    racks: Racks | None = None,
    progress: Callable[[str], object] = lambda line: None,
) -> Tuning:
    """Tune by trials on this machine, or go on with the tuning in `out`. The arguments are those of `tuning_job`.

    Raises:
        ConfigError: This machine cannot run the recipe, or `out` cannot be used.
    """
    began, budget, ran = time.monotonic(), Budget(gpu_hours, trials, trial_seconds), list[Outcome]()

    def run(runnable: Runnable, folder: Path, seconds: float) -> Outcome:
        ran.append(run_here(runnable, folder, seconds))
        refuse_bad_input(ran[0])
        return ran[-1]

    return conduct(Options(resolved(resolution), racks), Path(out), budget, run, progress, began)


def conduct(
    options: Options,
    out: Path,
    budget: Budget,
    run: Callable[[Runnable, Path, float], Outcome],
    progress: Callable[[str], object],
    began: float,
    job_seconds: float = math.inf,
) -> Tuning:
    """Tune in a job that has held its GPUs since `began`, by the monotonic clock, and may for `job_seconds`."""
    refuse_unwritable(out)
    with run_folder.locked(out):
        tuning, gpus = _opened(options, out, budget), options.first.target.num_gpus
        earlier, pool = tuning.spent_gpu_hours, options.gather()
        seconds = min(budget.seconds(gpus) - earlier * 3600 / gpus, job_seconds)

        def save() -> None:
            tuning.spent_gpu_hours = earlier + (time.monotonic() - began) * gpus / 3600
            found = tuning.comparison
            if found and (winner := options.runnable(loop.options[found.winner.option])):
                replace_text(out / WINNER, to_yaml(winner.config))
            else:
                (out / WINNER).unlink(missing_ok=True)
            replace_text(out / RECORD, json.dumps(tuning.to_json(), indent=2) + "\n")

        def runner(runnable: Runnable, limit: float) -> tuple[str, Outcome]:
            save()
            # A killed job's last trial has a folder and no record.
            folder = next(path for n in itertools.count(1) if not (path := out / "trials" / str(n)).exists())
            progress(f"Trial {folder.name}: {runnable.layout}")
            return str(folder), run(runnable, folder, limit)

        def noted(trial: Trial) -> None:
            save()
            progress(f"  {trial_line(trial)}")

        limits = Limits(began + seconds - min(_CLOSING_S, abs(seconds) / 10), budget.trials, budget.trial_seconds)
        loop = Loop(pool, options.runnable, runner, tuning, limits, noted)
        progress(f"Tuning {tuning.title}: {len(pool)} candidates, and {max(seconds, 0) / 60:,.0f} minutes.")
        try:
            loop.tune()
        finally:
            save()
    return tuning


def _opened(options: Options, out: Path, budget: Budget) -> Tuning:
    target = (resolution := options.resolution).config.target
    subject = hashlib.sha256(repr((to_yaml(resolution.config), sorted(resolution.typed))).encode()).hexdigest()[:16]
    if not (out / RECORD).exists():
        name, is_local = target.recipe or "the config", target.proxy == "local"
        where = (
            f"{target.num_gpus} rank{'s' * (target.num_gpus > 1)}" if is_local else f"{target.num_gpus} x {target.gpu}"
        )
        return Tuning(f"{'a local proxy of ' * is_local}{name} on {where}", subject, str(out), budget.gpu_hours)
    tuning = load_tuning(out)
    if tuning.subject != subject:
        raise ConfigError(
            f"{out} holds a tuning of another config ({tuning.title}). Resume it with the recipe, flags and overrides "
            "that began it, or choose another --out.",
            ["--out"],
        )
    tuning.budget_gpu_hours = budget.gpu_hours
    return tuning
