"""Text for bash that gives back exactly what was put in."""

import os
import shlex
from collections.abc import Iterable

from perf_recipes.errors import ConfigError

_WIDTH = 100


def quote(text: str) -> str:
    """One word, on one printable line: sbatch refuses a carriage return, and YAML would fold a line break."""
    if "\0" in text:
        raise ConfigError(
            f"{text!r} contains a NUL character, which is not allowed on a command line. Remove that character."
        )
    if text.isprintable():
        return shlex.quote(text)
    escaped = (
        char if char.isprintable() and char not in "\\'" else "".join(f"\\x{byte:02x}" for byte in os.fsencode(char))
        for char in text
    )
    return f"$'{''.join(escaped)}'"


def wrapped(words: Iterable[str], indent: str = "  ") -> str:
    """Words that are already quoted, as one command over as many lines as it takes."""
    lines = [""]
    for word in words:
        if lines[-1] and len(lines[-1]) + len(word) >= _WIDTH:
            lines.append(word)
        else:
            lines[-1] += f" {word}" if lines[-1] else word
    return f" \\\n{indent}".join(lines)


def failing(message: str) -> str:
    """What follows `||` to end a script with a sentence."""
    return f"{{ echo {quote(f'error: {message}')} >&2; exit 2; }}"


def here_document(text: str, label: str) -> str:
    """What follows a command to give it `text`, which ends with a line break, as its input."""
    while label in text:
        label += "_"
    return f"<<'{label}'\n{text}{label}"
