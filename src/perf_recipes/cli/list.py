"""`perf-recipes list`: the catalogue."""

import argparse
import json
import sys
from dataclasses import asdict

from perf_recipes.catalog import list_recipes
from perf_recipes.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The filters."""
    parser.add_argument("-m", "--model", help="a model or a family: deepseek_v3, llama3_70b, qwen3, nemotron")
    parser.add_argument("-g", "--gpu", help="h100, b200, b300, gb200, gb300 or vrnvl72")
    parser.add_argument("-c", "--precision", "--compute_dtype", help="bf16, fp8cs, fp8mx, fp8sc, fp8ds or nvfp4")
    parser.add_argument("--json", action="store_true", help="print a JSON list")


def main(args: argparse.Namespace) -> int:
    """One name on each line, since a name says the model, the GPUs and the precision."""
    if args.overrides:
        raise ConfigError(f"list takes no overrides. Leave out {args.overrides[0]}.")
    recipes = list_recipes(args.model, args.gpu, args.precision)
    if args.json:
        print(json.dumps([asdict(recipe) for recipe in recipes], indent=2))
    elif recipes:
        print("\n".join(recipe.name for recipe in recipes))
    else:
        print("No recipe matches all of these filters.", file=sys.stderr)
    return 0
