"""Steps that overflow a fixed token budget, which Megatron-Core repeats without it and reports only as information."""

import contextlib
import logging
from collections.abc import Callable, Iterator

_SOURCE = "megatron.core.transformer.moe.paged_stash"
_COSTLY = ("over budget", "buffer overflow", "spilled activations", "rerunning", "grew the receive capacity")


@contextlib.contextmanager
def reported(warn: Callable[[str], None]) -> Iterator[None]:
    """Pass on each of its lines that tells of lost time. They name the setting to raise."""
    logger = logging.getLogger(_SOURCE)

    def pass_on(record: logging.LogRecord) -> bool:
        if any(words in record.getMessage() for words in _COSTLY):
            warn(record.getMessage())
            return False
        return record.levelno >= shown

    level, shown = logger.level, logger.getEffectiveLevel()
    logger.setLevel(min(shown, logging.INFO))
    logger.addFilter(pass_on)
    try:
        yield
    finally:
        logger.removeFilter(pass_on)
        logger.setLevel(level)
