"""The lines in which perf-recipes, Megatron-LM and Megatron-Bridge report a rank's peak memory."""

import re

from perf_recipes.report.history import Memory

HINTS = ("peak memory after", "iterations) memory (")
_SIZE = r"\d{1,9}(?:\.\d{1,20})?"
_OURS = re.compile(
    rf"peak memory after step \d+: ({_SIZE}) GiB (?:resident|allocated, ({_SIZE}) GiB reserved), on rank (\d{{1,7}}) ",
    re.ASCII,
)
_MEGATRONS = re.compile(r"(?:\[Rank (\d{1,7})\] )?\(after \d+ iterations\) memory \((MB|GB)\)", re.ASCII)
_FIELD = re.compile(rf"\| (?:max |mem-max-)(allocated|reserved)(?:-gigabytes)?: ({_SIZE})", re.ASCII)
_GIB_IN = {"MB": 2**-10, "GB": 1e9 / 2**30}  # Megatron-LM's are binary, and Bridge's decimal


def memory_in(text: str) -> Memory | None:
    if found := _OURS.search(text):
        return Memory(float(found[1]), float(found[2]) if found[2] else None, int(found[3]), resident=not found[2])
    if found := _MEGATRONS.search(text):
        sizes = {name: float(size) * _GIB_IN[found[2]] for name, size in _FIELD.findall(text)}
        if "allocated" in sizes:
            return Memory(sizes["allocated"], sizes.get("reserved"), int(found[1]) if found[1] else None)
    return None
