"""GPT-OSS recipes."""

from typing import TYPE_CHECKING

from perf_recipes.recipe_index import exports

if TYPE_CHECKING:
    from perf_recipes.gpt_oss.b200.gpt_oss import *
    from perf_recipes.gpt_oss.b300.gpt_oss import *
    from perf_recipes.gpt_oss.gb200.gpt_oss import *
    from perf_recipes.gpt_oss.gb300.gpt_oss import *
    from perf_recipes.gpt_oss.h100.gpt_oss import *
    from perf_recipes.gpt_oss.vrnvl72.gpt_oss import *
else:
    __getattr__, __dir__ = exports(__name__)
