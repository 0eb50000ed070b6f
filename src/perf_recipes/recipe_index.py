"""Where each recipe is defined, found in the source text so that a lookup imports only the module that it needs."""

import functools
import importlib
import re
from collections.abc import Callable
from pathlib import Path

from perf_recipes.config import GPUS
from perf_recipes.tuning import Recipe

_DEFINITION = re.compile(r"^def ([a-z]\w*_pretrain_\w+)_config\(", re.MULTILINE)


@functools.cache
def modules() -> dict[str, str]:
    """Each recipe's module, by its name without `_config`."""
    root = Path(__file__).parent
    return {
        name: ".".join(["perf_recipes", *path.relative_to(root).with_suffix("").parts])
        for gpu in GPUS
        for path in root.glob(f"*/{gpu}/*.py")
        for name in _DEFINITION.findall(path.read_text(encoding="utf-8"))
    }


def function(name: str) -> Recipe:
    """The recipe of this name, which is without `_config`."""
    found: Recipe = getattr(importlib.import_module(modules()[name]), f"{name}_config")
    return found


def exports(package: str) -> tuple[Callable[[str], Recipe], Callable[[], list[str]]]:
    """A `__getattr__` and a `__dir__` by which `package` offers the recipes beneath it."""

    def names() -> list[str]:
        return [f"{name}_config" for name, module in modules().items() if module.startswith(f"{package}.")]

    def find(name: str) -> Recipe:
        if not name.endswith("_config") or name not in names():
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return function(name.removesuffix("_config"))

    return find, names
