"""Let Megatron-Core import emerging-optimizers 0.3, on either backend.

Beside Muon it imports SOAP, from `legacy_soap`. That module is still called `soap` in 0.3, and Megatron-Core takes the
failure to mean that the whole library is absent.
"""

import importlib
import sys

_WANTED, _PRESENT = "emerging_optimizers.legacy_soap", "emerging_optimizers.soap"


def import_muon() -> None:
    """Repeat that import with the module under both names. It lasts, since Muon's classes are defined by it."""
    package = importlib.import_module("megatron.core.optimizer")
    registry = importlib.import_module("megatron.core.optimizer.emerging_optimizers")
    if registry.HAVE_EMERGING_OPTIMIZERS:
        return
    sys.modules[_WANTED] = importlib.import_module(_PRESENT)
    try:
        importlib.reload(registry)
    finally:
        del sys.modules[_WANTED]
    for name in ("HAVE_EMERGING_OPTIMIZERS", "_EMERGING_OPTIMIZERS"):
        setattr(package, name, getattr(registry, name))
