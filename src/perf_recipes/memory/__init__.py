"""How much of each GPU a config takes, worked out from its shapes. It needs no torch."""

from perf_recipes.memory.estimate import MemoryEstimate, RankMemory, estimate_memory
from perf_recipes.memory.schedule import chunks_in_flight

__all__ = ["MemoryEstimate", "RankMemory", "chunks_in_flight", "estimate_memory"]
