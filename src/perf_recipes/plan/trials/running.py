"""Running one trial: its command line, its processes, and what it measured or why it failed."""

import contextlib
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from perf_recipes.config import save_config
from perf_recipes.errors import ConfigError
from perf_recipes.logs import read_lines, split_prefix
from perf_recipes.logs.failures import Failure, FailureReader, nearer
from perf_recipes.plan.calibration import measured_step_s
from perf_recipes.plan.trials.loop import steps_of
from perf_recipes.plan.trials.options import Runnable
from perf_recipes.plan.trials.surrogate import Outcome
from perf_recipes.results.folder import RunFolder
from perf_recipes.runtime import run_folder

QUIET: dict[str, object] = {
    **dict.fromkeys(("checkpoint.save", "checkpoint.save_interval", "checkpoint.load")),
    **dict.fromkeys(("logger.wandb_project", "logger.mlflow_experiment", "logger.tensorboard_dir")),
    **dict.fromkeys(("train.eval_interval", "train.exit_interval", "train.exit_duration_in_mins")),
    "train.rampup_batch_size": None,
    **dict.fromkeys(("profiling.use_pytorch_profiler", "profiling.use_nsys_profiler"), False),
    "profiling.record_memory_history": False,
}
"""A trial must not touch the real run's checkpoints or dashboards, nor be slowed, cut short or ramped up."""
_BAD_INPUT, _POLL_S, _UNEXPLAINED = 2, 0.25, 8


class Exit(NamedTuple):
    """How a trial ended on one node. Of several, the one at the least `distance` is the likeliest cause."""

    status: int
    error: str = ""
    out_of_memory: bool = False
    distance: int = _UNEXPLAINED


def trial_words(runnable: Runnable) -> list[str]:
    """What makes a trial of the user's own run."""
    quiet = [f"{key}={'null' if value is None else 'false'}" for key, value in QUIET.items()]
    sizes = [f"--max_steps={steps_of(runnable)}", f"--num_gpus={runnable.config.target.num_gpus}"]
    return [*sizes, *quiet, *["--force"] * runnable.force]


def supervise(
    command: Sequence[str],
    log: Path,
    seconds: float,
    env: Mapping[str, str] | None = None,
    must_stop: Callable[[], bool] = lambda: False,
) -> Exit:
    """Run a command until it ends, its time is up or it must stop. None of its processes outlives the call."""
    log.parent.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + seconds
    with log.open("wb") as output:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=env)
    try:
        while (status := process.poll()) is None and time.monotonic() < deadline and not must_stop():
            time.sleep(_POLL_S)
    finally:
        if process.poll() is None:
            _kill(process)
    if status == 0:
        return Exit(0)
    failure = _failure(log)
    if status is None and (failure is None or failure.kind != "out_of_memory"):
        if time.monotonic() >= deadline:
            return Exit(1, f"It had not ended after {seconds:,.0f} s, and was killed.", distance=0)
        if failure is None:
            return Exit(1, "It was killed when another node failed.", distance=_UNEXPLAINED + 1)
    if failure is None:
        return Exit(status or 1, f"It ended with status {status}.")
    out_of_memory = failure.kind == "out_of_memory"
    return Exit(
        status or 1, failure.message.removeprefix("error: "), out_of_memory, -1 if out_of_memory else failure.distance
    )


def _kill(process: "subprocess.Popen[bytes]") -> None:
    """Outright, as a rank that is asked to stop saves a checkpoint. The next trial needs the GPUs' memory back."""
    import psutil

    family: list[psutil.Process] = []
    with contextlib.suppress(psutil.NoSuchProcess):
        family = psutil.Process(process.pid).children(recursive=True)
    for member in (*family, process):
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()
    for _ in range(round(60 / _POLL_S)):
        try:
            if all(not member.is_running() or member.status() == psutil.STATUS_ZOMBIE for member in family):
                return
        except psutil.NoSuchProcess:
            continue
        time.sleep(_POLL_S)


def _failure(log: Path) -> Failure | None:
    reader, found = FailureReader(), None
    with contextlib.suppress(ConfigError):  # A crash may leave bytes that are not text.
        for number, line in enumerate(read_lines(log), start=1):
            if failure := reader.read(line, split_prefix(line).text, number):
                found = failure if failure.kind == "out_of_memory" else nearer(found, failure)
                if found.kind == "out_of_memory":
                    break
    return found or reader.unfinished()


def outcome_of(folder: Path, exits: Sequence[Exit]) -> Outcome:
    """From each node's exit, and the run folder."""
    if failed := [(one.distance, node, one) for node, one in enumerate(exits) if one.status]:
        _, node, cause = min(failed)
        where = f"Node {node}: " * (len(exits) > 1)
        return Outcome(out_of_memory=cause.out_of_memory, error=where + cause.error, status=cause.status)
    try:
        run = RunFolder(folder)
        peaks = run.peak_memory_gib() if run.environment and run.environment["gpu"] else None
        return Outcome(measured_step_s(run), peaks[0] if peaks else None)
    except ConfigError as error:
        return Outcome(error=str(error), status=1)


def run_here(runnable: Runnable, folder: Path, seconds: float) -> Outcome:
    """A trial on this machine. Raises `ConfigError` if the machine cannot run such a config."""
    folder.mkdir(parents=True, exist_ok=True)
    save_config(runnable.config, saved := folder / "candidate.yaml")
    command = [sys.executable, "-m", "perf_recipes.cli", "run", f"--recipe={saved}", f"--out={folder}"]
    return outcome_of(folder, [supervise([*command, *trial_words(runnable)], folder / "node-0.log", seconds)])


def refuse_unwritable(out: Path) -> None:
    """For the folder that is to hold the trials."""
    if fault := run_folder.fault(out):
        raise ConfigError(f"The trials cannot be written to {out}: {fault}. Choose another --out.", ["--out"])


def refuse_bad_input(outcome: Outcome) -> None:
    """For a trial whose refusal means that none can run here."""
    if outcome.status == _BAD_INPUT:
        raise ConfigError(f"The trials cannot run here. {outcome.error}", ["--measure"])
