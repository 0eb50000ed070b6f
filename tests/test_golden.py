"""A change that moves any recipe's figures shows in a diff. `make golden` rewrites them."""

import csv
from pathlib import Path

import pytest
from support.golden import figures

from perf_recipes.catalog import list_recipes

EXACT = ("parameters", "flops_per_token", "verdict")


def test_every_recipe_has_its_golden_figures():
    rows = csv.DictReader(Path(__file__).with_name("golden.csv").read_text().splitlines())
    pinned = {row.pop("recipe"): row for row in rows}
    assert list(pinned) == [recipe.name for recipe in list_recipes()]
    moved = {}
    for recipe, row in pinned.items():
        found = figures(recipe)
        for name, text in row.items():
            expected = text if name in EXACT else pytest.approx(float(text), rel=2e-4)
            if (str(found[name]) if name in EXACT else float(found[name])) != expected:
                moved[recipe, name] = text, found[name]
    assert moved == {}
