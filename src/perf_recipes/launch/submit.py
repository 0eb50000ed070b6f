"""Handing text to `sbatch` or `kubectl`, which choose the cluster as they always do."""

import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence

from perf_recipes.errors import ConfigError, TrainingError


def hand_over(command: Sequence[str], text: str, variables: Mapping[str, str] | None = None) -> str:
    """Give `text` to the command, and return what it printed. A refusal raises `TrainingError` with its words."""
    if shutil.which(command[0]) is None:
        raise ConfigError(
            f"--submit needs {command[0]}, which is not on the PATH. Without --submit, the job is printed.",
            ["--submit"],
        )
    env = {**os.environ, **(variables or {})}
    done = subprocess.run(command, input=text, env=env, capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        raise TrainingError(f"{command[0]} refused the job: {(done.stderr or done.stdout).strip()}")
    return done.stderr + done.stdout


def answer_of(command: Sequence[str]) -> str:
    """The output of a question to a scheduler. No answer raises `TrainingError` with the reason."""
    if shutil.which(command[0]) is None:
        raise ConfigError(f"{command[0]} is not on the PATH. Run this command where the job was submitted.")
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", errors="replace", timeout=120
        )
    except subprocess.TimeoutExpired:
        raise TrainingError(f"{command[0]} did not respond within two minutes") from None
    if done.returncode:
        raise TrainingError((done.stderr or done.stdout).strip())
    return done.stdout
