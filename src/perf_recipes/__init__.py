"""Typed performance recipes for LLM pretraining. Neither this package nor any name in it loads torch on import."""

import importlib
from typing import TYPE_CHECKING

from perf_recipes.config import ConfigContainer, load_config, save_config
from perf_recipes.errors import ConfigError, RunStopped, TrainingError

if TYPE_CHECKING:
    from perf_recipes.catalog import list_recipes, load_recipe
    from perf_recipes.checks import check
    from perf_recipes.data import prepare
    from perf_recipes.describe import describe
    from perf_recipes.launch import Site, launch, load_site, submit_job
    from perf_recipes.plan import plan, tune
    from perf_recipes.rehearsal import rehearse
    from perf_recipes.report import report
    from perf_recipes.resolve import resolve
    from perf_recipes.runtime import Callback, CallbackContext, train
    from perf_recipes.runtime.hugging_face import export
else:
    _HOMES = {
        "catalog": ("list_recipes", "load_recipe"),
        "checks": ("check",),
        "data": ("prepare",),
        "describe": ("describe",),
        "launch": ("Site", "launch", "load_site", "submit_job"),
        "plan": ("plan", "tune"),
        "rehearsal": ("rehearse",),
        "report": ("report",),
        "resolve": ("resolve",),
        "runtime": ("Callback", "CallbackContext", "train"),
        "runtime.hugging_face": ("export",),
    }

    def __getattr__(name):
        """Import on first use, so that reading a recipe stays quick."""
        for home, names in _HOMES.items():
            if name in names:
                module = importlib.import_module(f"{__name__}.{home}")
                return module if name == home else getattr(module, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})


__all__ = [
    "Callback",
    "CallbackContext",
    "ConfigContainer",
    "ConfigError",
    "RunStopped",
    "Site",
    "TrainingError",
    "check",
    "describe",
    "export",
    "launch",
    "list_recipes",
    "load_config",
    "load_recipe",
    "load_site",
    "plan",
    "prepare",
    "rehearse",
    "report",
    "resolve",
    "save_config",
    "submit_job",
    "train",
    "tune",
]
