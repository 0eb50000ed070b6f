"""Text, however it was saved."""

import contextlib
import importlib
import io
import json
import lzma
import sys
import zlib
from collections.abc import Iterator
from typing import Any

_CODECS = {"gz": "gzip", "xz": "lzma", "zst": "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"}


@contextlib.contextmanager
def as_text(stream: Any, errors: str) -> Iterator[io.TextIOWrapper]:
    """A buffered stream of plain or compressed bytes, as UTF-8 or what its byte-order mark says. It is left open.

    A damaged archive raises `OSError`.
    """
    import filetype  # a job's container needs it no more than a recipe does

    faults: tuple[type[Exception], ...] = (EOFError, zlib.error, lzma.LZMAError)
    if module := _CODECS.get(kind := filetype.guess_extension(stream.peek(64)[:64])):
        codec = importlib.import_module(module)
        stream, faults = codec.open(stream), (*faults, getattr(codec, "ZstdError", OSError))
    try:
        marked = json.detect_encoding(stream.peek(4))  # these two names it gives only for a mark
        text = io.TextIOWrapper(stream, marked if marked in ("utf-16", "utf-32") else "utf-8-sig", errors=errors)
        try:
            yield text
        finally:
            text.detach()
    except faults as error:
        raise OSError(f"it is a damaged or truncated {kind.replace('gz', 'gzip')} file: {error}") from None
