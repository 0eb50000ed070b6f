"""The layout of Megatron's `.idx` files.

After the header come each document's length in tokens (int32), each one's byte offset in the `.bin` file (int64), and
the boundaries of groups of documents (int64), which pretraining does not use.
"""

import os
import struct
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

HEADER = struct.Struct("<9sQBQQ")
_MAGIC, _VERSION = b"MMIDIDX\0\0", 1
_TYPECODES = {1: "B", 2: "b", 3: "h", 4: "i", 5: "q", 8: "H"}
"""The `array` typecode of each of Megatron's integer type codes."""
_CHUNK = 1 << 16


class DamagedIndexError(Exception):
    """The files are not a whole indexed dataset. The message completes "The data at PREFIX ..."."""


@dataclass(frozen=True, slots=True)
class IndexedFiles:
    """A `.bin` and `.idx` pair. Every answer takes a few small reads, however large the files."""

    prefix: str
    typecode: str
    documents: int

    @classmethod
    def open(cls, prefix: str) -> "IndexedFiles":
        """Read the header, and hold both files' sizes to it."""
        index = Path(prefix + ".idx")
        with index.open("rb") as file:
            header = file.read(HEADER.size)
        if len(header) < HEADER.size or not header.startswith(_MAGIC):
            raise DamagedIndexError("has an .idx file that is not Megatron's index")
        _, version, code, documents, boundaries = HEADER.unpack(header)
        if version != _VERSION:
            raise DamagedIndexError(f"has format version {version}, and only version {_VERSION} can be read")
        if code not in _TYPECODES:
            raise DamagedIndexError("does not contain integer token IDs")
        if index.stat().st_size < HEADER.size + 12 * documents + 8 * boundaries:
            raise DamagedIndexError("has a truncated .idx file")
        files = cls(prefix, _TYPECODES[code], documents)
        size, described = Path(prefix + ".bin").stat().st_size, files._offset(documents)
        if size != described:
            raise DamagedIndexError(f"has a .bin file of {size:,} bytes, where its .idx file describes {described:,}")
        return files

    def tokens(self, documents: range) -> int:
        """How many tokens these documents hold."""
        return (self._offset(documents.stop) - self._offset(documents.start)) // self._itemsize

    def blocks(self, count: int, tokens: int) -> Iterator[bytes]:
        """At most `count` evenly spread blocks of `tokens` tokens: the whole `.bin` file, if it is no longer."""
        total = self.tokens(range(self.documents))
        count = min(count, -(-total // tokens))
        with Path(self.prefix + ".bin").open("rb") as file:
            for block in range(count):
                file.seek(max(total - tokens, 0) * block // max(count - 1, 1) * self._itemsize)
                yield file.read(tokens * self._itemsize)

    @property
    def _itemsize(self) -> int:
        return struct.calcsize(self.typecode)

    def _offset(self, document: int) -> int:
        """Where a document starts in the `.bin` file; one past the last gives the end."""
        if document == 0:
            return 0
        with Path(self.prefix + ".idx").open("rb") as file:
            length = os.pread(file.fileno(), 4, HEADER.size + 4 * (document - 1))
            start = os.pread(file.fileno(), 8, HEADER.size + 4 * self.documents + 8 * (document - 1))
        return int.from_bytes(start, "little") + int.from_bytes(length, "little") * self._itemsize


def typecode_for(vocab_size: int) -> str:
    """The narrower of the two types that Megatron writes, where it holds every id."""
    return "H" if vocab_size <= 2**16 else "i"


def finish_index(file: BinaryIO, typecode: str, documents: int) -> None:
    """Complete an index that holds room for the header and then the lengths, a chunk at a time."""
    itemsize, offset = struct.calcsize(typecode), 0
    for first in range(0, documents, _CHUNK):
        file.seek(HEADER.size + 4 * first)
        lengths = array("i", file.read(4 * min(_CHUNK, documents - first)))
        offsets = array("q", accumulate((length * itemsize for length in lengths), initial=offset))
        offset = offsets.pop()
        file.seek(0, os.SEEK_END)
        file.write(offsets)
    for first in range(0, documents + 1, _CHUNK):
        file.write(array("q", range(first, min(first + _CHUNK, documents + 1))))
    code = next(code for code, name in _TYPECODES.items() if name == typecode)
    file.seek(0)
    file.write(HEADER.pack(_MAGIC, _VERSION, code, documents, documents + 1))
