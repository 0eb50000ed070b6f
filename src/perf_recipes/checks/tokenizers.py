"""Whether the data, the weights and the config agree on what token ids mean."""

import json
from collections.abc import Iterator
from pathlib import Path

from perf_recipes.checks.indexed import DATA_FILES, DATA_VOCABULARY
from perf_recipes.config import ConfigContainer
from perf_recipes.data import record
from perf_recipes.data.record import Vocabulary
from perf_recipes.errors import ConfigError
from perf_recipes.findings import Problem, setting
from perf_recipes.resolve.tokens import data_record

_PATHS, _SIZE, _NAMED = "dataset.paths", "model.vocab_size", "tokenizer.tokenizer_model"
_PRETRAINED = "checkpoint.pretrained_checkpoint"


def problems(cfg: ConfigContainer, running: bool) -> Iterator[Problem]:
    """A run compares the data with its weights later, once it knows which it starts from."""
    for prefix in cfg.dataset.paths:
        try:
            record.read(prefix)
        except ConfigError as error:
            yield DATA_FILES.problem((_PATHS,), str(error), is_warning=not running)
    if not (found := data_record(cfg)):
        return
    prefix, used = found[0], found[1].vocabulary
    blend = record.records(cfg.dataset.paths)
    if other := next((name for name, one in blend.items() if one.vocabulary.fingerprint != used.fingerprint), None):
        yield DATA_VOCABULARY.error(
            (_PATHS,),
            f"The blend mixes tokenizers: {prefix} was tokenized with {used}, and {other} with "
            f"{blend[other].vocabulary}. Prepare both with the same --tokenizer.",
        )
    named = record.local_vocabulary(cfg.get(_NAMED)) if cfg.get(_NAMED) else None
    if named and named.fingerprint != used.fingerprint:
        message = f"{prefix} was tokenized with {used}, and {setting(cfg, _NAMED)} is another tokenizer."
        yield DATA_VOCABULARY.error((_NAMED, _PATHS), f"{message} Leave out --tokenizer_type and --tokenizer_model.")
    if not (weights := cfg.get(_PRETRAINED)):
        if used.size > cfg.model.vocab_size:
            message = f"{prefix} was tokenized with {used}, more than {setting(cfg, _SIZE)}. Try {used.size}."
            yield DATA_VOCABULARY.warning((_SIZE, _PATHS), message, {_SIZE: used.size})
    elif not running and (rows := _rows(weights)):
        yield from against_weights(cfg, weights, record.local_vocabulary(weights), rows)


def against_weights(
    cfg: ConfigContainer, source: str, theirs: Vocabulary | None, rows: int, resuming: bool = False
) -> Iterator[Problem]:
    """Prepared data against the weights in `source`: their tokenizer if it is known, and their embedding's rows."""
    if not (found := data_record(cfg)):
        return
    prefix, used = found[0], found[1].vocabulary
    padding = max(rows // 50, 128)  # published embeddings have up to 1% more rows than their tokenizers have tokens
    if theirs and theirs.fingerprint != used.fingerprint:
        fault, fix = f"were trained with {theirs}", f"--tokenizer {theirs.tokenizer}"
    elif used.size > rows or not (theirs or resuming or used.size >= rows - padding):
        fault, fix = f"have a vocabulary of {rows:,}", "their tokenizer"
    else:
        return
    yield DATA_VOCABULARY.error(
        (_PATHS,) if resuming else (_PATHS, _PRETRAINED),
        f"{prefix} was tokenized with {used}, but the weights in {source} {fault}. Prepare the data again with {fix}.",
    )


def _rows(folder: str) -> int | None:
    """The vocabulary of a Hugging Face model on this machine."""
    try:
        return int(json.loads((Path(folder).expanduser() / "config.json").read_bytes())["vocab_size"])
    except (OSError, ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return None
