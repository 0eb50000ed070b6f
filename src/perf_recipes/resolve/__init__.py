"""From a recipe and a command line to the config that runs.

What the user typed is kept, or refused. What they inherited follows it, and each such change has a reason. `resolve`
runs the four stages in order; `scripts/performance/utils/overrides.py` calls them one by one, so that it can be edited.
"""

from perf_recipes.callable_package import calls
from perf_recipes.resolve.flags import add_flags, parse_args
from perf_recipes.resolve.overrides import apply_overrides
from perf_recipes.resolve.resolution import Adaptation, Resolution
from perf_recipes.resolve.stages import apply_flags, derive, resolve, select_recipe

__all__ = [
    "Adaptation",
    "Resolution",
    "add_flags",
    "apply_flags",
    "apply_overrides",
    "derive",
    "parse_args",
    "resolve",
    "select_recipe",
]

calls(__name__, resolve)
