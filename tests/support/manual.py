"""The commands and the Python in the manual's code blocks."""

import re
import shlex
from typing import NamedTuple

from support.commands import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
_PROGRAMS = ("perf-recipes", "perf_recipes.cli", "scripts/performance/run_script.py")


class Command(NamedTuple):
    page: str
    words: tuple
    """After the program's name. Those of run_script.py begin with "run_script"."""
    output: str | None
    """What a `console` block shows under it."""


def python_blocks():
    return [(page.name, code) for page in PAGES for kind, code in _BLOCK.findall(page.read_text()) if kind == "python"]


def commands():
    found = []
    for page in PAGES:
        for kind, block in _BLOCK.findall(page.read_text()):
            if kind == "console":
                for line, output in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE):
                    found += [Command(page.name, words, output) for words in _ours(line)]
            elif kind in ("", "sh", "bash"):
                lines = block.replace("\\\n", " ").splitlines()
                found += [Command(page.name, words, None) for line in lines for words in _ours(line)]
    return found


def _ours(line):
    """The parts of a shell line that are this product's. One with an ellipsis is not a whole command."""
    if not any(program in line for program in _PROGRAMS):
        return
    parts = [[]]
    for word in shlex.split(line, comments=True):
        parts.append([]) if word in ("|", "&&", ">") else parts[-1].append(word)
    for words in parts:
        start = next((index for index, word in enumerate(words) if word in _PROGRAMS), None)
        if start is not None and "..." not in words:
            yield ("run_script",) * words[start].endswith(".py") + tuple(words[start + 1 :])
