"""Rules, what they find, and the wording that they share."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from perf_recipes.config import ConfigContainer
from perf_recipes.config.values import show
from perf_recipes.errors import ConfigError

RULES: dict[str, "Rule"] = {}
"""Every rule that has been declared, by name. Importing `perf_recipes.checks` declares them all."""


@dataclass(frozen=True, slots=True)
class Rule:
    """Declared once, in the module that applies it.

    Attributes:
        name: It stays the same from release to release.
        kind: "impossible" if Megatron-Core, Transformer Engine or a dispatcher raises on the config, while building or
            in the first step. "policy" if it would be ignored, run wrongly or slowly, or fail only on the real
            hardware or at Megatron-LM's entry point.
        forceable: Whether `--force` goes past it. Not if the run would then report the wrong job, or not save.
    """

    name: str
    kind: Literal["impossible", "policy"]
    forceable: bool = True

    def __post_init__(self) -> None:
        if RULES.setdefault(self.name, self) != self:
            raise ValueError(f"Another rule is already named {self.name}.")

    def error(self, keys: tuple[str, ...], message: str, *proposals: dict[str, object]) -> "Problem":
        """A problem that stops the run."""
        return self.problem(keys, message, *proposals, is_warning=False)

    def warning(self, keys: tuple[str, ...], message: str, *proposals: dict[str, object]) -> "Problem":
        """A problem that does not."""
        return self.problem(keys, message, *proposals, is_warning=True)

    def problem(
        self, keys: tuple[str, ...], message: str, *proposals: dict[str, object], is_warning: bool
    ) -> "Problem":
        """Either of the two."""
        return Problem(keys, message, is_warning, self.name, proposals=proposals)


INPUT = Rule("input", "policy")
UNCHECKED = Rule("unchecked", "policy")


@dataclass(frozen=True, slots=True)
class Problem:
    """One thing that is wrong: the keys concerned, and a message that names the cause and a fix.

    Attributes:
        rule: A name that stays the same from release to release.
        fix: Words to add to the command line, which have been resolved and checked: with them this problem is gone,
            and no new one has come. Empty where the remedy is not an override.
        proposals: What a rule offers for `fix`, best first, each as values by key.
    """

    keys: tuple[str, ...]
    message: str
    is_warning: bool = False
    rule: str = INPUT.name
    fix: tuple[str, ...] = ()
    proposals: tuple[dict[str, object], ...] = field(default=(), repr=False, compare=False)

    @property
    def kind(self) -> str:
        """Either "impossible", if the libraries fail on it, or "policy", if the run would not be what was meant."""
        return RULES.get(self.rule, INPUT).kind

    def as_json(self) -> dict[str, Any]:
        """The entry of `errors` or `warnings` in `--json` output."""
        return {
            "keys": list(self.keys),
            "message": self.message,
            "rule": self.rule,
            "kind": self.kind,
            "fix": list(self.fix),
        }


@dataclass(frozen=True, slots=True)
class Findings:
    """Errors stop a run; warnings do not."""

    errors: list[Problem]
    warnings: list[Problem]

    @property
    def ok(self) -> bool:
        """Whether there are no errors."""
        return not self.errors

    @property
    def unchecked(self) -> list[str]:
        """The keys that only Megatron-Core can check, if it could not be asked."""
        return [key for problem in self.warnings if problem.rule == UNCHECKED.name for key in problem.keys]

    def raise_errors(self) -> None:
        """Raise the errors, if there are any, as one `ConfigError` with a line for each."""
        if self.errors:
            keys = [key for problem in self.errors for key in problem.keys]
            raise ConfigError("\n".join(problem.message for problem in self.errors), keys)


def findings_of(problems: Sequence[Problem]) -> Findings:
    """The errors apart from the warnings, each in their order."""
    return Findings(
        errors=[problem for problem in problems if not problem.is_warning],
        warnings=[problem for problem in problems if problem.is_warning],
    )


def setting(cfg: ConfigContainer, key: str) -> str:
    """A key and its value, as an override."""
    return f"{key}={show(cfg.get(key))}"


def nearest_multiples(value: int, unit: int) -> str:
    """The positive multiples of `unit` on either side of `value`: "96 or 104"."""
    below = value // unit * unit
    return f"{below} or {below + unit}" if below else str(unit)


def rounded(key: str, value: int, unit: int) -> list[dict[str, object]]:
    """Those multiples, as proposals for `key`."""
    below = value // unit * unit
    return [{key: multiple} for multiple in (below, below + unit) if multiple]


def must_divide(cfg: ConfigContainer, rule: Rule, key: str, by: str, value: int | None = None) -> Iterator[Problem]:
    """The problem, if `key` is not a multiple of the key `by`. `value` stands in for a `key` that is derived."""
    value, unit = value or cfg.get(key), cfg.get(by)
    if value and unit and value % unit:
        yield rule.error(
            (key, by),
            f"{key}={value} is not a multiple of {by}={unit}. "
            f"Try {nearest_multiples(value, unit)}, or make {by} a divisor of {value}.",
            *rounded(key, value, unit),
            {by: math.gcd(value, unit)},
        )
