"""`perf-recipes rehearse`: run a recipe's loop at full size without a GPU."""

import argparse
import dataclasses
import json
import sys

from perf_recipes.cli.status import FAILED
from perf_recipes.rehearsal import rehearse
from perf_recipes.rehearsal.display import CANNOT_SHOW, show, show_failures
from perf_recipes.rehearsal.report import FORMAT_VERSION
from perf_recipes.rehearsal.wheel import DEFAULT_VERSION
from perf_recipes.resolve import add_flags, resolve
from perf_recipes.resolve.explain import explain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The recipe's flags, and the rehearsal's own."""
    add_flags(parser)
    add = parser.add_argument_group("rehearsal").add_argument
    add(
        "--rank", type=int, action="append", help="a rank to rehearse; may be repeated (default: first, last, heaviest)"
    )
    add("--te", default=DEFAULT_VERSION, metavar="VERSION", help="Transformer Engine's version (default: %(default)s)")
    add("--full-step", action="store_true", help="run every microbatch, where by default a few are run and scaled")
    add("--json", action="store_true", help="print one JSON object")


def main(args: argparse.Namespace) -> int:
    """The status is 1 if the job would fail on its cluster."""
    resolution = resolve(args)
    for line in explain(resolution):
        print(line, file=sys.stderr)
    if sys.stderr.isatty():
        print("Rehearsing; a full-size rank takes up to a minute or two.", file=sys.stderr)
    result = rehearse(resolution, args.rank, te=args.te, full_step=args.full_step)
    if args.json:
        head = {"version": FORMAT_VERSION, "ok": result.ok}
        print(json.dumps(head | dataclasses.asdict(result) | {"cannot_show": CANNOT_SHOW}, indent=2))
    elif result.ranks:
        show(resolution.config, result)
    show_failures(result)
    return 0 if result.ok else FAILED
