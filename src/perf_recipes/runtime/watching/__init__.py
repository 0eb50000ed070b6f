"""Dashboards and profilers for a run. Importing this package loads neither torch nor their libraries."""

from perf_recipes.runtime.watching.watch import Watch, watching, watching_problems

__all__ = ["Watch", "watching", "watching_problems"]
