"""DeepSeek recipes: `common` has the architecture of V3, `v4` those of V4, and `<gpu>/` the recipes."""

from typing import TYPE_CHECKING

from perf_recipes.recipe_index import exports

if TYPE_CHECKING:
    from perf_recipes.deepseek.b200.deepseek_v3 import *
    from perf_recipes.deepseek.b200.deepseek_v4 import *
    from perf_recipes.deepseek.b300.deepseek_v3 import *
    from perf_recipes.deepseek.b300.deepseek_v4 import *
    from perf_recipes.deepseek.gb200.deepseek_v3 import *
    from perf_recipes.deepseek.gb200.deepseek_v4 import *
    from perf_recipes.deepseek.gb300.deepseek_v3 import *
    from perf_recipes.deepseek.gb300.deepseek_v4 import *
    from perf_recipes.deepseek.h100.deepseek_v3 import *
    from perf_recipes.deepseek.vrnvl72.deepseek_v3 import *
    from perf_recipes.deepseek.vrnvl72.deepseek_v4 import *
else:
    __getattr__, __dir__ = exports(__name__)
