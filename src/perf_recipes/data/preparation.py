"""From text to token files: read on one thread, tokenize on every core, and write in the order read."""

import os
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from perf_recipes.data import hub, record
from perf_recipes.data.documents import Documents, Format, Unit
from perf_recipes.data.index_file import typecode_for
from perf_recipes.errors import ConfigError

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

_BATCH_CHARACTERS_PER_CORE = 2**17
_DOCUMENT_COST = 64  # in characters: what the tokenizer holds for a document, however short
_BATCHES_AT_ONCE = 2  # so that the cores have work while one batch waits for its longest document


@dataclass(frozen=True, slots=True)
class Prepared:
    """What `prepare` wrote. `blank` counts the records that were left out for having no text."""

    prefix: str
    documents: int
    tokens: int
    blank: int
    vocab_size: int
    eod_id: int


def prepare(
    inputs: Sequence[str | os.PathLike[str]],
    out: str | os.PathLike[str],
    tokenizer: str,
    *,
    text_key: str = "text",
    format: Format | None = None,
    document: Unit = "line",
    eod_token: str | None = None,
    overwrite: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> Prepared:
    """Tokenize files into `out`.bin and `out`.idx, and record the tokenizer in `out`.meta.json.

    Bad input raises `ConfigError`, and leaves `out` as it was.

    Args:
        inputs: Text or JSON Lines files: plain, gzip or zstd.
        out: The path of the files, without their endings.
        tokenizer: A Hugging Face model's id, a folder or a tokenizer.json.
        text_key: The key of each JSON record's text.
        format: By default, each file's name and first line decide.
        document: What one document is in plain text.
        eod_token: The token that ends each document; by default the tokenizer's end of text.
        overwrite: Replace files that are there.
        progress: Called now and then with the bytes of input read and the tokens written.
    """
    from perf_recipes.data.tokenizer import load  # `check` imports this package, and needs neither.
    from perf_recipes.data.writer import writing

    paths, prefix = [Path(path) for path in inputs], os.fspath(out)
    prefix = prefix[:-4] if prefix.endswith((".bin", ".idx")) else prefix
    _check_paths(paths, prefix, overwrite)
    encoder, eod = load(tokenizer, eod_token)
    source = tokenizer if hub.is_id(tokenizer) else str(Path(tokenizer).expanduser().absolute())
    if not (vocabulary := record.parse_vocabulary(source, encoder.to_str())):
        raise ConfigError(f"--tokenizer {tokenizer} has no vocabulary. Give a trained tokenizer.")
    vocab_size = vocabulary.size
    typecode, texts = typecode_for(vocab_size), Documents(paths, format, text_key, document)
    # The tokenizer's template may add a start token, which stays, and an end token, which is not added again.
    ends_itself = encoder.encode("a").ids[-1:] == [eod] != encoder.encode("a", add_special_tokens=False).ids[-1:]
    documents = tokens = 0
    try:
        with writing(prefix, typecode, record.Record(vocabulary, eod)) as append:
            for encodings in _encoded(encoder, texts):
                ids, lengths = _packed(encodings, typecode, [] if ends_itself else [eod])
                append(ids, lengths)
                documents, tokens = documents + len(lengths), tokens + len(ids)
                if progress:
                    progress(texts.bytes_read, tokens)
            if not documents:
                raise ConfigError(f"There is no text in {', '.join(map(str, paths[:3]))}. Check the input files.")
    except OSError as error:
        raise ConfigError(
            f"Cannot write {prefix}.bin: {error.strerror}. Choose another --out, or free some disk space."
        ) from None
    return Prepared(prefix, documents, tokens, texts.blank, vocab_size, eod)


def _check_paths(paths: list[Path], prefix: str, overwrite: bool) -> None:
    """Before any work, so that the last of many files is not found missing hours in."""
    if not paths:
        raise ConfigError("There are no input files. Give at least one.")
    for path in paths:
        if not os.access(path, os.R_OK):
            raise ConfigError(f"{path} does not exist, or cannot be read. Check the path.")
        if path.is_dir():
            raise ConfigError(f"{path} is a directory. List its files, as in {path / '*.jsonl'}.")
    if prefix.endswith("/") or Path(prefix).name in ("", ".."):
        raise ConfigError(f"--out {prefix} is a directory. Add a name for the files, as in {Path(prefix) / 'corpus'}.")
    for file in (prefix + ".bin", prefix + ".idx", prefix + record.ENDING):
        if os.access(file, os.F_OK) and any(path.samefile(file) for path in paths):
            raise ConfigError(f"{file} is one of the inputs. Choose another --out.")
        if os.access(file, os.F_OK) and not overwrite and not file.endswith(record.ENDING):
            raise ConfigError(f"{file} exists. Choose another --out, or add --overwrite to replace it.")


def _encoded(encoder: "Tokenizer", texts: Iterable[str]) -> Iterator[list["Encoding"]]:
    """The library spreads a batch over the cores and lets go of the interpreter, which meanwhile reads and writes."""
    from concurrent.futures import Future, ThreadPoolExecutor

    pending: deque[Future[list[Encoding]]] = deque()
    with ThreadPoolExecutor(_BATCHES_AT_ONCE) as pool:
        for batch in _batches(texts):
            pending.append(pool.submit(encoder.encode_batch_fast, batch))
            if len(pending) > _BATCHES_AT_ONCE:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    batch: list[str] = []
    size = 0
    for text in texts:
        batch.append(text)
        size += len(text) + _DOCUMENT_COST
        if size >= cores * _BATCH_CHARACTERS_PER_CORE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _packed(encodings: list["Encoding"], typecode: str, ending: list[int]) -> tuple["array[int]", "array[int]"]:
    ids, lengths = array(typecode), array("i")
    for encoding in encodings:
        document = encoding.ids
        document += ending
        ids.fromlist(document)
        lengths.append(len(document))
    return ids, lengths
