"""`perf-recipes launch`: a recipe as a Slurm script or Kubernetes manifests."""

import argparse
import dataclasses
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from perf_recipes.errors import ConfigError, TrainingError
from perf_recipes.launch import Launch, bridge_flags, launch, package_manifest, submit_job
from perf_recipes.launch.site import (
    SETTINGS,
    SLURM,
    TRAINJOB,
    WORKLOADRUN,
    Site,
    add_site_flags,
    flag_of,
    site_from,
    typed_settings,
)
from perf_recipes.launch.staging import stage
from perf_recipes.launch.submitted import Submitted
from perf_recipes.resolve import add_flags, parse_args
from perf_recipes.resolve.explain import explain
from perf_recipes.resolve.flags import Parser, is_override

_PACKAGE, _STAGE = "package", "stage"
_LAUNCHERS = (SLURM, WORKLOADRUN, TRAINJOB, _STAGE, _PACKAGE)
_OPTION_VALUED = ("--sbatch", "--srun", "--nsys", *bridge_flags.OPTION_VALUED)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Those of `run_script.py`, and the site's."""
    parser.usage = f"%(prog)s {'|'.join(_LAUNCHERS[:-1])} RECIPE [flags] [overrides]\n       %(prog)s package [-n NS]"
    parser.conflict_handler = "resolve"  # -a and -p mean something here
    parser.add_argument(
        "launcher",
        choices=_LAUNCHERS,
        help=(
            "slurm, workloadrun and trainjob write a job; stage only stages a job's software; package prints the "
            "ConfigMap that contains perf-recipes"
        ),
    )
    parser.add_argument("--out", metavar="DIR", help="the run directory, as a path inside the job")
    parser.add_argument("--save_config_filepath", metavar="FILE", help="where the job also writes its config")
    add_flags(parser)
    _add_own(parser)


def _add_own(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--submit", action="store_true", help="submit the job with sbatch or kubectl instead of printing it"
    )
    parser.add_argument(
        "--wait", action="store_true", help="with --submit, follow the job and print its report when it ends"
    )
    add_site_flags(parser)
    bridge_flags.add_bridge_flags(parser)


def parse(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    """The launcher's own flags are taken out, and the rest (`.job_words`) go to the job as they were typed."""
    if {"-h", "--help"} & {*words}:
        parser.parse_args(["--help"])
    if not words or words[0] not in _LAUNCHERS:
        raise ConfigError(f"Name a launcher first: perf-recipes launch {'|'.join(_LAUNCHERS[:3])} RECIPE.")
    _add_own(own := Parser(add_help=False, allow_abbrev=False))
    ours, theirs = split_words(own, words[1:])
    parse_args(parser, [words[0], *theirs])  # so that a misspelt flag is matched against the launcher's too
    return own.parse_args(ours, argparse.Namespace(launcher=words[0], job_words=theirs))


def split_words(own: argparse.ArgumentParser, words: Sequence[str]) -> tuple[list[str], list[str]]:
    """The flags that `own` knows, with their values; and the rest."""
    takes_value = {flag: action.nargs != 0 for action in own._actions for flag in action.option_strings}
    ours, theirs, rest = [], [], list(reversed(words))
    while rest:
        if (word := rest.pop()).partition("=")[0] not in takes_value:
            theirs.append(word)
        elif word in bridge_flags.COMMANDS:
            command = []
            while rest and not rest[-1].startswith("-") and not is_override(rest[-1]):
                command.append(rest.pop())
            ours += [f"{word}={' '.join(command)}"] * bool(command)
        elif word == "--detach" and not (rest and rest[-1].isalnum() and len(rest[-1]) < 6):
            ours.append("--detach=true")  # In Megatron-Bridge's older launcher it is a switch.
        elif takes_value.get(word) and rest:
            if re.match(r"-\D", value := rest.pop()) and word not in _OPTION_VALUED:
                raise ConfigError(f"{word} needs a value, and {value} looks like a flag. Write {word}=VALUE.", [word])
            ours.append(f"{word}={value}")
        else:
            ours.append(word)
    return ours, theirs


def main(args: argparse.Namespace) -> int:
    """The job goes to standard output, and everything else to errors."""
    notes = bridge_flags.take_bridge_flags(args, slurm=args.launcher in (SLURM, _STAGE))
    site = site_from(args)
    _refuse_unused(args)
    if args.launcher == _PACKAGE:
        print(package_manifest(site), end="")
        return 0
    job = launch(SLURM if args.launcher == _STAGE else args.launcher, args.job_words, site)
    _tell(*explain(job.resolution), *notes, *(f"warning: {warning}" for warning in job.warnings))
    if args.launcher == _STAGE:
        return _stage(job)
    if args.submit:
        print(answer := submit_job(job, site), end="", flush=True)
        if args.wait or args.detach is False:
            from perf_recipes.cli.wait import follow

            return follow(Submitted.record(job, site, answer))
        return 0
    print_job(job, site)
    return 0


def print_job(job: Launch, site: Site) -> None:
    """For its user to submit, with what they must do first."""
    if job.needs_package:
        _tell("The job requires the perf-recipes ConfigMap on the cluster: see the comment at the top of the manifest.")
    if job.staging:
        _tell(
            "The job's software is not staged yet. Use --submit, or run `launch stage` with the same flags before "
            "sbatch."
        )
    if job.staging and site.log_dir and not Path(site.log_dir).is_dir():
        _tell(
            f"warning: Create the directory {site.log_dir} before running sbatch, or Slurm fails the job with no log."
        )
    sys.stdout.buffer.write(job.text.encode())
    sys.stdout.flush()


def _stage(job: Launch) -> int:
    assert job.staging is not None
    if failures := stage(dataclasses.replace(job.staging, package=None, clone=()))[1]:
        raise TrainingError("\n".join(f"{failure}." for failure in failures))
    print(f"Staged in {job.staging.folder}.")
    return 0


def _tell(*lines: str) -> None:
    for line in lines:
        print(line, file=sys.stderr, flush=True)


def _refuse_unused(args: argparse.Namespace) -> None:
    """A site file may serve several launchers, but a flag was typed for this one."""
    typed = typed_settings(args)
    if args.wait and not args.submit:
        raise ConfigError("--wait requires --submit.", ["--wait"])
    if args.submit and (args.dryrun or args.launcher == _STAGE):
        raise ConfigError(
            f"--submit cannot be combined with {'--dryrun' if args.dryrun else 'stage'}. Use only one of them."
        )
    if args.launcher == _PACKAGE:
        if args.job_words or args.submit or typed.keys() - {"namespace"}:
            raise ConfigError("launch package takes only -n and --site. Pipe it to `kubectl apply --server-side -f -`.")
        return
    refuse_unused_settings(args)


def refuse_unused_settings(args: argparse.Namespace) -> None:
    """Those that were typed, and that `args.launcher` would pass over."""
    typed = typed_settings(args)
    for name in typed if args.launcher != _STAGE else ():
        # The command of NVIDIA's WorkloadRun guide has -a and -p.
        if args.launcher not in (launchers := SETTINGS[name]["launchers"]) and name not in ("account", "partition"):
            message = f"{flag_of(name)} is for {' and '.join(launchers)}, not {args.launcher}. Remove the flag."
            raise ConfigError(message, [flag_of(name)])
    if "no_container" in typed and (unused := typed.keys() & {"image", "mounts"}):
        raise ConfigError(f"{flag_of(min(unused))} cannot be combined with --no-container. Use only one of them.")
