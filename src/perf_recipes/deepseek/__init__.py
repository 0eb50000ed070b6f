"""DeepSeek recipes: `common` has the architecture, and `<gpu>/deepseek_v3.py` the recipes."""

from typing import TYPE_CHECKING

from perf_recipes.recipe_index import exports

if TYPE_CHECKING:
    from perf_recipes.deepseek.b200.deepseek_v3 import *
    from perf_recipes.deepseek.b300.deepseek_v3 import *
    from perf_recipes.deepseek.gb200.deepseek_v3 import *
    from perf_recipes.deepseek.gb300.deepseek_v3 import *
    from perf_recipes.deepseek.h100.deepseek_v3 import *
    from perf_recipes.deepseek.vrnvl72.deepseek_v3 import *
else:
    __getattr__, __dir__ = exports(__name__)
