"""`plan`, `launch`, `report`, `resolve` and `describe` are each a module, and the main function in it.

So that `from perf_recipes import plan` serves both `plan(cfg)` and `plan.tune(cfg)`, calling the module calls that.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


class _CallableModule(ModuleType):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)


def calls(module: str, function: Callable[..., object]) -> None:
    """Make a call of `module` one of `function`."""
    vars(sys.modules[module])["__wrapped__"] = function
    sys.modules[module].__class__ = _CallableModule
