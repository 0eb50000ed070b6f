"""The `perf-recipes` command. Each subcommand is a module with `add_arguments` and `main`, imported when named."""

import importlib
import os
import sys
from collections.abc import Sequence

from perf_recipes.cli.status import exit_status
from perf_recipes.resolve.flags import Parser, parse_args

_COMMANDS = {
    "list": "list the recipes, or those of a model, a GPU and a precision",
    "show": "show a recipe's layout at a glance, or where one of its values came from",
    "diff": "show what differs between two recipes",
    "check": "find, without a GPU, what would stop a recipe on its cluster",
    "plan": "predict a recipe's memory and step time, without a GPU",
    "tune": "search for the fastest layouts that fit a number of GPUs",
    "run": "train a recipe on this machine, starting torchrun for you",
    "data": "prepare training data: tokenize text into Megatron's indexed files",
    "rehearse": "simulate a recipe at full size without a GPU, to see what it would do on its cluster",
    "accept": (
        "run a cluster acceptance test: check nodes, fabric and training, identify bad nodes, and write a sign-off "
        "report"
    ),
    "fabric": "validate a cluster's NVLink and network: its nodes, nccl-tests jobs, and their logs",
    "launch": "write a recipe's job for Slurm or Kubernetes, and submit it",
    "wait": "resume following a job that `launch --submit --wait` submitted, and report on it",
    "report": "judge training runs from their directories or logs: speed, goodput, and what went wrong",
    "export": "write a checkpoint's model in Hugging Face's format",
    "completion": "print the shell code for tab completion",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line. The result is 0 for success, 1 for a failed run and 2 for bad input."""
    if "_ARGCOMPLETE" in os.environ:  # The shell is asking for completions.
        importlib.import_module(f"{__name__}.completion").complete(_COMMANDS)
    words = [*(sys.argv[1:] if argv is None else argv)]  # In this package, `list` can be the command.
    return exit_status(lambda: _dispatch(words), as_json="--json" in words)


def _dispatch(words: list[str]) -> int:
    if not words or words[0] not in _COMMANDS:
        parser = Parser(prog="perf-recipes", description="Performance recipes for LLM pretraining on Megatron-Core.")
        if words[:1] == ["--version"]:
            print(f"perf-recipes {importlib.import_module('importlib.metadata').version('perf-recipes')}")
            return 0
        parser.add_argument("--version", action="store_true", help="print the version")
        commands = parser.add_subparsers(metavar="COMMAND", required=True)
        for name, summary in _COMMANDS.items():
            commands.add_parser(name, help=summary)
        parser.parse_args(words[:1] or ["--help"])  # prints the help, or names the unknown command
    name, *rest = words
    command = importlib.import_module(f"{__name__}.{name}")
    parser = Parser(prog=f"perf-recipes {name}", description=_COMMANDS[name][0].upper() + _COMMANDS[name][1:] + ".")
    command.add_arguments(parser)
    args = getattr(command, "parse", parse_args)(parser, rest)
    args.words = rest
    status: int = command.main(args)
    return status
