"""Kimi recipes: `common` has the architecture, and `<gpu>/kimi_k2.py` the recipes."""

from typing import TYPE_CHECKING

from perf_recipes.recipe_index import exports

if TYPE_CHECKING:
    from perf_recipes.kimi.b200.kimi_k2 import *
    from perf_recipes.kimi.b300.kimi_k2 import *
    from perf_recipes.kimi.gb200.kimi_k2 import *
    from perf_recipes.kimi.gb300.kimi_k2 import *
    from perf_recipes.kimi.h100.kimi_k2 import *
    from perf_recipes.kimi.vrnvl72.kimi_k2 import *
else:
    __getattr__, __dir__ = exports(__name__)
