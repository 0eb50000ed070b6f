"""Laying text out for a terminal."""

import textwrap
from collections.abc import Iterator, Sequence

_WIDTH, _LEAST_ROOM = 120, 30


def wrap(lead: str, text: str) -> list[str]:
    """The text after `lead`, with its later lines under its first."""
    width, indent = max(_WIDTH, len(lead) + _LEAST_ROOM), " " * len(lead)
    lines = textwrap.wrap(text, width, initial_indent=lead, subsequent_indent=indent, break_on_hyphens=False)
    return lines or [lead.rstrip()]


def table(rows: Sequence[Sequence[str]], *, wrap_last: bool = False) -> Iterator[str]:
    """Columns that are aligned on the left."""
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)][:-1]
    for *cells, last in rows:
        lead = "".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True))
        yield from wrap(lead, last) if wrap_last else [(lead + last).rstrip()]
