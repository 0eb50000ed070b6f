"""Run the product's commands as a user would."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
RUN_SCRIPT = ROOT / "scripts" / "performance" / "run_script.py"


def run(*command, env=None, cwd=None):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", **(env or {})}
    return subprocess.run(list(map(str, command)), env=environment, cwd=cwd, capture_output=True, text=True)


def perf_recipes(*words, **options):
    return run(sys.executable, "-m", "perf_recipes.cli", *words, **options)


def run_script(*words, script=RUN_SCRIPT, **options):
    return run(sys.executable, script, *words, **options)


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
