"""`perf-recipes plan`: will it fit, and how fast will it go?"""

import argparse
import json
import sys
from pathlib import Path

from perf_recipes.pages import check_destination, write_page
from perf_recipes.plan import calibrate, plan, to_html, to_text
from perf_recipes.resolve import add_flags, resolve
from perf_recipes.resolve.explain import explain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The recipe's flags, and the plan's own."""
    add_flags(parser)
    add = parser.add_argument_group("plan").add_argument
    add("--calibrate", action="append", metavar="RUN_DIR", help="fit time and memory to your own run; repeatable")
    add("--html", metavar="FILE", help="also write a self-contained HTML report")
    add("--json", action="store_true", help="print one JSON object")


def main(args: argparse.Namespace) -> int:
    """That a config does not fit is an answer, and not a failure: `check` is what refuses it."""
    if args.html:
        check_destination(Path(args.html))
    resolution = resolve(args)
    result = plan(resolution, calibrate(args.calibrate) if args.calibrate else None)
    if args.html:
        write_page(Path(args.html), to_html(result))
    for line in [*explain(resolution), *(f"warning: {text}" for text in result.warnings)]:
        print(line, file=sys.stderr, flush=True)
    print(json.dumps(result.to_json(), indent=2) if args.json else to_text(result))
    if args.html and not args.json:
        print(f"The HTML report is {args.html}.")
    return 0
