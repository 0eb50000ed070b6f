"""What a model takes from its source and its data, and hands on to its export: the context length and the tokenizer.

Each checkpoint has it in `lineage.json`, with a copy of the tokenizer's files unless those are on the Hub. The first
release wrote neither. No torch is needed.
"""

import contextlib
import itertools
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from perf_recipes.checks import Problem, tokenizers
from perf_recipes.config import ConfigContainer, load_config
from perf_recipes.data import hub
from perf_recipes.data.record import Vocabulary, local_vocabulary
from perf_recipes.errors import ConfigError
from perf_recipes.resolve.hf_model import revision_of
from perf_recipes.resolve.tokens import data_record
from perf_recipes.runtime.checkpoints import store
from perf_recipes.runtime.hugging_face.description import describe
from perf_recipes.runtime.hugging_face.tokenizer import SPECIAL_IDS, files_in, tokenizer_files

NAME, FORMAT_VERSION = "lineage.json", 1


@dataclass(frozen=True, slots=True)
class Tokenizer:
    """A model's tokenizer.

    Attributes:
        source: A Hub id, at `revision`, or a path.
        vocabulary: Known if the data or the weights came with it, and not if the run only names it.
        special_ids: The start, end and padding ids that its model's `config.json` or the data gave.
        files: The contents of its files, unless it is on the Hub.
    """

    source: str
    revision: str | None = None
    vocabulary: Vocabulary | None = None
    special_ids: dict[str, Any] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Lineage:
    """The first two are None where neither the source nor the data gives one.

    Attributes:
        began_without_fsdp: The run began in the first release, which turned Megatron-FSDP off in order to save.
    """

    context_length: int | None = None
    tokenizer: Tokenizer | None = None
    began_without_fsdp: bool = False

    def write(self, checkpoint: Path) -> None:
        fields = asdict(self)
        for name, content in fields["tokenizer"].pop("files").items() if self.tokenizer else ():
            (checkpoint / name).write_bytes(content)
        (checkpoint / NAME).write_text(json.dumps({"format_version": FORMAT_VERSION, **fields}, indent=1), "utf-8")


def of_checkpoint(path: Path) -> Lineage:
    """One that has no such file has what its config names."""
    try:
        fields = json.loads((path / NAME).read_bytes())
        if found := fields["tokenizer"]:
            vocabulary = found["vocabulary"] and Vocabulary(**found["vocabulary"])
            found = Tokenizer(
                found["source"], found["revision"], vocabulary, found["special_ids"], _read(files_in(path))
            )
        return Lineage(fields["context_length"], found, fields["began_without_fsdp"])
    except FileNotFoundError:
        cfg = load_config(path / store.CONFIG)
        source = _of_pretrained_model(cfg)
        return Lineage(source.context_length, _named(cfg) or source.tokenizer, not cfg.ddp.use_megatron_fsdp)
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        return Lineage()  # if it is damaged, its checksum says so


def parent_of(cfg: ConfigContainer, own: Path) -> Path | None:
    """The checkpoint that a run which saves to `own` takes its weights from, if it is one of ours."""
    named = (store.under(Path(path)) for path in (cfg.checkpoint.load, cfg.checkpoint.pretrained_checkpoint) if path)
    for path in itertools.chain(store.listed(own), *named):
        with contextlib.suppress(store.DamagedError):
            manifest = store.read_manifest(path)
            for name in manifest.files.keys() & {NAME, store.CONFIG}:
                store.verify_file(path, name, manifest)
            return path
    return None


def of_run(cfg: ConfigContainer, parent: Path | None) -> Lineage:
    """For a run that starts from the checkpoint `parent`, or else from what its config names. It needs no network."""
    source = of_checkpoint(parent) if parent else _of_pretrained_model(cfg)
    length, inherited = source.context_length, source.tokenizer
    if parent and not length:
        length = context_length(load_config(parent / store.CONFIG), None)
    if found := data_record(cfg):
        used = found[1].vocabulary
        if not (inherited and inherited.vocabulary and inherited.vocabulary.fingerprint == used.fingerprint):
            inherited = _tokenizer(used.tokenizer)
            if (now := local_vocabulary(used.tokenizer)) and now.fingerprint != used.fingerprint:
                inherited = Tokenizer(used.tokenizer)  # the path has another tokenizer by now
        ids = {"eos_token_id": found[1].eod_id} | inherited.special_ids
        inherited = replace(inherited, vocabulary=used, special_ids=ids)
    elif (named := _named(cfg)) and not (
        inherited and named.source in (_absolute(cfg.model.hf_model_id), inherited.source)
    ):
        inherited = named
    return Lineage(context_length(cfg, length), inherited, source.began_without_fsdp and not cfg.ddp.use_megatron_fsdp)


def context_length(cfg: ConfigContainer, inherited: int | None) -> int:
    """The exported model's."""
    if inherited and not cfg.model.max_position_embeddings:
        return max(inherited, cfg.model.seq_length)
    return int(describe(cfg)["max_position_embeddings"])


def problems(cfg: ConfigContainer, own: Path) -> Iterator[Problem]:
    """Whether prepared data suits the weights that the run starts from. It downloads a Hub model's tokenizer."""
    source = cfg.checkpoint.pretrained_checkpoint
    if not data_record(cfg) or not ((parent := parent_of(cfg, own)) or source):
        return
    resuming = parent is not None and (not source or parent not in store.under(Path(source)))
    if source and not parent:
        with contextlib.suppress(ConfigError):  # a model may have no tokenizer, and its other faults are found later
            tokenizer_files(source, revision_of(cfg, source))
    with contextlib.suppress(ConfigError):
        theirs = (of_checkpoint(parent) if parent else _of_pretrained_model(cfg)).tokenizer
        known = theirs.vocabulary if theirs else None
        yield from tokenizers.against_weights(cfg, str(parent or source), known, cfg.model.vocab_size, resuming)


def _of_pretrained_model(cfg: ConfigContainer) -> Lineage:
    source = cfg.checkpoint.pretrained_checkpoint
    if not source or not (folder := hub.at_hand(source, revision := revision_of(cfg, source))):
        return Lineage()
    if not (document := _model_config(folder)):
        return Lineage()
    length = document.get("max_position_embeddings")
    found = replace(_tokenizer(source, revision), vocabulary=local_vocabulary(folder, _absolute(source)))
    return Lineage(length if type(length) is int else None, found)


def _named(cfg: ConfigContainer) -> Tokenizer | None:
    source = cfg.tokenizer.tokenizer_model if cfg.tokenizer.tokenizer_type == "HuggingFaceTokenizer" else None
    return _tokenizer(source, revision_of(cfg, source)) if source else None


def _tokenizer(source: str, revision: str | None = None) -> Tokenizer:
    """As much of it as this machine has."""
    folder, files = hub.at_hand(source, revision), {}
    ids = {key: value for key, value in _model_config(folder).items() if key in SPECIAL_IDS and value is not None}
    if not hub.is_id(source):
        with contextlib.suppress(ConfigError, OSError):
            files = _read(tokenizer_files(source))
    return Tokenizer(_absolute(source) or source, revision, None, ids, files)


def _absolute(source: str | None) -> str | None:
    return source if not source or hub.is_id(source) else str(Path(source).expanduser().resolve())


def _model_config(folder: Path | None) -> dict[str, Any]:
    try:
        return hub.read_json(folder / "config.json") if folder else {}
    except ConfigError:
        return {}


def _read(files: dict[str, Path]) -> dict[str, bytes]:
    return {name: file.read_bytes() for name, file in files.items()}
