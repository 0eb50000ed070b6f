"""Writes a `.bin` and `.idx` pair and its record, which appear only when whole."""

import os
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from perf_recipes.data import record
from perf_recipes.data.index_file import HEADER, finish_index
from perf_recipes.errors import ConfigError
from perf_recipes.files.locks import try_lock

Append = Callable[["array[int]", "array[int]"], None]


@contextmanager
def writing(prefix: str, typecode: str, made_with: record.Record | None = None) -> Iterator[Append]:
    """Gives a function that takes some documents' tokens, end to end, and their lengths. Nothing is kept in memory."""
    final_bin, final_idx = Path(prefix + ".bin"), Path(prefix + ".idx")
    partial_bin, partial_idx = Path(prefix + ".bin.partial"), Path(prefix + ".idx.partial")
    final_record, partial_record = Path(prefix + record.ENDING), Path(prefix + record.ENDING + ".partial")
    final_bin.parent.mkdir(parents=True, exist_ok=True)
    with partial_idx.open("ab") as lock:
        with suppress(OSError):  # Some cluster file systems have no locks.
            if not try_lock(lock):
                raise ConfigError(f"Another process is writing {prefix}. Wait for it, or choose another --out.")
        try:
            with partial_bin.open("wb") as tokens_file, partial_idx.open("w+b") as index:

                def append(tokens: "array[int]", lengths: "array[int]") -> None:
                    tokens_file.write(tokens)
                    index.write(lengths)

                index.write(bytes(HEADER.size))
                yield append
                finish_index(index, typecode, (index.tell() - HEADER.size) // 4)
                for file in (tokens_file, index):
                    file.flush()
                    os.fsync(file.fileno())
            if made_with:
                with partial_record.open("w", encoding="utf-8") as text:
                    text.write(record.to_text(made_with, partial_bin.stat().st_size))
                    text.flush()
                    os.fsync(text.fileno())
            for old in (final_idx, final_record):  # At no moment may they describe the new tokens.
                old.unlink(missing_ok=True)
            partial_bin.replace(final_bin)
            if made_with:
                partial_record.replace(final_record)
            partial_idx.replace(final_idx)
        except BaseException:
            for partial in (partial_bin, partial_record, partial_idx):
                with suppress(OSError):
                    partial.unlink()
            raise
