"""`perf-recipes wait`: follow a submitted job to its end, and report on it."""

import argparse
import shlex
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

from perf_recipes.cli import progress
from perf_recipes.cli.status import FAILED, INTERRUPTED
from perf_recipes.config import ConfigContainer
from perf_recipes.errors import ConfigError
from perf_recipes.launch import slurm_watch
from perf_recipes.launch.kubernetes import watch as kubernetes_watch
from perf_recipes.launch.site import SLURM
from perf_recipes.launch.submitted import Ending, Submitted
from perf_recipes.report import Job, report, to_text
from perf_recipes.results.folder import METRICS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Only the folder."""
    parser.add_argument("folder", metavar="DIR", help="the job's directory, which `launch --submit --wait` printed")


def parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    """It takes no recipe."""
    return parser.parse_args(words)


def main(args: argparse.Namespace) -> int:
    """See `follow`."""
    return follow(Path(args.folder))


def follow(folder: Path) -> int:
    """The status is 0 only if the report passes and the scheduler does not say that the job failed."""
    job, cfg = Submitted.load(folder)
    if job.tunes:
        from perf_recipes.cli.tune import follow_tuning

        return follow_tuning(folder, as_json=False)
    return _conclude(job, cfg, folder, ending) if (ending := watch(job, cfg, folder)) else INTERRUPTED


def watch(job: Submitted, cfg: ConfigContainer, folder: Path) -> Ending | None:
    """Print the job's state and output until it ends; `None` after Ctrl-C."""
    again, endings = f"perf-recipes wait {shlex.quote(str(folder))}", list[Ending]()
    watching = slurm_watch.watch(job) if job.launcher == SLURM else kubernetes_watch.watch(job, folder / "logs")

    def lines() -> Iterator[str]:
        endings.append((yield from watching))

    print(f"Following the job. Ctrl-C leaves it running; to follow it again: {again}", flush=True)
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        progress.follow(lines(), Path(job.out, METRICS) if job.out and not job.tunes else None, cfg.train.train_iters)
    except KeyboardInterrupt:
        cancel = f"scancel {job.job}" if job.launcher == SLURM else f"kubectl delete {job.job}"
        cancel += f" -n {job.namespace}" * bool(job.namespace)
        print(
            f"\nThe job is still running or queued. Follow it with `{again}`, or cancel it with `{cancel}`.", flush=True
        )
        return None
    finally:
        watching.close()
        signal.signal(signal.SIGTERM, before)
    return endings[0]


def _conclude(job: Submitted, cfg: ConfigContainer, folder: Path, ending: Ending) -> int:
    """A run folder has the first rank's word alone, so a job that did not succeed is judged by every node's output."""
    if job.out and ending.succeeded and Path(job.out, METRICS).exists():
        sources = [Path(job.out)]
    else:
        sources = [path for path in ([Path(job.log)] if job.log else sorted(folder.glob("logs/*"))) if path.exists()]
    where = f" Its output is in {job.log or folder / 'logs'}." if sources else " It left no log."
    print(f"{ending.words}.{where}\n", flush=True)
    if not sources:
        return FAILED
    try:
        result = report(sources, job=Job(cfg), thresholds=job.thresholds)
    except ConfigError as error:
        print(f"error: There is no run to report on. {error}", file=sys.stderr)
        return FAILED
    print(to_text(result))
    if ending.succeeded is False and not result.result.exit_status:
        print(f"FAILED: the log passes, but the scheduler reports a failure: {ending.words}.")
        return FAILED
    return result.result.exit_status
