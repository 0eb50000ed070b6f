"""Every recipe's counts, memory and step time. Run it to print tests/golden.csv afresh."""

import csv
import sys

from perf_recipes.catalog import list_recipes
from perf_recipes.config import flops_per_token, parameter_count
from perf_recipes.plan.prediction import predict
from support.command_lines import resolved


def figures(recipe):
    """Counts are exact; the rest have five digits."""
    cfg = resolved(recipe).config
    found = predict(cfg)
    sizes = {
        "allocated_gib": found.memory.peak_allocated_gib,
        "last_rank_gib": found.memory.ranks[-1].allocated_gib,
        "reserved_gib": found.memory.peak_reserved_gib,
        "step_s": found.step_s,
    }
    counts = {"recipe": recipe, "parameters": parameter_count(cfg), "flops_per_token": flops_per_token(cfg)}
    return counts | {name: f"{size:.5g}" for name, size in sizes.items()} | {"verdict": found.memory.verdict}


if __name__ == "__main__":
    rows = [figures(recipe.name) for recipe in list_recipes()]
    writer = csv.DictWriter(sys.stdout, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
