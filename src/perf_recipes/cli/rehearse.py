"""`perf-recipes rehearse`: run a recipe's loop at full size without a GPU."""

import argparse
import dataclasses
import json
import sys

from perf_recipes.checks import Findings
from perf_recipes.cli import cluster
from perf_recipes.cli.check import report
from perf_recipes.cli.status import FAILED
from perf_recipes.errors import ConfigError
from perf_recipes.launch.images import images_named
from perf_recipes.launch.site import site_from
from perf_recipes.rehearsal import rehearse
from perf_recipes.rehearsal.display import CANNOT_SHOW, show, show_failures
from perf_recipes.rehearsal.report import FORMAT_VERSION, Failure, Rehearsal
from perf_recipes.rehearsal.wheel import DEFAULT_VERSION, release
from perf_recipes.resolve import add_flags
from perf_recipes.resolve.explain import explain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The recipe's flags, and the rehearsal's own."""
    add_flags(parser)
    add = parser.add_argument_group("rehearsal").add_argument
    add(
        "--rank",
        type=int,
        action="append",
        help="a rank to rehearse; may be repeated (default: first, last and highest-memory)",
    )
    add("--te", metavar="VERSION", help=f"Transformer Engine's version (default: the image's, or {DEFAULT_VERSION})")
    add("--full-step", action="store_true", help="run every microbatch (default: run a few and extrapolate)")
    add("--json", action="store_true", help="print one JSON object")
    cluster.add_arguments(parser, "image")


def main(args: argparse.Namespace) -> int:
    """The status is 1 if the job would fail on its cluster."""
    site = site_from(args)
    if args.te and args.site_image and images_named(args.site_image):
        raise ConfigError("--te and --image both choose Transformer Engine's version. Keep one.", ["--te", "--image"])
    if args.te and not args.site_image:
        site = dataclasses.replace(site, image=None)
    resolution, of_image = cluster.on_image(args, site)
    te = args.te or next((one.engine for one in reversed(images_named(site.image or ""))), DEFAULT_VERSION)
    for line in explain(resolution):
        print(line, file=sys.stderr)
    report(Findings([], of_image.warnings))
    if of_image.errors:
        result = Rehearsal(release(te), 0, [], 0)
        result.errors = [Failure(problem.message, keys=problem.keys) for problem in of_image.errors]
    else:
        if sys.stderr.isatty():
            print("Rehearsing; a full-size rank takes up to a minute or two.", file=sys.stderr)
        result = rehearse(resolution, args.rank, te=te, full_step=args.full_step)
    if args.json:
        head = {"version": FORMAT_VERSION, "ok": result.ok}
        print(json.dumps(head | dataclasses.asdict(result) | {"cannot_show": CANNOT_SHOW}, indent=2))
    elif result.ranks:
        show(resolution.config, result)
    show_failures(result)
    return 0 if result.ok else FAILED
