"""`perf-recipes run`: check a config, then train it on this machine."""

import argparse
import os
import signal
import subprocess
import sys
from pathlib import Path

from perf_recipes.cli import run_script
from perf_recipes.cli.orphans import LAUNCHER
from perf_recipes.cli.progress import follow
from perf_recipes.cli.run_script import add_arguments
from perf_recipes.cli.status import BAD_INPUT, FAILED, INTERRUPTED, STOPPED
from perf_recipes.errors import ConfigError
from perf_recipes.results.folder import METRICS
from perf_recipes.runtime import machine, run_folder
from perf_recipes.runtime.checkpoints.compatibility import following_checkpoint
from perf_recipes.runtime.ranks import Ranks
from perf_recipes.runtime.run import check_here, locked_folders

__all__ = ["add_arguments", "main"]

_MAX_CPU_RANKS = 8  # a larger -ng was meant for a cluster
_OF_AN_OUTER_JOB = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "SLURM_PROCID")
_PASSED_ON = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1)


def main(args: argparse.Namespace) -> int:
    """Bad input is found here, in a moment, and not by ranks that have each loaded torch."""
    if args.dryrun or args.json:
        return run_script.dry_run(args)
    resolution = run_script.resolve_for_run(args, None)
    cfg, count = resolution.config, resolution.config.target.num_gpus
    gpus = machine.visible_gpus()
    on_cpu_by_choice = not gpus and resolution.is_typed("target.num_gpus") and count <= _MAX_CPU_RANKS
    if count > gpus and cfg.target.proxy != "local" and not on_cpu_by_choice:
        raise ConfigError(
            f"The recipe is for {count} GPUs, but this machine has {gpus or 'none'}. Add --proxy local to shrink it "
            "to this machine, or start run_script.py under torchrun on a cluster.",
            ["target.num_gpus", "target.proxy"],
        )
    folder = Path(args.out) if args.out else run_folder.default_folder(cfg)
    check_here(following_checkpoint(resolution, folder), Ranks(0, count, 0, count), folder)
    with locked_folders(cfg, folder):
        pass  # rank 0 takes the locks for the run; this only finds sooner that another run has them

    words = args.words if args.out else [*args.words, f"--out={folder}"]
    environment = {"OMP_NUM_THREADS": str(machine.threads_for_each(count)), **os.environ, LAUNCHER: str(os.getpid())}
    with subprocess.Popen(
        _command(words, count),
        env={name: value for name, value in environment.items() if name not in _OF_AN_OUTER_JOB},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT if sys.stdout.isatty() and sys.stderr.isatty() else None,  # to print above the bar
        text=True,
        errors="replace",
        process_group=0,  # so that it gets a terminal's signals once, from here
    ) as job:
        for stop in _PASSED_ON:  # the ranks then end, and so the output
            signal.signal(stop, lambda number, _: job.send_signal(number))
        assert job.stdout is not None
        follow(job.stdout, folder / METRICS, cfg.train.train_iters)
    if job.returncode < 0 or job.returncode == INTERRUPTED:
        name = signal.Signals(-job.returncode).name if job.returncode < 0 else "SIGINT"
        print(f"The run was stopped by {name}.", file=sys.stderr)
    return job.returncode if job.returncode in (0, BAD_INPUT, STOPPED) else FAILED


def _command(words: list[str], ranks: int) -> list[str]:
    """One rank starts sooner without torchrun, which loads torch before its ranks can begin to."""
    if ranks == 1:
        return [sys.executable, "-u", "-m", run_script.__name__, *words]
    torchrun = [sys.executable, "-m", "perf_recipes.cli.torchrun", "--standalone", "--local-addr=127.0.0.1"]
    plain = [word.replace("$", "$$") for word in words]  # torchrun reads each word as a template
    return [*torchrun, f"--nproc-per-node={ranks}", "--module", "--", run_script.__name__, *plain]
