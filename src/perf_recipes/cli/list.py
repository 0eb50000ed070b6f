"""`perf-recipes list`: the catalogue."""

import argparse
import json
import math
import sys
from dataclasses import asdict

from perf_recipes.catalog import list_recipes, load_recipe
from perf_recipes.config.published import Published, published_results
from perf_recipes.errors import ConfigError
from perf_recipes.published_runs import published_for
from perf_recipes.tuning import RecipeName


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The filters."""
    parser.add_argument("-m", "--model", help="a model or a family: deepseek_v3, llama3_70b, qwen3, nemotron")
    parser.add_argument("-g", "--gpu", help="h100, b200, b300, gb200, gb300 or vrnvl72")
    parser.add_argument("-c", "--precision", "--compute_dtype", help="bf16, fp8cs, fp8mx, fp8sc, fp8ds or nvfp4")
    parser.add_argument("--published", action="store_true", help="only those that have a published result")
    parser.add_argument("--min-gpus", type=int, default=0, metavar="N", help="only those for N GPUs or more")
    parser.add_argument("--max-gpus", type=int, metavar="N", help="only those for N GPUs or fewer")
    parser.add_argument("--json", action="store_true", help="print a JSON list")


def main(args: argparse.Namespace) -> int:
    """One name on each line, since a name says the model, the GPUs and the precision. A terminal gets results too."""
    if args.overrides:
        raise ConfigError(f"list takes no overrides. Leave out {args.overrides[0]}.")
    recipes = list_recipes(args.model, args.gpu, args.precision)
    recipes = [
        one
        for one in recipes
        if args.min_gpus <= one.num_gpus <= (math.inf if args.max_gpus is None else args.max_gpus)
    ]
    shown = args.published or args.json or sys.stdout.isatty()
    results = {recipe: _published(recipe) if shown else None for recipe in recipes}
    recipes = [recipe for recipe in recipes if results[recipe] or not args.published]
    if args.json:
        rows = [asdict(recipe) | {"published": (one := results[recipe]) and asdict(one)} for recipe in recipes]
        print(json.dumps(rows, indent=2))
    elif recipes:
        width = max(len(recipe.name) for recipe in recipes)
        for recipe in recipes:
            result = results[recipe] if sys.stdout.isatty() else None
            print(f"{recipe.name:{width}}  published: {result.words}" if result else recipe.name)
    else:
        print("No recipe matches all of these filters.", file=sys.stderr)
    return 0


def _published(recipe: RecipeName) -> Published | None:
    """Few names match a result, and only those recipes are loaded."""
    key = recipe.model, recipe.gpu, recipe.num_gpus, recipe.precision
    if all((row.model, row.gpu, row.num_gpus, row.precision) != key for row in published_results()):
        return None
    return published_for(load_recipe(recipe.name))
