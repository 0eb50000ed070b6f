"""`perf-recipes launch`: a recipe as a Slurm script or Kubernetes manifests."""

import argparse
import sys
from collections.abc import Sequence

from perf_recipes.errors import ConfigError
from perf_recipes.launch import launch, package_manifest, submit_job
from perf_recipes.launch.site import (
    SETTINGS,
    SLURM,
    TRAINJOB,
    WORKLOADRUN,
    add_site_flags,
    flag_of,
    site_from,
    typed_settings,
)
from perf_recipes.resolve import add_flags, parse_args
from perf_recipes.resolve.explain import explain
from perf_recipes.resolve.flags import Parser

_PACKAGE = "package"
_LAUNCHERS = (SLURM, WORKLOADRUN, TRAINJOB, _PACKAGE)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Those of `run_script.py`, and the site's."""
    parser.usage = f"%(prog)s {'|'.join(_LAUNCHERS[:-1])} RECIPE [flags] [overrides]\n       %(prog)s package [-n NS]"
    parser.conflict_handler = "resolve"  # -a and -p mean something here
    parser.add_argument("launcher", choices=_LAUNCHERS, help="package is the ConfigMap that carries this package")
    parser.add_argument("--out", metavar="DIR", help="the run folder, as the job sees it")
    add_flags(parser)
    _add_own(parser)


def _add_own(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--submit", action="store_true", help="hand the job to sbatch or kubectl, and do not print it")
    add_site_flags(parser)


def parse(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    """The launcher's own flags are taken out, and the rest (`.job_words`) go to the job as they were typed."""
    if {"-h", "--help"} & {*words}:
        parser.parse_args(["--help"])
    if not words or words[0] not in _LAUNCHERS:
        raise ConfigError(f"Name a launcher first: perf-recipes launch {'|'.join(_LAUNCHERS[:-1])} RECIPE.")
    _add_own(own := Parser(add_help=False, allow_abbrev=False))
    takes_value = {flag: action.nargs != 0 for action in own._actions for flag in action.option_strings}
    ours, theirs, rest = [], [], iter(words[1:])
    for word in rest:
        if word.partition("=")[0] not in takes_value:
            theirs.append(word)
        elif takes_value.get(word) and (value := next(rest, None)) is not None:
            if value.startswith("-") and word not in ("--sbatch", "--srun"):
                raise ConfigError(f"{word} needs a value, and {value} looks like a flag. Write {word}=VALUE.", [word])
            ours.append(f"{word}={value}")
        else:
            ours.append(word)
    parse_args(parser, [words[0], *theirs])  # so that a misspelt flag is matched against the launcher's too
    return own.parse_args(ours, argparse.Namespace(launcher=words[0], job_words=theirs))


def main(args: argparse.Namespace) -> int:
    """The job goes to standard output, and everything else to errors."""
    site = site_from(args)
    _refuse_unused(args)
    if args.launcher == _PACKAGE:
        print(package_manifest(site), end="")
        return 0
    job = launch(args.launcher, args.job_words, site)
    for line in [*explain(job.resolution), *(f"warning: {warning}" for warning in job.warnings)]:
        print(line, file=sys.stderr, flush=True)
    if args.submit:
        print(submit_job(job, site), end="")
        return 0
    if job.needs_package:
        print("The job needs this package on the cluster: see the top of its manifest.", file=sys.stderr, flush=True)
    sys.stdout.buffer.write(job.text.encode())
    sys.stdout.flush()
    return 0


def _refuse_unused(args: argparse.Namespace) -> None:
    """A site file may serve several launchers, but a flag was typed for this one."""
    typed = typed_settings(args)
    if args.launcher == _PACKAGE:
        if args.job_words or args.submit or typed.keys() - {"namespace"}:
            raise ConfigError("launch package takes only -n and --site. Pipe it to `kubectl apply --server-side -f -`.")
        return
    for name in typed:
        # The command of NVIDIA's WorkloadRun guide has -a and -p.
        if args.launcher not in (launchers := SETTINGS[name]["launchers"]) and name not in ("account", "partition"):
            message = f"{flag_of(name)} is for {' and '.join(launchers)}, not {args.launcher}. Leave it out."
            raise ConfigError(message, [flag_of(name)])
    if "no_container" in typed and (unused := typed.keys() & {"image", "mounts"}):
        raise ConfigError(f"{flag_of(min(unused))} is for a container, and --no-container was given. Keep one.")
