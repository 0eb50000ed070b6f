"""The lines of a file or of standard input, streamed."""

import contextlib
import io
import os
import re
import sys
from collections.abc import Iterator

from perf_recipes.errors import ConfigError
from perf_recipes.files.opener import as_text, open_bytes

Source = str | os.PathLike[str]
"""A path, or `-` for standard input."""

_BLOCK = 1 << 18
_ESCAPES = re.compile(r"\x1b(?:\[[0-?]{0,64}[ -/]?[@-~]|\][^\x07\x1b\n]{0,512}(?:\x07|\x1b\\)|\([A-Z])")
_NOT_TEXT = re.compile(r"[\x00-\x06\x0e-\x1a\x1c-\x1f]")


def source_name(source: Source) -> str:
    """What a message calls it."""
    return "standard input" if source == "-" else os.fspath(source)


def read_lines(source: Source, *, longest: int = 1 << 16) -> Iterator[str]:
    """Each line, without its ending, colour codes or NUL bytes. Memory does not grow with the input.

    Bytes that are not text become U+FFFD. A carriage return ends a line too, so each state of a progress bar is one.
    A line is cut to `longest` characters.

    Raises:
        ConfigError: The input is missing, unreadable, binary, or a damaged archive.
    """
    name = source_name(source)
    try:
        with (
            contextlib.nullcontext(sys.stdin.buffer) if source == "-" else open_bytes(source) as stream,
            as_text(stream, "replace") as text,
        ):
            yield from _split(text, name, longest)
    except OSError as error:
        fix = "Name a file, or - for a pipe" if error.errno else "Copy the file again"
        raise ConfigError(f"{name} cannot be read: {error.strerror or error}. {fix}.") from None


def _split(text: io.TextIOWrapper, name: str, longest: int) -> Iterator[str]:
    block, rest = text.read(_BLOCK), ""
    if len(_NOT_TEXT.findall(sample := block[:8192])) > max(len(sample) // 50, 2):
        raise ConfigError(f"{name} is not text. Unpack it if it is a zip or tar file, or save it as UTF-8.")
    while block:
        whole, ending, tail = block.rpartition("\n")
        if ending:
            lines = _clean(rest + whole).split("\n")
            yield from lines if max(map(len, lines)) <= longest else (line[:longest] for line in lines)
            rest = tail
        elif len(rest) < longest:
            rest += tail
        block = text.read(_BLOCK)
    if rest:
        yield _clean(rest)[:longest]


def _clean(text: str) -> str:
    if "\x1b" in text:
        text = _ESCAPES.sub("", text)
    text = text.replace("\xa0", " ")  # as a web page or a chat leaves spaces
    return text.replace("\0", "").replace("\ufeff", "")  # Files that were joined have a mark in the middle.
