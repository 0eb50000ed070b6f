"""What resolving changed, in words."""

import textwrap

from perf_recipes.config.values import show
from perf_recipes.resolve.resolution import Adaptation, Resolution

_WIDTH, _LONGEST_VALUE = 120, 32


def explain(resolution: Resolution) -> list[str]:
    """Lines that give each inherited value that changed, under its reason, and then the notes."""
    by_reason: dict[str, list[Adaptation]] = {}
    for change in resolution.adapted:
        by_reason.setdefault(change.why, []).append(change)
    lines = ["Changed from the recipe:"] if by_reason else []
    for why, changes in by_reason.items():
        lines += _wrap(f"  {why}: " + ", ".join(map(_describe, changes)))
    return lines + [line for note in resolution.notes for line in _wrap(note)]


def _describe(change: Adaptation) -> str:
    if change.old is None or isinstance(change.old, bool) or change.new is None:  # the old value would add nothing
        return f"{change.key}={_short(change.new)}"
    return f"{change.key}={_short(change.old)}->{_short(change.new)}"


def _short(value: object) -> str:
    text = show(value)
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 3]}..."


def _wrap(text: str) -> list[str]:
    return textwrap.wrap(text, _WIDTH, subsequent_indent="      ", break_long_words=False, break_on_hyphens=False)
