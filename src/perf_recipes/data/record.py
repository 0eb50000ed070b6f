"""`PREFIX.meta.json`, which says what tokenizer made a pair of token files, and how tokenizers are told apart."""

import contextlib
import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from perf_recipes.errors import ConfigError

ENDING, FORMAT_VERSION = ".meta.json", 1


@dataclass(frozen=True, slots=True)
class Vocabulary:
    """What a tokenizer's ids mean.

    Attributes:
        tokenizer: Its Hub id or path.
        size: The largest id, plus 1.
        fingerprint: A digest of the ordinary tokens and their ids. Special tokens are left out, since a base model
            and its chat model rename them.
    """

    tokenizer: str
    size: int
    fingerprint: str

    def __post_init__(self) -> None:
        if not (type(self.size) is int and self.size > 0 and type(self.tokenizer) is type(self.fingerprint) is str):
            raise TypeError("a field has the wrong type")

    def __str__(self) -> str:
        return f"{self.tokenizer} ({self.size:,} tokens)"


@dataclass(frozen=True, slots=True)
class Record:
    """The tokenizer of one pair of token files, and the token that ends each document."""

    vocabulary: Vocabulary
    eod_id: int


def parse_vocabulary(tokenizer: str, text: str | bytes) -> Vocabulary | None:
    """From the text of a `tokenizer.json`. None if it is not one."""
    try:
        document = json.loads(text)
        listed = document.get("model", {}).get("vocab", {})  # Unigram's is a list of tokens with their scores
        ordinary = (
            {i: t for t, i in listed.items()} if isinstance(listed, dict) else dict(enumerate(t for t, _ in listed))
        )
        added = {token["id"] for token in document.get("added_tokens", [])}
        pairs = sorted(pair for pair in ordinary.items() if pair[0] not in added)
        return Vocabulary(
            tokenizer, max([*ordinary, *added]) + 1, hashlib.sha256(json.dumps(pairs).encode()).hexdigest()
        )
    except (ValueError, TypeError, AttributeError, KeyError, RecursionError):
        return None


def local_vocabulary(path: str | Path, name: str | None = None) -> Vocabulary | None:
    """Of a `tokenizer.json` on this machine, or of the one in a directory. None if there is none to read."""
    file = Path(path).expanduser()
    try:
        file = file / "tokenizer.json" if file.is_dir() else file
        return parse_vocabulary(name or str(path), file.read_bytes()) if file.is_file() else None
    except OSError:
        return None


def to_text(record: Record, token_bytes: int) -> str:
    """`token_bytes` is the size of the `.bin`, which ties the record to it."""
    fields = {**asdict(record.vocabulary), "eod_id": record.eod_id, "token_bytes": token_bytes}
    return json.dumps({"format_version": FORMAT_VERSION, **fields}, indent=1) + "\n"


def read(prefix: str) -> Record | None:
    """None if there is none, or another tool has replaced the tokens since. Raises `ConfigError` if it is damaged."""
    path = Path(prefix + ENDING)
    try:
        fields: dict[str, Any] = json.loads(path.read_bytes())
        if fields["format_version"] > FORMAT_VERSION:
            raise ConfigError(
                f"{path} has format {fields['format_version']}, but this perf-recipes reads up to {FORMAT_VERSION}. "
                "Upgrade perf-recipes."
            )
        record = Record(Vocabulary(fields["tokenizer"], fields["size"], fields["fingerprint"]), int(fields["eod_id"]))
        return record if fields["token_bytes"] == Path(prefix + ".bin").stat().st_size else None
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise ConfigError(f"{path} cannot be read ({error.strerror}). Check its permissions.") from None
    except ConfigError:
        raise
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        raise ConfigError(
            f"{path} is damaged. Copy it again, or delete it and set --vocab_size to the tokenizer's size."
        ) from None


def records(prefixes: Iterable[str]) -> dict[str, Record]:
    """Those that can be read, by prefix, the largest vocabulary first. `check` reports the damaged ones."""
    found = {}
    for prefix in prefixes:
        with contextlib.suppress(ConfigError):
            if record := read(prefix):
                found[prefix] = record
    return dict(sorted(found.items(), key=lambda item: -item[1].vocabulary.size))
