"""Which of a config's values its user assigned, and which it inherited from a recipe.

An assignment is the user's when their own code makes it. What this package's recipes, architectures and helpers assign
is inherited, so it can follow the user's values as it follows an override.
"""

import copy
import sys
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

_PASSING_ON = ("perf_recipes.config.container", "perf_recipes.config.section", __name__)
_for_callers: set[CodeType] = set()
observer: ContextVar[Callable[[str], None] | None] = ContextVar("observer", default=None)
"""Called with the key of each assignment."""


@dataclass(frozen=True, slots=True)
class Edit:
    """An assignment to one key.

    Attributes:
        was: The inherited value.
        follows: Why it changed, if it only came with another assignment, as a precision's details come with its name.
    """

    was: Any
    follows: str | None = None


class EditLog:
    """One config's edits. A list or mapping can change in place, so a copy of each inherited one is kept."""

    __slots__ = ("_collections", "_edits", "resolved")

    def __init__(self) -> None:
        self._edits: dict[str, Edit] = {}
        self._collections: dict[str, Any] = {}
        self.resolved = False
        """Whether the inherited values are those of a resolved config, whose defaults have been chosen."""

    def inherit(self, key: str, value: Any) -> None:
        """Take `value` as the recipe's own."""
        self._edits.pop(key, None)
        if isinstance(value, list | dict):
            self._collections[key] = copy.deepcopy(value)
        else:
            self._collections.pop(key, None)

    def edit(self, key: str, was: Any, follows: str | None = None) -> None:
        """Note that the user is replacing the value `was`."""
        was = self._edits[key].was if key in self._edits else self._collections.get(key, copy.deepcopy(was))
        self._edits[key] = Edit(was, follows)

    def inherit_variable(self, name: str, value: int | str | None) -> None:
        """As `inherit`, for one entry of `env_vars`."""
        self._collections["env_vars"] = self._collections["env_vars"] | {name: value}  # copies share the old one
        self._edits.pop(f"env_vars.{name}", None)

    def found(self, get: Callable[[str], Any], variables: Mapping[str, Any]) -> dict[str, Edit]:
        """Every edit, given the config's values."""
        kept = dict(self._collections)
        inherited = kept.pop("env_vars")
        kept |= {f"env_vars.{name}": inherited.get(name) for name in (*inherited, *variables)}
        changed = {key: Edit(was) for key, was in kept.items() if get(key) != was}
        return changed | self._edits | {key: edit for key, edit in changed.items() if key.startswith("env_vars.")}

    def __deepcopy__(self, memo: object) -> "EditLog":
        """The values are never changed in place, so copies share them."""
        log = EditLog()
        log._edits, log._collections, log.resolved = dict(self._edits), dict(self._collections), self.resolved
        return log


def for_its_caller[Function: Callable[..., Any]](function: Function) -> Function:
    """Mark a helper that only assigns its arguments, which are then its caller's assignments."""
    _for_callers.add(function.__code__)
    return function


def by_user() -> bool:
    """Whether the assignment that is being made comes from outside this package."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (frame.f_globals.get("__name__") in _PASSING_ON or frame.f_code in _for_callers):
        frame = frame.f_back
    return frame is None or not (frame.f_globals.get("__package__") or "").startswith("perf_recipes")
