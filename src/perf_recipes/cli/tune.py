"""`perf-recipes tune`: what is the best layout for these GPUs? By prediction, or by trials here or on a cluster."""

import argparse
import contextlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from perf_recipes.cli.cluster import RACKS
from perf_recipes.cli.launch import print_job, refuse_unused_settings, split_words
from perf_recipes.cli.status import INTERRUPTED
from perf_recipes.errors import ConfigError, TrainingError
from perf_recipes.launch import durations, submit_job
from perf_recipes.launch.site import (
    SLURM,
    TRAINJOB,
    WORKLOADRUN,
    add_site_flags,
    flag_of,
    racks_of,
    site_from,
    typed_settings,
)
from perf_recipes.launch.submitted import Submitted
from perf_recipes.plan import Tuning, calibrate, load_tuning, measure, to_text, tune, tune_here, tuning_job
from perf_recipes.plan.trials.record import RECORD, tuning_in_logs
from perf_recipes.plan.trials.text import tuning_text
from perf_recipes.resolve import add_flags, parse_args, resolve
from perf_recipes.resolve.flags import Parser
from perf_recipes.runtime.run_folder import default_folder

_LAUNCHERS, _LOCAL, _REPORT = (SLURM, WORKLOADRUN, TRAINJOB), "local", "report"
_PLACES = "|".join((*_LAUNCHERS, _LOCAL))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The recipe's flags, which are the constraints, and the search's own."""
    parser.usage = (
        "%(prog)s RECIPE [flags] [overrides]\n"
        f"       %(prog)s {_PLACES} RECIPE --gpu-hours H [flags] [overrides]\n"
        "       %(prog)s report DIR [--json]"
    )
    parser.conflict_handler = "resolve"  # -a and -p mean something to a launcher
    add_flags(parser)
    parser.add_argument("--out", metavar="DIR", help="where the trials go (default: a new directory under runs/)")
    _add_own(parser)


def _add_own(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "search", "Values that you set, such as -tp 2, stay fixed during the search."
    ).add_argument
    add("--top", type=int, metavar="K", help="how many layouts to print (default: 5)")
    add(
        "--measure",
        type=int,
        metavar="K",
        help=(
            "run the best K briefly on this machine, and rank them by measured step time; with --gpu-hours, the most "
            "trials to search with"
        ),
    )
    add("--calibrate", action="append", metavar="RUN_DIR", help="fit the step times to your own run; repeatable")
    add("--json", action="store_true", help="print one JSON list, best first; with --gpu-hours, one object")
    add = parser.add_argument_group(
        "trials", f"After {_PLACES}: run the recipe and its best rivals, and write the winner's recipe."
    ).add_argument
    add("--gpu-hours", type=float, metavar="H", help="the budget, which also sets the job's time limit")
    add("--trial-time", metavar="TIME", help="kill a trial after this long (default: 3 times what it should take)")
    add("--submit", action="store_true", help="submit the job with sbatch or kubectl instead of printing it")
    add("--wait", action="store_true", help="with --submit, follow the job and print its result when it ends")
    add_site_flags(parser)


def parse(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    """After a launcher's name, the words that are not for `tune` or the site (`.job_words`) go to the job as typed."""
    place = words[0] if words and words[0] in (*_LAUNCHERS, _LOCAL, _REPORT) else None
    own = Parser(prog=f"{parser.prog} {place}", allow_abbrev=False)
    if place == _REPORT:
        own.add_argument("folder", metavar="DIR", help="the --out directory of a tuning, which may still be running")
        own.add_argument("--json", action="store_true", help="print one JSON object")
        return own.parse_args(words[1:], argparse.Namespace(launcher=place))
    if place not in _LAUNCHERS or {"-h", "--help"} & {*words}:
        args = parse_args(parser, words[bool(place) :])
        args.launcher = place
        return args
    _add_own(own)
    ours, theirs = split_words(own, words[1:])
    parse_args(parser, theirs)  # so that a misspelt flag is matched against these too
    return own.parse_args(ours, argparse.Namespace(launcher=place, job_words=theirs))


def main(args: argparse.Namespace) -> int:
    """Finding no layout is bad input: the message says what to loosen."""
    if args.launcher == _REPORT:
        return _show(load_tuning(args.folder), args.json)
    _refuse_unused(args)
    if args.launcher is None:
        return _predict(args)
    trial_seconds = durations.seconds(args.trial_time, "--trial-time") if args.trial_time else None
    if args.launcher != _LOCAL:
        return _launch(args, trial_seconds)
    resolution, racks = resolve(args), racks_of(site_from(args))
    out = args.out or f"{default_folder(resolution.config)}-tune"
    tuning = tune_here(
        resolution, out, args.gpu_hours, trials=args.measure, trial_seconds=trial_seconds, racks=racks, progress=_tell
    )
    return _show(tuning, args.json)


def _predict(args: argparse.Namespace) -> int:
    if args.measure is not None and (args.measure < 1 or args.top is not None):
        raise ConfigError("--measure K requires K of 1 or more, and cannot be combined with --top.", ["--measure"])
    if args.out and args.measure is None:
        raise ConfigError(
            "--out requires --measure K, whose runs it stores. Add --measure K, or remove --out.", ["--out"]
        )
    resolution = resolve(args)
    top = args.measure or (5 if args.top is None else args.top)
    found = tune(resolution, top, calibrate(args.calibrate) if args.calibrate else None, racks_of(site_from(args)))
    if args.measure:
        found = measure(found, args.out or f"{default_folder(resolution.config)}-tune", _tell)
    print(json.dumps([one.to_json() for one in found], indent=2) if args.json else to_text(found))
    return 0


def _launch(args: argparse.Namespace, trial_seconds: int | None) -> int:
    site = site_from(args)
    job = tuning_job(
        args.launcher, args.job_words, args.gpu_hours, site, trials=args.measure, trial_seconds=trial_seconds
    )
    for warning in job.warnings:
        _tell(f"warning: {warning}")
    folder = None
    if args.submit:
        print(answer := submit_job(job, site), end="", file=sys.stderr if args.json else sys.stdout, flush=True)
        folder = Submitted.record(job, site, answer, tunes=True)
        if args.wait:
            return follow_tuning(folder, as_json=args.json)
    if args.json:
        found = {"name": job.name, "text": job.text, "warnings": job.warnings, "job_folder": folder and str(folder)}
        print(json.dumps(found, indent=2))
    elif folder:
        print(f"For its result, give {folder} to `perf-recipes wait`.")
    else:
        print_job(job, site)
    return 0


def follow_tuning(folder: Path, *, as_json: bool) -> int:
    """Follow a submitted tuning to its end. Its record is in its run folder, or else in the log of its first pod."""
    from perf_recipes.cli.wait import watch

    job, cfg = Submitted.load(folder)
    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        if (ending := watch(job, cfg, folder)) is None:
            return INTERRUPTED
        print(f"{ending.words}.\n", flush=True)
    if job.out and Path(job.out, RECORD).exists():
        status = _show(load_tuning(job.out), as_json)
        if ending.succeeded is False and not status:
            raise TrainingError(f"That result is from before this job failed. See {job.log}.")
        return status
    if tuning := tuning_in_logs(sorted(folder.glob("logs/**/*.log"))):
        return _show(tuning, as_json)
    raise TrainingError(
        f"The job ended without a result. Its output is in {job.log or folder / 'logs'}, and any trials that it "
        "finished are in its --out directory."
    )


def _show(tuning: Tuning, as_json: bool) -> int:
    print(json.dumps(tuning.to_json(), indent=2) if as_json else tuning_text(tuning))
    return tuning.result.exit_status


def _tell(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _refuse_unused(args: argparse.Namespace) -> None:
    def refuse(given: dict[str, object], why: str) -> None:
        for flag, value in given.items():
            if value is not None and value is not False:
                raise ConfigError(f"{flag} {why}", [flag])

    if args.launcher is None:
        why = f"is for tuning by trials. Say where they run: perf-recipes tune {_PLACES} RECIPE --gpu-hours H."
        refuse({"--gpu-hours": args.gpu_hours, "--trial-time": args.trial_time}, why)
    else:
        why = f"is for predictions, and `tune {args.launcher}` measures. Remove it."
        refuse({"--top": args.top, "--calibrate": args.calibrate}, why)
        if args.gpu_hours is None:
            raise ConfigError(f"`tune {args.launcher}` requires a budget. Add --gpu-hours H.", ["--gpu-hours"])
    if args.launcher in _LAUNCHERS:
        refuse_unused_settings(args)
        refuse({"--wait": args.wait and not args.submit}, "requires --submit.")
        why = "has no effect on trials, which are neither profiled nor judged. Remove it."
        refuse({"--nsys": args.site_nsys, "--threshold": args.site_thresholds}, why)
    else:
        unused = typed_settings(args).keys() - {*RACKS, "account", "partition"}
        given = {"--submit": args.submit, "--wait": args.wait} | dict.fromkeys(sorted(map(flag_of, unused)), True)
        refuse(given, f"is for a job. Name its launcher first: perf-recipes tune {'|'.join(_LAUNCHERS)} RECIPE.")
