"""Handing text to `sbatch` or `kubectl`, which choose the cluster as they always do."""

import shutil
import subprocess
from collections.abc import Sequence

from perf_recipes.errors import ConfigError, TrainingError


def hand_over(command: Sequence[str], text: str) -> str:
    """Give `text` to the command, and return what it printed. A refusal raises `TrainingError` with its words."""
    if shutil.which(command[0]) is None:
        raise ConfigError(
            f"--submit needs {command[0]}, which is not on the PATH. Without --submit, the job is printed.",
            ["--submit"],
        )
    done = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", errors="replace", check=False)
    if done.returncode:
        raise TrainingError(f"{command[0]} refused the job: {(done.stderr or done.stdout).strip()}")
    return done.stderr + done.stdout
