"""Qwen3 mixture-of-experts recipes."""

from typing import TYPE_CHECKING

from perf_recipes.recipe_index import exports

if TYPE_CHECKING:
    from perf_recipes.qwen.b200.qwen3_moe import *
    from perf_recipes.qwen.b300.qwen3_moe import *
    from perf_recipes.qwen.gb200.qwen3_moe import *
    from perf_recipes.qwen.gb300.qwen3_moe import *
    from perf_recipes.qwen.h100.qwen3_moe import *
    from perf_recipes.qwen.vrnvl72.qwen3_moe import *
else:
    __getattr__, __dir__ = exports(__name__)
