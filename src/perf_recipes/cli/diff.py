"""`perf-recipes diff`: only what differs between two resolved configs."""

import argparse
import json
from collections.abc import Sequence

from perf_recipes.config.values import show
from perf_recipes.describe import differences
from perf_recipes.errors import ConfigError
from perf_recipes.resolve import add_flags, parse_args, resolve

_WIDEST = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Those of `run_script.py`, for either side."""
    parser.usage = "%(prog)s A [FLAGS] [B [FLAGS]] [--json]"
    parser.epilog = (
        "Flags and overrides apply to the recipe that they follow. With one recipe, diff compares it with and "
        "without them."
    )
    add_flags(parser)
    parser.add_argument("--json", action="store_true", help="print a JSON list of {key, a, b}")


def parse(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    """Cut the line where its second recipe starts, and parse each side."""
    if {"-h", "--help"} & set(words):
        parser.parse_args(["--help"])
    starts = [index for index, word in enumerate(words) if _is_recipe(parser, word, words[index - 1] if index else "")]
    if not 1 <= len(starts) <= 2 or sum(word != "--json" for word in words) == 1:
        raise ConfigError("diff takes two recipes, or one with flags or overrides. See --help.")
    sides = (words[: starts[1]], words[starts[1] :]) if starts[1:] else ([words[starts[0]]], words)
    return argparse.Namespace(sides=[parse_args(parser, side) for side in sides], json="--json" in words)


def _is_recipe(parser: argparse.ArgumentParser, word: str, before: str) -> bool:
    is_value = before in parser._option_string_actions and parser._option_string_actions[before].nargs != 0
    return not (is_value or word.startswith(("-", "~")) or "=" in word) or word.startswith("~/")


def main(args: argparse.Namespace) -> int:
    """Finding differences is not a failure."""
    first, second = (resolve(side).config for side in args.sides)
    found = differences(first, second)
    if args.json:
        print(json.dumps([{"key": key, "a": a, "b": b} for key, (a, b) in found.items()], indent=2))
        return 0
    rows = [(key, show(a), show(b)) for key, (a, b) in found.items()]
    keys, values = (max((len(row[column]) for row in rows), default=0) for column in (0, 1))
    print("\n".join(f"{key:<{keys}}  {a:>{min(values, _WIDEST)}} -> {b}" for key, a, b in rows) or "No differences.")
    return 0
