"""`perf-recipes check`: would this run on its cluster?"""

import argparse
import json
import sys

from perf_recipes.checks import Findings, check, summary
from perf_recipes.cli import cluster
from perf_recipes.cli.status import BAD_INPUT
from perf_recipes.launch.images import without_answered
from perf_recipes.launch.site import racks_of, site_from
from perf_recipes.resolve import add_flags
from perf_recipes.resolve.explain import explain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Those of `run_script.py`, and what the site says of its image and its racks."""
    add_flags(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    cluster.add_arguments(parser, "image", *cluster.RACKS)


def main(args: argparse.Namespace) -> int:
    """The verdict and what was adapted go to standard output, and the problems to errors."""
    site = site_from(args)
    resolution, of_image = cluster.on_image(args, site)
    own, target = check(resolution, racks=racks_of(site)), resolution.config.target
    warnings = without_answered(own.warnings, cluster.image_of(args, site))
    findings = Findings([*own.errors, *of_image.errors], [*warnings, *of_image.warnings])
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
        verdict = "REFUSED" if not findings.ok else "INCOMPLETE" if findings.unchecked else "OK"
        unchecked = f" Not checked: {', '.join(findings.unchecked)}." * bool(findings.unchecked)
        print(f"{verdict}: {target.recipe or 'the config'} on {where}{tally}.{unchecked}")
    return 0 if findings.ok else BAD_INPUT


def report(findings: Findings) -> None:
    """Print every problem to standard error."""
    for label, problems in (("warning", findings.warnings), ("error", findings.errors)):
        for problem in problems:
            print(f"{label}: {problem.message}", file=sys.stderr, flush=True)
