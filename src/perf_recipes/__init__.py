"""Typed performance recipes for LLM pretraining. Importing this package never loads torch."""

from perf_recipes.config import ConfigContainer
from perf_recipes.errors import ConfigError

__all__ = ["ConfigContainer", "ConfigError"]
