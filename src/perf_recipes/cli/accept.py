"""`perf-recipes accept`: from new nodes to a report that can be signed."""

import argparse
import dataclasses
import json
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from perf_recipes import accept
from perf_recipes.accept import text
from perf_recipes.accept.cluster import LAUNCHERS, gpu_or_cpu
from perf_recipes.accept.folder import PAGE, Folder
from perf_recipes.accept.page import to_html
from perf_recipes.accept.suites import SUITES
from perf_recipes.cli.status import INTERRUPTED
from perf_recipes.errors import ConfigError
from perf_recipes.launch import Site, durations
from perf_recipes.launch.site import SETTINGS, TRAINJOB, add_site_flags, flag_of, site_from, typed_settings
from perf_recipes.logs import Verdict
from perf_recipes.pages import check_destination, write_page

_SET_FOR_EACH_JOB = ("name", "segment", "restarts", "log_dir", "save_time", "api_group", "thresholds", "nsys")
_OF_ALL = {"env", "time", "gpu", "cluster_nodes", "rack_nodes"}
_CHANGES_NODES = ("vboost", "gpu_clock", "memory_clock")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """A subcommand for each step."""
    steps = parser.add_subparsers(dest="step", metavar="STEP", required=True)
    plan = steps.add_parser("plan", help="show the jobs, their cost and the criteria, before anything is queued")
    run = steps.add_parser("run", help="run or resume a plan, and write its report")
    for sub in (plan, run):
        sub.add_argument("launcher", choices=LAUNCHERS, help="local runs on this machine, with processes as nodes")
        sub.add_argument("plan", nargs="?", metavar="PLAN", help="a plan's YAML file (default: generate a plan)")
        sub.add_argument(
            "-g", "--gpu", help="the nodes' GPU, or cpu (default: from the site file, else from the scheduler)"
        )
        sub.add_argument("--nodes", type=int, metavar="N", help="how many nodes (default: all that are found)")
        sub.add_argument("--suite", choices=SUITES, help="the test suite (default: quick)")
        sub.add_argument("--soak", metavar="TIME", help="at the end, train on all nodes for this long, such as 4h")
        add_site_flags(sub, [name for name in SETTINGS if name not in (*_SET_FOR_EACH_JOB, *_CHANGES_NODES)])
    plan.add_argument("--save", metavar="FILE", help="write the plan to a YAML file, to review and edit")
    run.add_argument(
        "--out",
        required=True,
        metavar="DIR",
        help="directory for the state and the report; on Slurm, the nodes must share it",
    )
    run.add_argument("--rerun", action="store_true", help="after a repair, rerun the jobs that did not pass")
    summaries = {"status": "show finished, running and remaining jobs", "cancel": "cancel the queued and running jobs"}
    summaries["report"] = "print the verdict, and exit with 0 only if it passed"
    for name, summary in summaries.items():
        steps.add_parser(name, help=summary).add_argument("out", metavar="DIR", help="the --out of `accept run`")
    steps.choices["report"].add_argument("--html", metavar="FILE", type=Path, help="also write the HTML report to FILE")
    for sub in steps.choices.values():
        sub.add_argument("--json", action="store_true", help="print one JSON object")


def parse(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    """No word is a recipe or an override, and the plan may come after flags."""
    args, rest = parser.parse_known_args(words)
    if len(rest) == 1 and not rest[0].startswith("-") and getattr(args, "plan", "") is None:
        args.plan = rest.pop()
    if rest:
        raise ConfigError(f"accept {args.step} does not take {rest[0]}. See `perf-recipes accept {args.step} --help`.")
    return args


def main(args: argparse.Namespace) -> int:
    """`run` and `report` end with the verdict's status."""
    if args.step == "plan":
        return _plan(args)
    if args.step == "status":
        _show(args, accept.status(args.out), text.status_text)
        return 0
    if args.step == "cancel":
        ended = {"version": 1, "cancelled": accept.cancel(args.out)}
        _show(args, ended, lambda one: f"Jobs cancelled: {one['cancelled']}. `accept run` resumes and reruns them.")
        return 0
    try:
        report = _run(args) if args.step == "run" else _report(args)
    except KeyboardInterrupt:
        print(
            "\nSubmitted jobs keep running. Run the same command to resume, or `accept cancel` to cancel them.",
            file=sys.stderr,
        )
        return INTERRUPTED
    _show(args, report, text.report_text)
    if args.step == "run" and not args.json:
        print(f"The report is {Path(args.out, PAGE)}")
    return Verdict(report["result"]).exit_status


def _show(args: argparse.Namespace, found: dict[str, Any], words: Callable[[dict[str, Any]], str]) -> None:
    print(json.dumps(found, indent=2) if args.json else words(found))


def _site(args: argparse.Namespace) -> Site:
    """A site file may lock clocks for benchmarks, and acceptance changes nothing on a node."""
    launcher = TRAINJOB if args.launcher == "kubernetes" else args.launcher
    for name in typed_settings(args).keys() - _OF_ALL:
        if launcher not in SETTINGS[name]["launchers"] and (name, launcher) != ("nodes", "slurm"):
            raise ConfigError(f"{flag_of(name)} does not apply to {args.launcher}. Remove the flag.", [flag_of(name)])
    return dataclasses.replace(site_from(args), vboost=False, gpu_clock=None, memory_clock=None, nsys=[])


def _chosen(args: argparse.Namespace, site: Site, begun: accept.AcceptancePlan | None = None) -> accept.AcceptancePlan:
    """The file's, the one that the folder began with, or a new one. A flag may repeat what the first two say."""
    plan = accept.load_plan(args.plan) if args.plan else begun
    if plan is None:
        cluster = accept.find_cluster(args.launcher, site, gpu=args.gpu, nodes=args.nodes, ask=args.step == "run")
        plan = accept.make_plan(cluster, args.suite or "quick", site)
    typed = {"-g": args.gpu and gpu_or_cpu(args.gpu), "--nodes": args.nodes, "--suite": args.suite}
    for (flag, value), own in zip(typed.items(), (plan.cluster.gpu, plan.cluster.nodes, plan.suite), strict=True):
        if value not in (None, own):
            where, fix = (args.plan, "edit the plan") if args.plan else (args.out, "choose another directory")
            raise ConfigError(f"{flag} is {value}, but {where} has {own}. Remove {flag}, or {fix}.", [flag])
    if args.soak is not None:
        durations.seconds(args.soak, "--soak")
    return dataclasses.replace(plan, soak=args.soak or plan.soak)


def _plan(args: argparse.Namespace) -> int:
    plan = _chosen(args, site := _site(args))
    found = accept.preview(plan, args.launcher, site)
    if args.save:
        if Path(args.save).exists():
            raise ConfigError(
                f"{args.save} already exists, and --save does not overwrite a plan. Choose another file name.",
                ["--save"],
            )
        accept.save_plan(plan, args.save)
    _show(args, found, text.plan_text)
    _warn(found)
    return 0


def _warn(preview: dict[str, Any]) -> None:
    for warning in preview["warnings"]:
        print(f"warning: {warning}", file=sys.stderr)


def _run(args: argparse.Namespace) -> dict[str, Any]:
    folder, site = Folder(args.out), _site(args)
    begun, setting = folder.load() if folder.is_started else (None, None)
    site = setting.site if setting and site == Site() else site
    plan = _chosen(args, site, begun)
    if not begun:
        found = accept.preview(plan, args.launcher, site)
        print(text.plan_text(found), end="\n\n", file=sys.stderr)
        _warn(found)

    def say(line: str) -> None:
        print(f"[{time.strftime('%H:%M:%S')}] {line}", file=sys.stderr, flush=True)

    return accept.run(args.launcher, plan, args.out, site, rerun=args.rerun, say=say)


def _report(args: argparse.Namespace) -> dict[str, Any]:
    report = accept.load_report(args.out)
    if args.html:
        check_destination(args.html)
        write_page(args.html, to_html(report))
    return report
