"""`perf-recipes completion`: tab completion of commands, flags, recipes and keys, through argcomplete."""

import argparse
import importlib
import os
from collections.abc import Mapping
from typing import Any

from argcomplete import autocomplete
from argcomplete.shell_integration import shellcode

from perf_recipes.catalog import list_recipes
from perf_recipes.config import GPUS
from perf_recipes.config.container import known_keys
from perf_recipes.tuning import PRECISIONS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Which shell."""
    parser.epilog = 'Put this in your shell\'s start-up file: eval "$(perf-recipes completion bash)"'
    parser.add_argument("shell", choices=["bash", "zsh", "fish", "tcsh", "powershell"])


def main(args: argparse.Namespace) -> int:
    """Print the code that registers completion with the shell."""
    print(shellcode(["perf-recipes"], shell=args.shell))
    return 0


def complete(commands: Mapping[str, str]) -> None:
    """Answer the shell, and exit. Only the command on the line is imported."""
    parser = argparse.ArgumentParser(prog="perf-recipes")
    subparsers, words = parser.add_subparsers(), os.environ.get("COMP_LINE", "").split()
    for name, summary in commands.items():
        subparser = subparsers.add_parser(name, help=summary)
        if name in words[1:2]:
            importlib.import_module(f"{__package__}.{name}").add_arguments(subparser)
            _add_completers(subparser)
    autocomplete(parser, always_complete_options=False)


def _add_completers(parser: argparse.ArgumentParser) -> None:
    recipes = list_recipes()
    names, models = [recipe.name for recipe in recipes], sorted({recipe.model for recipe in recipes})
    values = {"recipe": names, "why": known_keys(), "gpu": list(GPUS), "model": models, "model_recipe_name": models}
    values |= {dest: list(PRECISIONS) for dest in ("precision", "compute_dtype")}
    if any(action.dest == "recipe" for action in parser._actions):
        parser.add_argument("word", nargs="*")
        values["word"] = [*names, *(f"{key}=" for key in known_keys())]
    action: Any
    for action in parser._actions:
        if choices := values.get(action.dest):
            action.completer = lambda choices=choices, **_: choices
