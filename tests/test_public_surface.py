"""A program written against one release keeps working in the next.

`make surface` rewrites the list. Its diff may add lines, or add to a line; it must take nothing away.
"""

from pathlib import Path

from support.surface import surface


def test_the_surface_is_the_pinned_one():
    pinned, found = set(Path(__file__).with_name("public_surface.txt").read_text().splitlines()), set(surface())
    assert {"gone": sorted(pinned - found), "new": sorted(found - pinned)} == {"gone": [], "new": []}
