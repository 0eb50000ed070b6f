"""What resolving changed, in words."""

import textwrap

from perf_recipes.config.values import show
from perf_recipes.resolve.resolution import Resolution

_WIDTH, _LONGEST_VALUE = 120, 40


def explain(resolution: Resolution) -> list[str]:
    """A line for each inherited value that changed, with its old and new value and the reason; then the notes."""
    changes = [f"  {one.key}: {_short(one.old)} -> {_short(one.new)} ({one.why})" for one in resolution.adapted]
    notes = [line for note in resolution.notes for line in _wrap(note)]
    return ["Changed from the recipe:"] * bool(changes) + changes + notes


def _short(value: object) -> str:
    text = show(value)
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 3]}..."


def _wrap(text: str) -> list[str]:
    return textwrap.wrap(text, _WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
