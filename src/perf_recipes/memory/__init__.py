"""How much of each GPU a config takes, as a sum over its model. It needs no torch."""

from perf_recipes.memory.estimate import MemoryEstimate, RankMemory, estimate_memory
from perf_recipes.memory.state import STATE_SHARE, state_gib

__all__ = ["STATE_SHARE", "MemoryEstimate", "RankMemory", "estimate_memory", "state_gib"]
