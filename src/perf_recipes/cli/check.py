"""`perf-recipes check`: would this run on its cluster?"""

import argparse
import json
import sys

from perf_recipes.checks import Findings, check, summary
from perf_recipes.cli.status import BAD_INPUT
from perf_recipes.resolve import add_flags, resolve
from perf_recipes.resolve.explain import explain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Those of `run_script.py`."""
    add_flags(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def main(args: argparse.Namespace) -> int:
    """The verdict and what was adapted go to standard output, and the problems to errors."""
    resolution = resolve(args)
    findings, target = check(resolution), resolution.config.target
    if args.json:
        print(json.dumps(summary(resolution, findings), indent=2))
    else:
        for line in explain(resolution):
            print(line, flush=True)
    report(findings)
    if not args.json:
        counts = {"error": len(findings.errors), "warning": len(findings.warnings)}
        tally = "".join(f", {count} {noun}{'s' * (count > 1)}" for noun, count in counts.items() if count)
        where = f"{target.num_gpus} x {'this machine' if target.proxy == 'local' else target.gpu or 'GPU'}"
        print(f"{'OK' if findings.ok else 'REFUSED'}: {target.recipe or 'the config'} on {where}{tally}.")
    return 0 if findings.ok else BAD_INPUT


def report(findings: Findings) -> None:
    """Print every problem to standard error."""
    for label, problems in (("warning", findings.warnings), ("error", findings.errors)):
        for problem in problems:
            print(f"{label}: {problem.message}", file=sys.stderr, flush=True)
