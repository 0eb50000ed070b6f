"""What checks return, and the wording that they share."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from perf_recipes.config import ConfigContainer
from perf_recipes.config.values import show
from perf_recipes.errors import ConfigError


@dataclass(frozen=True, slots=True)
class Problem:
    """One thing that is wrong: the keys concerned, and a message that names the cause and a fix."""

    keys: tuple[str, ...]
    message: str
    is_warning: bool = False

    def as_json(self) -> dict[str, Any]:
        """The entry of `errors` or `warnings` in `--json` output."""
        return {"keys": list(self.keys), "message": self.message}


@dataclass(frozen=True, slots=True)
class Findings:
    """Errors stop a run; warnings do not."""

    errors: list[Problem]
    warnings: list[Problem]

    @property
    def ok(self) -> bool:
        """Whether there are no errors."""
        return not self.errors

    def raise_errors(self) -> None:
        """Raise the errors, if there are any, as one `ConfigError` with a line for each."""
        if self.errors:
            keys = [key for error in self.errors for key in error.keys]
            raise ConfigError("\n".join(error.message for error in self.errors), keys)


def setting(cfg: ConfigContainer, key: str) -> str:
    """A key and its value, as an override."""
    return f"{key}={show(cfg.get(key))}"


def nearest_multiples(value: int, unit: int) -> str:
    """The positive multiples of `unit` on either side of `value`: "96 or 104"."""
    below = value // unit * unit
    return f"{below} or {below + unit}" if below else str(unit)


def must_divide(cfg: ConfigContainer, key: str, by: str, value: int | None = None) -> Iterator[Problem]:
    """The problem, if `key` is not a multiple of the key `by`. `value` stands in for a `key` that is derived."""
    value, unit = value or cfg.get(key), cfg.get(by)
    if value and unit and value % unit:
        yield Problem(
            (key, by),
            f"{key}={value} is not a multiple of {by}={unit}. "
            f"Try {nearest_multiples(value, unit)}, or make {by} a divisor of {value}.",
        )
