"""Rehearse our loop and Megatron-Bridge's on the same recipes, and compare what they build and ask of the GPU.

It needs no GPU. docs/bridge.md gives the method, and the differences that are meant.
"""

import argparse
import dataclasses
import functools
import json
import sys
from collections import Counter

from comparison import fingerprints, known, peer, sets, tracing
from comparison.cases import case
from comparison.outcome import Outcome, outcome

from perf_recipes.catalog import load_recipe
from perf_recipes.cli.status import exit_status
from perf_recipes.errors import ConfigError

_SHOWN = 20


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="+", metavar="RECIPE", help=f"a name, or a set: {', '.join(sets.SETS)}")
    parser.add_argument(
        "--depth",
        choices=["full", "shallow", "configs"],
        default="full",
        help="trace every layer (the default) or a few; or build the whole model and take no step",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object, keyed by recipe")
    parser.add_argument("--record", action="store_true", help="if nothing is unexplained, rewrite the fingerprints")
    args = parser.parse_args()
    if args.record and (args.recipes, args.depth) != (["covering"], "shallow"):
        parser.error("the fingerprints are of the set 'covering', with --depth shallow")
    return args


def recipe_names(words: list[str]) -> list[str]:
    names, theirs = [], functools.cache(peer.recipe_modules)  # a misspelt name needs no download
    for word in words:
        if word in sets.SETS:
            names += [name for name in sets.SETS[word]() if name in theirs()]
        elif (name := load_recipe(word).target.recipe) == word.removesuffix("_config") and name in theirs():
            names.append(name)
        else:
            raise ConfigError(f"Megatron-Bridge {peer.VERSION} has no recipe {word}. Name one that both have.")
    return list(dict.fromkeys(names))


def describe(recipe: str, found: Outcome) -> str:
    lines = [f"{recipe}: {len(found.unexplained) or 'no'} unexplained difference{'s' * (len(found.unexplained) != 1)}"]
    figures = {"host reads": found.host_reads, "collectives": found.collectives, "peak GiB": found.peak_memory_gib}
    if None not in found.host_reads.values():
        pairs = (f"{what} {pair['ours']:.5g} / {pair['bridge']:.5g}" for what, pair in figures.items())
        lines.append(f"ours / Bridge's: {', '.join(pairs)}")
    if rows := Counter(text.partition(":")[0] for text in found.explained):
        lines.append(f"in docs/bridge.md: {', '.join(f'{row} ({count})' for row, count in rows.items())}")
    lines += found.unexplained[:_SHOWN] + ["and more, which --json lists"] * (len(found.unexplained) > _SHOWN)
    return "\n  ".join(lines)


def main(args: argparse.Namespace) -> int:
    cases = [case(name, args.depth) for name in recipe_names(args.recipes)]
    outcomes, digests = {}, {}
    for batch in tracing.batches(cases):
        theirs = tracing.bridge(batch, [list(known.adopted(one)) for one in batch])
        for one, ours, bridge in zip(batch, tracing.ours(batch), theirs, strict=True):
            found = outcomes[one.recipe] = outcome(one, ours, bridge)
            print(describe(one.recipe, found), file=sys.stderr if args.json else sys.stdout, flush=True)
            if args.record and not found.unexplained:
                digests[one.recipe] = fingerprints.of(ours)
    differing = sum(bool(found.unexplained) for found in outcomes.values())
    if args.json:
        print(json.dumps({one.recipe: dataclasses.asdict(outcomes[one.recipe]) for one in cases}, indent=2))
    else:
        print(f"{len(cases) - differing} of {len(cases)} have no unexplained difference, at depth {args.depth}.")
    if args.record and not differing:
        fingerprints.record(digests)
    return int(differing > 0)


if __name__ == "__main__":
    arguments = parse_args()
    sys.exit(exit_status(lambda: main(arguments), as_json=arguments.json))
