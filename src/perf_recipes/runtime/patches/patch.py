"""The one mechanism by which this package changes Megatron-Core: a named, reversible attribute swap."""

import contextlib
import importlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

_ABSENT = object()


@dataclass(frozen=True, slots=True)
class Patch:
    """Replace one attribute of a module or class while training runs.

    Attributes:
        target: `"package.module:name"` or `"package.module:Class.name"`.
        replace: Takes the present value (`None` if there is none) and returns the new one.
        why: What goes wrong without it.
    """

    target: str
    replace: Callable[[Any], Any]
    why: str

    def locate(self) -> tuple[Any, str]:
        """The object that holds the attribute, and the attribute's name."""
        module, _, path = self.target.partition(":")
        *parents, name = path.split(".")
        owner: Any = importlib.import_module(module)
        for parent in parents:
            owner = getattr(owner, parent)
        return owner, name


@contextlib.contextmanager
def applied(patches: Iterable[Patch]) -> Iterator[None]:
    """Apply `patches` in order, and undo them all on the way out."""
    with contextlib.ExitStack() as undo:
        for patch in patches:
            owner, name = patch.locate()
            own = vars(owner).get(name, _ABSENT)  # an inherited attribute is restored by deleting ours
            setattr(owner, name, patch.replace(getattr(owner, name, None)))
            if own is _ABSENT:
                undo.callback(delattr, owner, name)
            else:
                undo.callback(setattr, owner, name, own)
        yield
