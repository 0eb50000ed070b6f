"""Slurm's short form for lists of names, such as `gpu[01-04,07],login`."""

import itertools
import re
from collections.abc import Iterable

from perf_recipes.errors import ConfigError

MOST_NODES = 10_000


def expand(text: str) -> list[str]:
    """The names, in order."""
    names: list[str] = []
    for entry in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", text):
        pieces = re.split(r"\[([^\]]*)\]", entry.strip())
        choices = [_numbers(piece, text) if index % 2 else [piece] for index, piece in enumerate(pieces)]
        names += map("".join, itertools.islice(itertools.product(*choices), MOST_NODES + 1))
        if len(names) > MOST_NODES:
            raise ConfigError(f"{text[:80]!r} names over {MOST_NODES:,} nodes. Test the cluster in parts.")
    return names


def _numbers(ranges: str, text: str) -> list[str]:
    found: list[str] = []
    for part in ranges.split(","):
        if not (span := re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", part)) or int(span[2] or span[1]) < int(span[1]):
            raise ConfigError(f"{text[:80]!r} is not a list of nodes. Write it like gpu[01-04,07].")
        numbers = range(int(span[1]), int(span[2] or span[1]) + 1)[: MOST_NODES + 1]
        found += [str(number).zfill(len(span[1])) for number in numbers]
    return found


def compress(names: Iterable[str]) -> str:
    """What `expand` reads back, in the same order."""
    parts = []
    split = [re.fullmatch(r"(.*?)(\d{0,18})", name, re.DOTALL | re.ASCII) for name in names]
    for (stem, width), alike in itertools.groupby(filter(None, split), lambda found: (found[1], len(found[2]))):
        numbers = [found[2] for found in alike]
        if not width or len(numbers) == 1:
            parts += [stem + number for number in numbers]
            continue
        runs = itertools.groupby(enumerate(numbers), lambda pair: int(pair[1]) - pair[0])
        spans = [[number for _, number in run] for _, run in runs]
        parts.append(f"{stem}[{','.join('-'.join(dict.fromkeys([span[0], span[-1]])) for span in spans)}]")
    return ",".join(parts)
