"""Text, however it was saved."""

import contextlib
import io
import json
import os
from collections.abc import Iterator
from typing import Any

_DAMAGED = ("EOFError", "error", "IsalError", "LZMAError", "ZstdError")
"""What xopen's decompressors raise, whichever are installed."""


def open_bytes(path: str | os.PathLike[str]) -> io.BufferedReader:
    """Without its name, so that `as_text` goes by the contents: a browser unpacks `run.log.gz` and keeps the name."""
    file = io.FileIO(path)
    file.name = ""
    return io.BufferedReader(file)


@contextlib.contextmanager
def as_text(stream: Any, errors: str) -> Iterator[io.TextIOWrapper]:
    """A buffered stream of plain or compressed bytes, as UTF-8 or what its byte-order mark says. It is left open.

    A damaged archive raises `OSError`.
    """
    from xopen import xopen  # a job's container needs it no more than a recipe does

    try:
        plain: Any = xopen(stream, "rb", threads=0)
        marked = json.detect_encoding(plain.peek(4))  # these two names it gives only for a mark
        text = io.TextIOWrapper(plain, marked if marked in ("utf-16", "utf-32") else "utf-8-sig", errors=errors)
        try:
            yield text
        finally:
            text.detach()
    except Exception as error:
        if type(error).__name__ in _DAMAGED:
            raise OSError(f"it is a damaged or truncated archive: {error}") from None
        raise
