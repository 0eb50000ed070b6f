"""The documents in text and JSON Lines files, plain or compressed, read as a stream."""

import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from perf_recipes.errors import ConfigError
from perf_recipes.files.opener import as_text, open_bytes

Format = Literal["jsonl", "text"]
Unit = Literal["line", "paragraph", "file"]
Lines = Iterator[tuple[int, str]]

_LONGEST = 16 << 20
"""Characters in a line or a document. A tokenizer takes each whole, and needs over 100 bytes for a character."""
_JSON_ENDINGS = {".jsonl", ".ndjson", ".json"}


class Documents:
    """Each document that is not blank, in order. A fault is a `ConfigError` that names its file and line.

    Attributes:
        bytes_read: Of the files as they lie on disk.
        blank: The JSON records that were left out because their text is blank.
    """

    def __init__(self, paths: list[Path], format: Format | None, text_key: str, unit: Unit) -> None:
        self._paths, self._format, self._text_key, self._unit = paths, format, text_key, unit
        self._finished_bytes, self.blank = 0, 0
        self._file: io.BufferedReader | None = None

    @property
    def bytes_read(self) -> int:
        return self._finished_bytes + (self._file.tell() if self._file and self._file.seekable() else 0)

    def __iter__(self) -> Iterator[str]:
        for path in self._paths:
            lines = self._lines(path)
            start: list[tuple[int, str]] = []
            for number, line in lines:
                start.append((number, line))
                if line.strip():
                    break
            lines = itertools.chain(start, lines)
            is_json = self._format == "jsonl" if self._format else bool(start) and _is_json(path, start[-1][1])
            yield from self._records(path, lines) if is_json else _passages(path, lines, self._unit)

    def _lines(self, path: Path) -> Lines:
        number = 0
        try:
            # Bad bytes are let through, to be found in their own line rather than somewhere in a buffer.
            with open_bytes(path) as self._file, as_text(self._file, "surrogateescape") as text:
                for number, line in enumerate(iter(lambda: text.readline(_LONGEST + 2), ""), 1):
                    if len(line) > _LONGEST + 1:
                        raise _too_long(path, number, "line")
                    if number == 1 and "\0" in line:
                        raise _bad(
                            path, 1, "found a NUL byte, so the file is probably binary or UTF-16. Use UTF-8 text"
                        )
                    if not _is_unicode(line):
                        raise _bad(path, number, "the line is not UTF-8 text. Convert the file, or remove the line")
                    yield number, line.removeprefix("\ufeff")  # Joined files have one at the start of each part.
                self._finished_bytes, self._file = self.bytes_read, None
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise _bad(path, number + 1, f"the file cannot be read ({cause}). Copy the file again") from None

    def _records(self, path: Path, lines: Lines) -> Iterator[str]:
        key = self._text_key
        for number, line in lines:
            if not line or line.isspace():
                continue
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                cause = (
                    f"{error.msg}, at character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
                )
                raise _bad(
                    path, number, f"the line is not JSON ({cause}). Each line must be one complete JSON object"
                ) from None
            if not isinstance(record, dict):
                raise _bad(path, number, f'the line is not a JSON object. Each line must be like {{"{key}": "..."}}')
            if key not in record:
                keys = ", ".join(map(repr, itertools.islice(record, 8))) or "none"
                raise _bad(
                    path,
                    number,
                    f"the record has no key {key!r} (it has {keys}). Select the text field with --text-key",
                )
            text = record[key]
            if not isinstance(text, str):
                raise _bad(path, number, f"{key!r} is {json.dumps(text)[:40]}, not a string. Fix or remove the record")
            if not _is_unicode(text):
                raise _bad(path, number, f"{key!r} contains an unpaired Unicode surrogate. Fix or remove the record")
            if text and not text.isspace():
                yield text
            else:
                self.blank += 1


def _is_json(path: Path, first_line: str) -> bool:
    """By any of the name's endings, or else by the first line, since shards often have no ending."""
    return bool(_JSON_ENDINGS & {ending.lower() for ending in path.suffixes} or re.match(r'\s*\{\s*"', first_line))


def _passages(path: Path, lines: Lines, unit: Unit) -> Iterator[str]:
    if unit == "line":
        return (line.removesuffix("\n") for _, line in lines if line.strip())
    if unit == "file":
        return filter(str.strip, [_joined(path, lines, unit)])
    runs = itertools.groupby(lines, lambda numbered: bool(numbered[1].strip()))
    return (_joined(path, run, unit).removesuffix("\n") for filled, run in runs if filled)


def _joined(path: Path, lines: Lines, unit: Unit) -> str:
    parts, length = [], 0
    for number, line in lines:
        parts.append(line)
        if (length := length + len(line)) > _LONGEST + 1:
            raise _too_long(path, number, unit)
    return "".join(parts)


def _too_long(path: Path, line: int, unit: str) -> ConfigError:
    return _bad(path, line, f"this {unit} has over {_LONGEST:,} characters. Split it into shorter documents")


def _is_unicode(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def _bad(path: Path, line: int, what: str) -> ConfigError:
    return ConfigError(f"{path}, line {line}: {what}.")
