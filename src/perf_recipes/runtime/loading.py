"""Loading torch and Megatron-Core, which is most of the time to a small run's first step."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Imports make a million objects that all stay, and the garbage collector would walk them again and again."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.unfreeze()  # which puts them in the oldest generation, without a walk
        gc.enable()
