"""Tuning a two-node proxy on the Slurm test bed while one of its trials loses a rank, then running the winner."""

import contextlib
import json
import subprocess
import sys

import psutil

from perf_recipes.plan.calibration import measured_step_s
from perf_recipes.results.folder import RunFolder
from support.testbeds.processes import wait_for

CLI = (sys.executable, "-m", "perf_recipes.cli")
PROXY = "llama3_8b_pretrain_8gpu_gb300_bf16 --proxy local --nproc 2 -gn 1 -ms 30 mixed_precision.bf16=false"


def _second_rank(bed, run):
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            env = process.environ() if f"--out={run}" in process.cmdline() else {}
            if env.get("RANK") == "1" and env.get("SLURM_CONF") == bed.env["SLURM_CONF"]:
                return process
    return None


def tune(bed, folder, *words, dying=2):
    """The status, result and errors of `tune slurm`, whose trial number `dying` loses its second node's rank."""
    out = folder / "tuned"
    line = [*CLI, "tune", "slurm", *PROXY.split(), *map(str, words), "--out", str(out), "--no-container"]
    with (
        (folder / "said").open("w") as said,
        subprocess.Popen(
            [*bed.prefix, *line, "--submit", "--wait", "--json"],
            env=bed.env | {"TMPDIR": str(folder)},
            cwd=folder,
            stdout=subprocess.PIPE,
            stderr=said,
        ) as job,
    ):
        try:
            log = out / "trials" / str(dying) / "train.log"
            wait_for(lambda: job.poll() is not None or (log.exists() and " parameters; " in log.read_text()), log, 1800)
            rank = _second_rank(bed, log.parent)
            assert rank, (folder / "said").read_text()
            rank.kill()
            printed = job.communicate()[0]
        finally:
            job.kill()
    return job.returncode, json.loads(printed or "null"), (folder / "said").read_text()


def run_winner(bed, folder, recipe, name="winner"):
    """Its run folder and its step time, from a job of its own."""
    line = ("launch", "slurm", recipe, "--out", folder / name, "--no-container", "--submit", "--wait")
    done = bed.run(*CLI, *line, cwd=folder, env={"TMPDIR": str(folder)})
    assert done.returncode == 0, done.stdout + done.stderr
    return folder / name, measured_step_s(RunFolder(folder / name))
