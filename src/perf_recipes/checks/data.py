"""The training data, and the benchmark settings that do not suit real data."""

import codecs
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from perf_recipes.checks import indexed, tokenizers
from perf_recipes.checks.indexed import DATA_FILES, DATA_SIZE, DATA_SOURCE, DATA_VOCABULARY
from perf_recipes.checks.unused import UNUSED_SETTING
from perf_recipes.config import ConfigContainer
from perf_recipes.data import splits
from perf_recipes.findings import Problem, Rule, setting

PRETRAIN_DATA = Rule("pretrain-data", "policy")
FORCED_BALANCE = Rule("forced-balance", "policy")

_PATHS = "dataset.paths"
_SPLIT = "dataset.split"
_BYTE_VALUES = 256
_SNIFFED_BYTES = 64 * 1024
_NOT_TEXT = "is not UTF-8 text (it may be compressed, binary or in another encoding)"


def problems(cfg: ConfigContainer, running: bool) -> Iterator[Problem]:
    """A file that is unusable here may be fine on the cluster, so it stops only a run."""
    dataset = cfg.dataset
    yield from _tokenizer(cfg)
    if splits.shares(dataset.split) is None:
        message = f"{setting(cfg, _SPLIT)} must be up to three shares (training, validation, test), the first above 0."
        yield DATA_SOURCE.error((_SPLIT,), f"{message} Try 99,1,0.", {_SPLIT: "99,1,0"})
    if dataset.weights is not None and dataset.kind != "indexed":
        message = (
            f"--data {dataset.kind} would ignore dataset.weights. Only indexed data is blended: use --data indexed."
        )
        yield DATA_SOURCE.error(("dataset.weights", "dataset.kind"), message)
    if dataset.kind == "mock":
        if cfg.target.mode == "pretrain" and not dataset.paths:
            message = "--mode pretrain on synthetic tokens learns nothing. Add --data indexed --dataset_paths PREFIX."
            yield PRETRAIN_DATA.warning(("target.mode", "dataset.kind"), message)
        if dataset.paths:
            yield DATA_SOURCE.error(
                (_PATHS, "dataset.kind"),
                "--data mock would ignore --dataset_paths. Use --data text, or --data indexed for token files.",
                {"dataset.kind": "text"},
            )
        return
    if not dataset.paths:
        yield DATA_SOURCE.error(
            (_PATHS, "dataset.kind"), f"--data {dataset.kind} needs files. Add --dataset_paths FILE."
        )
    if dataset.kind == "text":
        yield from _text(cfg, running)
    else:
        yield from indexed.problems(cfg, running)
        yield from tokenizers.problems(cfg, running)
    if cfg.model.num_moe_experts and cfg.model.moe_router_force_load_balancing:
        key = "model.moe_router_force_load_balancing"
        message = f"{key}=true routes tokens at random, so real data teaches the router nothing. Set it to false."
        yield FORCED_BALANCE.warning((key, "dataset.kind"), message, {key: False})


def _text(cfg: ConfigContainer, running: bool) -> Iterator[Problem]:
    dataset = cfg.dataset
    faults = {path: fault for path in dataset.paths if (fault := _fault(Path(path)))}
    for path, fault in faults.items():
        fix = "Give --dataset_paths a UTF-8 text file." if running else "The job will need UTF-8 text at that path."
        if path.endswith((".bin", ".idx")) or os.access(path + ".idx", os.F_OK):
            fix = "For token files, add --data indexed."
        yield DATA_FILES.problem((_PATHS,), f"The data file {path} {fault}. {fix}", is_warning=not running)
    if dataset.paths and not faults:
        size, length = sum(Path(path).stat().st_size for path in dataset.paths), cfg.model.seq_length
        if size <= length:
            message = f"The data has {size} bytes, and one sample of model.seq_length={length} needs {length + 1}."
            fix = "Add text, or shorten the sequence."
            yield DATA_SIZE.problem((_PATHS, "model.seq_length"), f"{message} {fix}", is_warning=not running)
        elif size <= 2 * length and cfg.train.eval_interval:
            message = f"The data has {size} bytes: one sample of model.seq_length={length}, and none for validation."
            fix = "Add text, or set train.eval_iters=0."
            yield DATA_SIZE.problem((_PATHS, "train.eval_interval"), f"{message} {fix}", is_warning=not running)
    if cfg.model.vocab_size < _BYTE_VALUES:
        message = f"model.vocab_size={cfg.model.vocab_size} is too small for text read as bytes. Try {_BYTE_VALUES}."
        yield DATA_VOCABULARY.error(("model.vocab_size", "dataset.kind"), message, {"model.vocab_size": _BYTE_VALUES})


def _tokenizer(cfg: ConfigContainer) -> Iterator[Problem]:
    kind, model = "tokenizer.tokenizer_type", "tokenizer.tokenizer_model"
    if cfg.get(kind) not in (None, "NullTokenizer") and not cfg.get(model):
        yield DATA_SOURCE.error((kind, model), f"{setting(cfg, kind)} needs a model. Add --tokenizer_model.")
    is_the_models = cfg.get(model) is not None and cfg.get(model) == cfg.model.hf_model_id  # which an export takes
    for key in (*(() if is_the_models else (kind, model)), "dataset.path_to_cache"):
        if cfg.dataset.kind != "indexed" and cfg.get(key) not in (None, "NullTokenizer"):
            message = (
                f"{setting(cfg, key)} has no effect with --data {cfg.dataset.kind}. For tokenized data, "
                "use --data indexed."
            )
            yield UNUSED_SETTING.warning((key, "dataset.kind"), message)


def _fault(path: Path) -> str | None:
    """Only the start of the file is read, which is enough to tell text from an archive or from UTF-16."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # Opening a pipe would block.
            return "is a directory" if path.is_dir() else "is not a regular file"
        with path.open("rb") as file:
            start = file.read(_SNIFFED_BYTES)
        codecs.getincrementaldecoder("utf-8")().decode(start)  # The last character may be cut in two.
    except FileNotFoundError:
        return "does not exist"
    except OSError as error:
        return f"cannot be read ({error.strerror})"
    except UnicodeDecodeError:
        return _NOT_TEXT
    if b"\0" in start:
        return _NOT_TEXT
    return None if start else "is empty"
