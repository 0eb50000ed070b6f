"""How much of each GPU a config takes, worked out from its shapes. It needs no torch."""

from perf_recipes.memory.estimate import MemoryEstimate, RankMemory, estimate_memory
from perf_recipes.memory.schedule import chunks_in_flight
from perf_recipes.memory.state import STATE_SHARE, state_gib

__all__ = ["STATE_SHARE", "MemoryEstimate", "RankMemory", "chunks_in_flight", "estimate_memory", "state_gib"]
