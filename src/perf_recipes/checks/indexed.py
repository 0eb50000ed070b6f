"""Indexed data, as far as a few small reads of each file can tell."""

import math
from array import array
from collections.abc import Iterator
from pathlib import Path

from perf_recipes.config import ConfigContainer
from perf_recipes.config.batches import BatchSchedule
from perf_recipes.data import splits
from perf_recipes.data.index_file import DamagedIndexError, IndexedFiles
from perf_recipes.findings import Problem, Rule, setting

DATA_SOURCE = Rule("data-source", "policy")
DATA_FILES = Rule("data-files", "policy")
DATA_VOCABULARY = Rule("data-vocabulary", "policy")
DATA_SIZE = Rule("data-size", "policy")
DATA_REPEATS = Rule("data-repeats", "policy")

_PATHS, _WEIGHTS, _SPLIT = "dataset.paths", "dataset.weights", "dataset.split"
_BLOCKS, _BLOCK_TOKENS = 32, 2**14


def problems(cfg: ConfigContainer, running: bool) -> Iterator[Problem]:
    """Each pair of files by itself, and then the blend."""
    dataset, opened = cfg.dataset, []
    for prefix in dataset.paths:
        if prefix.endswith((".bin", ".idx")):
            message = f"--dataset_paths takes a prefix, without .bin or .idx. Give --dataset_paths {prefix[:-4]}."
            yield DATA_SOURCE.error((_PATHS,), message)
            continue
        if absent := [prefix + ending for ending in (".bin", ".idx") if not _is_file(prefix + ending)]:
            message = f"The job needs {' and '.join(absent)}, which this machine does not have. Check --dataset_paths."
        else:
            try:
                opened.append(IndexedFiles.open(prefix))
                continue
            except DamagedIndexError as fault:
                message = (
                    f"The data at {prefix} {fault}. Copy the files again, "
                    "or make them with `perf-recipes data prepare`."
                )
            except OSError as fault:
                message = f"The data at {prefix} cannot be read ({fault.strerror}). Check its permissions."
        yield DATA_FILES.problem((_PATHS,), message, is_warning=not running)
    for files in opened[:_BLOCKS]:
        yield from _vocabulary(cfg, files, max(_BLOCKS // len(opened), 1))
    too_small = [problem for files in opened for problem in _size(cfg, files, running)]
    yield from too_small
    weights = dataset.weights
    if weights is not None and (len(weights) != len(dataset.paths) or not all(weights)):
        message = f"{setting(cfg, _WEIGHTS)} needs a weight above 0 for each of the {len(dataset.paths)} paths."
        yield DATA_SOURCE.error((_WEIGHTS, _PATHS), f"{message} Write --dataset_paths 0.7 web 0.3 code.")
    elif opened and len(opened) == len(dataset.paths) and not too_small:
        yield from _repeats(cfg, opened)


def _is_file(path: str) -> bool:
    try:
        return Path(path).is_file()
    except OSError:
        return False


def _tokens(cfg: ConfigContainer, files: IndexedFiles, split: splits.Split) -> int:
    return files.tokens(splits.documents(cfg.dataset.split, split, files.documents))


def _vocabulary(cfg: ConfigContainer, files: IndexedFiles, blocks: int) -> Iterator[Problem]:
    largest = max((max(array(files.typecode, raw)) for raw in files.blocks(blocks, _BLOCK_TOKENS)), default=0)
    if largest >= cfg.model.vocab_size:
        yield DATA_VOCABULARY.error(
            ("model.vocab_size", _PATHS),
            f"The data at {files.prefix} contains token id {largest}, which is outside "
            f"{setting(cfg, 'model.vocab_size')}. Set --vocab_size to that of the tokenizer that made it.",
        )


def _size(cfg: ConfigContainer, files: IndexedFiles, running: bool) -> Iterator[Problem]:
    length, held_out = cfg.model.seq_length, (splits.shares(cfg.dataset.split) or (1, 0))[1]
    if (tokens := _tokens(cfg, files, "train")) <= length:
        use, fix = "training", "Add data, or shorten the sequence."
    elif cfg.train.eval_interval and held_out and (tokens := _tokens(cfg, files, "valid")) <= length:
        use, fix = "validation", "Hold out more, as with dataset.split=90,10, or set train.eval_iters=0."
    else:
        return
    yield DATA_SIZE.problem(
        (_PATHS, _SPLIT, "model.seq_length"),
        f"The data at {files.prefix} has {tokens:,} tokens for {use} under {setting(cfg, _SPLIT)}, and one sample of "
        f"model.seq_length={length} needs {length + 1}. {fix}",
        is_warning=not running,
    )


def _repeats(cfg: ConfigContainer, opened: list[IndexedFiles]) -> Iterator[Problem]:
    samples = [(_tokens(cfg, files, "train") - 1) // cfg.model.seq_length for files in opened]
    weights = cfg.dataset.weights or samples
    per_weight = BatchSchedule.of(cfg).samples_after(cfg.train.train_iters) / sum(weights)
    passes, prefix = max(
        (per_weight * weight / count, files.prefix)
        for weight, count, files in zip(weights, samples, opened, strict=True)
    )
    if round(passes, 6) > 1:
        message = f"The run reads the data at {prefix} {math.ceil(passes * 10) / 10:,} times over."
        yield DATA_REPEATS.warning((_PATHS, "train.train_iters"), f"{message} Add data, unless that is intended.")
