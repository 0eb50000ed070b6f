"""The exceptions that mark a user's mistake, so that commands can print a sentence where a bug keeps its traceback."""

from collections.abc import Iterable

from perf_recipes.credentials import masked


class ConfigError(ValueError):
    """Bad input. The message names the cause and a fix; `keys` holds the config keys or flags concerned."""

    def __init__(self, message: str, keys: Iterable[str] = ()) -> None:
        super().__init__(masked(message))
        self.keys = tuple(keys)


class UnknownKeyError(ConfigError, AttributeError):
    """A key that the config does not have. It is an `AttributeError` too, so `hasattr` works on sections."""


class TrainingError(RuntimeError):
    """A run that started and failed for a reason that a sentence explains."""


class RunStopped(Exception):
    """A run saved and ended before its last step, as a signal or a limit asked. The same command resumes it."""
