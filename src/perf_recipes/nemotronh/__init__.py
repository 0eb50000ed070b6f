"""Nemotron recipes: `common` has the architectures, and `<gpu>/nemotronh.py` the recipes."""

from typing import TYPE_CHECKING

from perf_recipes.recipe_index import exports

if TYPE_CHECKING:
    from perf_recipes.nemotronh.b200.nemotronh import *
    from perf_recipes.nemotronh.b300.nemotronh import *
    from perf_recipes.nemotronh.gb200.nemotronh import *
    from perf_recipes.nemotronh.gb300.nemotronh import *
    from perf_recipes.nemotronh.h100.nemotronh import *
    from perf_recipes.nemotronh.vrnvl72.nemotronh import *
else:
    __getattr__, __dir__ = exports(__name__)
