"""`perf-recipes tune`: what is the best layout for these GPUs?"""

import argparse
import json
import sys

from perf_recipes.cli.cluster import RACKS
from perf_recipes.errors import ConfigError
from perf_recipes.launch.site import add_site_flags, racks_of, site_from
from perf_recipes.plan import calibrate, measure, to_text, tune
from perf_recipes.resolve import add_flags, resolve
from perf_recipes.runtime.run_folder import default_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The recipe's flags, which are the constraints, and the search's own."""
    add_flags(parser)
    add = parser.add_argument_group(
        "search", "Values that you set, such as -tp 2, stay fixed during the search."
    ).add_argument
    add("--top", type=int, metavar="K", help="how many layouts to print (default: 5)")
    add(
        "--measure",
        type=int,
        metavar="K",
        help="run the best K briefly on this machine, and rank them by measured step time",
    )
    add("--out", metavar="DIR", help="where the --measure runs go (default: a new directory under runs/)")
    add("--calibrate", action="append", metavar="RUN_DIR", help="fit the step times to your own run; repeatable")
    add("--json", action="store_true", help="print one JSON list, best first")
    add_site_flags(parser, RACKS)


def main(args: argparse.Namespace) -> int:
    """Finding no layout is bad input: the message says what to loosen."""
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
        folder = args.out or f"{default_folder(resolution.config)}-tune"
        found = measure(found, folder, lambda line: print(line, file=sys.stderr, flush=True))
    print(json.dumps([one.to_json() for one in found], indent=2) if args.json else to_text(found))
    return 0
