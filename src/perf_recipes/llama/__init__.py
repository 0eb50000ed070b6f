"""Llama recipes: `common` has the architectures, and `<gpu>/llama3.py` the recipes."""

from typing import TYPE_CHECKING

from perf_recipes.recipe_index import exports

if TYPE_CHECKING:
    from perf_recipes.llama.b200.llama3 import *
    from perf_recipes.llama.b200.llama31 import *
    from perf_recipes.llama.b300.llama3 import *
    from perf_recipes.llama.b300.llama31 import *
    from perf_recipes.llama.gb200.llama3 import *
    from perf_recipes.llama.gb200.llama31 import *
    from perf_recipes.llama.gb300.llama3 import *
    from perf_recipes.llama.gb300.llama31 import *
    from perf_recipes.llama.h100.llama3 import *
    from perf_recipes.llama.h100.llama31 import *
    from perf_recipes.llama.vrnvl72.llama3 import *
    from perf_recipes.llama.vrnvl72.llama31 import *
else:
    __getattr__, __dir__ = exports(__name__)
