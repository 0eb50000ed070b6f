"""A program written against one release keeps working in the next.

To make a Python name public, add its line by hand. `make surface` fills in its arguments or fields, and adds new flags,
keys, rules and recipes. The diff may add lines, or add to a line; it must take nothing away.
"""

from pathlib import Path

from support.surface import python_names, surface

import perf_recipes


def test_the_surface_is_the_pinned_one():
    pinned, found = set(Path(__file__).with_name("public_surface.txt").read_text().splitlines()), set(surface())
    assert {"gone": sorted(pinned - found), "new": sorted(found - pinned)} == {"gone": [], "new": []}


def test_all_that_the_package_itself_offers_is_pinned():
    assert {f"perf_recipes.{name}" for name in perf_recipes.__all__} <= set(python_names())
