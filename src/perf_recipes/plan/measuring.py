"""Running candidates for a few steps on this machine, to rank them by what they really take."""

import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from perf_recipes.config import save_config
from perf_recipes.errors import ConfigError, TrainingError
from perf_recipes.plan.calibration import Folder, measured_step_s
from perf_recipes.plan.ranking import Candidate
from perf_recipes.results.folder import RunFolder
from perf_recipes.results.timing import warm_up_steps
from perf_recipes.runtime import run_folder

_TIMED_STEPS, _BAD_INPUT = 10, 2
_QUIET = {
    **dict.fromkeys(("checkpoint.save", "checkpoint.save_interval", "checkpoint.load"), "null"),
    **dict.fromkeys(
        ("logger.wandb_project", "logger.mlflow_experiment", "logger.tensorboard_dir", "train.eval_interval"), "null"
    ),
    **dict.fromkeys(("train.exit_interval", "train.exit_duration_in_mins"), "null"),
    **dict.fromkeys(("profiling.use_pytorch_profiler", "profiling.use_nsys_profiler"), "false"),
}
"""A trial must not touch the real run's checkpoints or dashboards, nor be slowed or cut short."""


def measure(
    candidates: Sequence[Candidate], out: Folder, progress: Callable[[str], object] = lambda line: None
) -> list[Candidate]:
    """Run each in a folder under `out`, one after another. The fastest comes first, and any that failed come last.

    Raises:
        ConfigError: This machine cannot run them, or `out` cannot be written.
        TrainingError: Every run failed.
    """
    if fault := run_folder.fault(Path(out)):
        raise ConfigError(f"The trials cannot be written to {out}: {fault}. Choose another --out.", ["--out"])
    tried = []
    for number, candidate in enumerate(candidates, start=1):
        progress(f"Running {number} of {len(candidates)}: {candidate.layout}")
        tried.append(_trial(candidate, Path(out, str(number))))
    times = [one.measured_step_s for one in tried if one.measured_step_s]
    if not times:
        raise TrainingError(
            f"No candidate could be measured. {tried[0].reason if tried else 'There were no candidates.'}"
        )
    ranked = [_with_result(one, place, min(times)) for place, one in enumerate(tried, start=1)]
    return sorted(ranked, key=lambda one: (one.measured_step_s is None, one.measured_step_s))


def _trial(candidate: Candidate, folder: Path) -> Candidate:
    cfg, saved = candidate.plan.config, folder.with_suffix(".yaml")
    saved.parent.mkdir(parents=True, exist_ok=True)
    save_config(cfg, saved)
    words = [f"--recipe={saved}", f"--out={folder}", f"--max_steps={warm_up_steps(cfg) + _TIMED_STEPS}"]
    words += [f"--num_gpus={cfg.target.num_gpus}", *(f"{key}={value}" for key, value in _QUIET.items())]
    try:
        command = [sys.executable, "-m", "perf_recipes.cli", "run", *words]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    finally:
        saved.unlink()
    lines = done.stderr.strip().splitlines() or [f"The run exited with status {done.returncode}"]
    if done.returncode == _BAD_INPUT:
        raise ConfigError(f"--measure cannot run here. {lines[-1].removeprefix('error: ')}", ["--measure"])
    if done.returncode:
        return replace(candidate, run=str(folder), reason=f"The trial in {folder} failed. {lines[-1]}")
    return replace(candidate, run=str(folder), measured_step_s=measured_step_s(RunFolder(folder)))


def _with_result(one: Candidate, predicted_place: int, best_s: float) -> Candidate:
    if one.measured_step_s is None:
        return one
    slower = one.measured_step_s / best_s - 1
    result = f"Measured {slower:.1%} slower than the best" if slower else "The fastest measured"
    return replace(one, reason=f"{result}; predicted rank: {predicted_place}.")
