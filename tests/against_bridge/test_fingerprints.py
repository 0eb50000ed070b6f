"""Our loop still does the GPU work that it did when it was last compared with Megatron-Bridge's."""

import functools

import pytest
from comparison import fingerprints, sets, tracing
from comparison.cases import case
from support.command_lines import resolved

from perf_recipes.catalog import list_recipes
from perf_recipes.rehearsal.processes import warm_process

RECIPES = sorted(sets.COVERING, key=lambda name: warm_process(resolved(name).config))


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_trace_is_the_recorded_one(recipe):
    (traces,) = tracing.ours([case(recipe, "shallow")])
    assert fingerprints.of(traces) == fingerprints.recorded()[recipe], (
        "The GPU's work has changed. `make fingerprints` compares it with Bridge's, and records it if they agree."
    )


def test_the_covering_set_has_every_trait_of_the_catalogue():
    traits = functools.cache(lambda name: set(sets.traits(resolved(name).config)))
    covered = set().union(*map(traits, sets.COVERING))
    assert {recipe.name: lacking for recipe in list_recipes() if (lacking := traits(recipe.name) - covered)} == {}
    assert set(fingerprints.recorded()) == set(sets.COVERING)
