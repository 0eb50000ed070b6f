"""`perf-recipes report`: is this run's figure good, and is it real?"""

import argparse
import json
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from perf_recipes import catalog
from perf_recipes.cli.fabric import add_min_busbw
from perf_recipes.errors import ConfigError
from perf_recipes.fabric import check_logs
from perf_recipes.pages import check_destination, head, write_page
from perf_recipes.report import Job, read_profile, report, to_html, to_text
from perf_recipes.report.inputs import folder_of
from perf_recipes.report.profiles import display
from perf_recipes.report.profiles.trace import is_trace
from perf_recipes.report.reporting import FORMAT_VERSION
from perf_recipes.report.wording import letter
from perf_recipes.resolve import add_flags, resolve
from perf_recipes.resolve.flags import Parser
from perf_recipes.thresholds import parse_thresholds

_OVERRIDE = re.compile(r"[+~]{0,2}[a-z_]+\.[\w.]+=")
_SEQ_LENGTH = "seq_length"
_WITHOUT_RECIPE = ("gpu", "num_gpus", "compute_dtype", _SEQ_LENGTH)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Its own, and those of `run_script.py` to say what a plain log ran."""
    parser.usage = "%(prog)s LOG_OR_DIR... [options] [--recipe RECIPE [flags] [overrides]]"
    add = parser.add_argument
    add(
        "sources",
        nargs="*",
        metavar="LOG_OR_DIR",
        help="run directories, logs or directories of them, or - for a pipe; or only traces of PyTorch's profiler",
    )
    add("--one-job", action="store_true", help="treat all logs as one job, such as the logs of its pods or restarts")
    add(
        "--ignore",
        action="append",
        default=[],
        metavar="TEXT",
        help="do not treat lines containing TEXT as errors; repeatable",
    )
    add("--json", action="store_true", help="print one JSON object")
    add("--html", metavar="FILE", help="also write a self-contained HTML report")
    add(
        "--threshold",
        action="append",
        default=[],
        metavar="TEST",
        help="a pass criterion, such as 'avgStepTimeSec<=5'; repeatable",
    )
    add("--baseline", metavar="LOG_OR_DIR", help="fail a run that is slower than this one")
    add(
        "--tolerance",
        type=float,
        metavar="PERCENT",
        help="the slowdown allowed against --baseline, beyond measurement noise (default: 2)",
    )
    add("--fabric", action="append", metavar="LOG", help="nccl-tests output, or a directory of it; repeatable")
    add_min_busbw(parser)
    add("--container", metavar="VERSION", help="compare with this NeMo container's result, not the newest")
    add_flags(parser)


def parse(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    """Here a bare word is an input, not a recipe."""
    overrides = [word for word in words if _OVERRIDE.match(word) and not os.path.lexists(word)]
    args = parser.parse_intermixed_args([word for word in words if word not in overrides])
    args.overrides = overrides
    return args


def main(args: argparse.Namespace) -> int:
    """Only a pass is 0."""
    if args.tolerance is not None and args.baseline is None:
        raise ConfigError("--tolerance requires --baseline.")
    sources = args.sources or ([] if sys.stdin.isatty() else ["-"])
    inputs = [*sources, *filter(None, [args.baseline])]
    if args.html:
        check_destination(Path(args.html))
    if sources and all(map(is_trace, sources)):
        return _traces(args)
    if args.min_busbw and not args.fabric:
        raise ConfigError("--min-busbw requires nccl-tests output. Add --fabric LOG.", ["--min-busbw"])
    job = _job(args, inputs)
    gpu = job.gpu or (job.config.target.gpu if job.config and job.config.target.proxy != "local" else None)
    result = report(
        sources,
        job=job,
        thresholds=parse_thresholds(args.threshold),
        baseline=args.baseline,
        tolerance=0.02 if args.tolerance is None else args.tolerance / 100,
        fabric=check_logs(args.fabric, gpu=gpu, min_busbw=dict(args.min_busbw)) if args.fabric else None,
        one_job=args.one_job,
        ignore=args.ignore,
    )
    if args.html:
        write_page(Path(args.html), to_html(result))
    print(json.dumps(result.to_json(), indent=2) if args.json else to_text(result))
    if args.html and not args.json:
        print(f"The HTML report is {args.html}.")
    return result.result.exit_status


def _traces(args: argparse.Namespace) -> int:
    """A trace alone has no verdict."""
    add_arguments(blank := Parser(add_help=False))
    others = [action for action in blank._actions if action.dest not in ("sources", "json", "html")]
    if unused := [*(action.option_strings[0] for action in others if _is_given(args, action)), *args.overrides]:
        raise ConfigError(f"{unused[0]} does not apply to a trace. Remove it, or name the run's directory.")
    profiles = [read_profile(source) for source in args.sources]
    columns = [display.Column(letter(index), profile) for index, profile in enumerate(profiles)]
    if args.html:
        write_page(Path(args.html), f"{head(display.TITLE)}{display.section(columns)}</body></html>\n")
    document = {"version": FORMAT_VERSION, "profiles": [profile.to_json() for profile in profiles]}
    print(json.dumps(document, indent=2) if args.json else "\n".join(display.lines(columns)))
    if args.html and not args.json:
        print(f"The HTML report is {args.html}.")
    return 0


def _is_given(args: argparse.Namespace, flag: argparse.Action) -> bool:
    return bool(getattr(args, flag.dest, flag.default) != flag.default)


def _job(args: argparse.Namespace, inputs: Sequence[str]) -> Job:
    add_flags(blank := Parser(add_help=False))
    flags = {action.dest: action for action in blank._actions if _is_given(args, action)}
    typed = {name: action.option_strings[0] for name, action in flags.items()} | {word: word for word in args.overrides}
    gpu = catalog.gpu_name(args.gpu) if args.gpu else None
    if (
        inputs
        and all(map(folder_of, inputs))
        and (unused := [typed[n] for n in typed if n != "gpu" or not args.fabric])
    ):
        raise ConfigError(
            f"{unused[0]} does not apply to a run directory, which has its own config. Remove {unused[0]}."
        )
    if args.recipe or args.model_name or args.model_recipe_name:
        return Job(resolve(args, environ={}).config, gpu, container=args.container)
    if unused := [typed[name] for name in typed if name not in _WITHOUT_RECIPE]:
        raise ConfigError(f"{unused[0]} requires a recipe to apply to. Add --recipe.", ["--recipe"])
    length = getattr(args, _SEQ_LENGTH, None)
    if any(size is not None and size < 1 for size in (args.num_gpus, length)):
        raise ConfigError("-ng and -sl must be 1 or more.")
    precision = args.compute_dtype and catalog.precision_name(args.compute_dtype)
    return Job(None, gpu, args.num_gpus, length, precision, args.container)
