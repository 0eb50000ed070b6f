"""Where a value came from: the command line, the shell, a rule, or a line of a recipe."""

import sys
from pathlib import Path
from types import FrameType

from perf_recipes import catalog
from perf_recipes.config.container import ENV_PREFIX, canonical_key
from perf_recipes.config.edits import observer
from perf_recipes.config.values import show
from perf_recipes.resolve.environment import environment_rules
from perf_recipes.resolve.resolution import Resolution
from perf_recipes.resolve.stages import Subject, resolved

_PACKAGE = Path(__file__).parents[1]


def why(resolution: Subject, key: str, recipe: str | None = None) -> list[str]:
    """The history of a value, oldest first. `recipe` is what was loaded, if that was not a name in the catalogue."""
    resolution, home, history = resolved(resolution), canonical_key(key), []
    if home != key:
        history.append(f"{key} is another spelling of {home}")
    history.append(_inherited(resolution, home, recipe or resolution.original.target.recipe))
    history += [
        f"changed to {show(change.new)}: {change.why}" for change in resolution._adapted.values() if change.key == home
    ]
    if home in resolution.typed:
        history.append(f"set to {show(resolution.config.get(home))} by {resolution.typed[home]}")
    return history


def _inherited(resolution: Resolution, key: str, recipe: str | None) -> str:
    value = resolution.original.get(key)
    if key.startswith(ENV_PREFIX):
        if value is not None:
            return f"{show(value)} in the recipe"
        derived = environment_rules(resolution.original).get(key.removeprefix(ENV_PREFIX))
        return (
            "not set by the recipe"
            if derived is None
            else f"{derived}, derived from the recipe's GPU, layout and features"
        )
    if resolution.saved or recipe is None:
        return f"{show(value)} in {recipe or 'the config'}"
    callers = _last_assignment(recipe, key)
    return f"{show(value)}, set in {', called from '.join(callers)}" if callers else f"{show(value)}, the default"


def _last_assignment(recipe: str, key: str) -> list[str]:
    """Run the recipe again, watching its assignments. The result is the call stack of the last one to `key`."""
    callers: list[str] = []

    def watch(assigned: str) -> None:
        if assigned == key:
            callers[:] = _recipe_frames(sys._getframe(1))

    earlier = observer.set(watch)
    try:
        catalog.load_recipe(recipe)
    finally:
        observer.reset(earlier)
    return callers


def _recipe_frames(frame: FrameType | None) -> list[str]:
    found: list[str] = []
    while frame and frame.f_code.co_filename != catalog.__file__:
        path, name = Path(frame.f_code.co_filename), frame.f_code.co_name
        if path.parent != _PACKAGE / "config" and not (name == "build" and found):
            where = path.relative_to(_PACKAGE.parent) if path.is_relative_to(_PACKAGE) else path
            found.append(f"{name} ({where}:{frame.f_lineno})")
        frame = frame.f_back
    return found
