"""Token files in Megatron's indexed format: making them, and what can be known about them without torch."""

from perf_recipes.data.preparation import Prepared, prepare

__all__ = ["Prepared", "prepare"]
