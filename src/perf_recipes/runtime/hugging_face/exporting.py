"""`perf-recipes export`: from a checkpoint to a folder that Transformers loads."""

import contextlib
import functools
import json
import logging
import os
import shutil
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from perf_recipes.config import ConfigContainer, load_config
from perf_recipes.data.record import local_vocabulary
from perf_recipes.errors import ConfigError
from perf_recipes.results.folder import CONFIG
from perf_recipes.runtime import machine, run_folder
from perf_recipes.runtime.hugging_face.description import describe, differences
from perf_recipes.runtime.hugging_face.links import Link, links
from perf_recipes.runtime.hugging_face.tensor_files import INDEX, SINGLE
from perf_recipes.runtime.hugging_face.tokenizer import (
    SETTINGS,
    WHOLE,
    Files,
    completed_settings,
    files_in,
    special_ids,
    tokenizer_files,
)

if TYPE_CHECKING:
    from torch import Tensor

    from perf_recipes.runtime.checkpoints.lineage import Tokenizer

SHARD_BYTES = 4 * 10**9


@dataclass(frozen=True, slots=True)
class Exported:
    """What `export` wrote. `notes` are sentences on what was left out or may surprise."""

    checkpoint: Path
    folder: Path
    parameters: int
    files: list[str]
    notes: list[str]


def export(
    checkpoint: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    tokenizer: str | None = None,
    shard_bytes: int = SHARD_BYTES,
    progress: Callable[[int, int], None] | None = None,
) -> Exported:
    """Write a checkpoint's model in Hugging Face's format. The folder appears only once it is whole.

    Args:
        checkpoint: One checkpoint; or a run folder or a folder of checkpoints, for the newest.
        out: A folder that is empty or does not exist.
        tokenizer: A folder or Hub id whose tokenizer files to add; by default the data's or the source model's.
        shard_bytes: The size of a weights file, unless one tensor is larger. One file is in memory at a time.
        progress: Called with the number of tensors done, and the number in all.

    Raises:
        ConfigError: The model has no exact counterpart in Transformers, or a file cannot be read or written.
    """
    from perf_recipes.runtime.checkpoints import lineage
    from perf_recipes.runtime.checkpoints.store import find

    folder = Path(out).expanduser().resolve()
    _check_room(folder)
    source = find(Path(checkpoint).expanduser())
    cfg = load_config(source / CONFIG)
    document, notes = _exact_description(cfg), _notes(cfg)
    inherited = lineage.of_checkpoint(source)
    document["max_position_embeddings"] = lineage.context_length(cfg, inherited.context_length)
    extras, ids = _tokenizer(cfg, source, inherited.tokenizer, tokenizer, notes)
    if not (machine.installed("torch") and machine.installed("safetensors")):
        raise ConfigError("Exporting needs torch and safetensors. Install this package with its [train] extra.")
    with _staged(folder) as stage:
        dtype = "bfloat16" if cfg.mixed_precision.bf16 else "float32"
        _write_json(stage / "config.json", document | ids | {"dtype": dtype, "torch_dtype": dtype})
        for name, file in extras.items():
            shutil.copyfile(file, stage / name)
        if settings := completed_settings(extras, ids):
            (stage / SETTINGS).write_text(settings, encoding="utf-8")
        parameters = _write_weights(_tensors(source, links(cfg), progress), stage, shard_bytes)
    return Exported(source, folder, parameters, sorted(file.name for file in folder.iterdir()), notes)


def _check_room(folder: Path) -> None:
    if fault := run_folder.fault(folder) or run_folder.fault(folder.parent):
        raise ConfigError(f"{folder} cannot be written: {fault}. Choose another --out.", ["--out"])
    if folder.exists() and any(folder.iterdir()):
        raise ConfigError(
            f"{folder} is not empty, and export does not overwrite files. Choose another --out.", ["--out"]
        )


def _exact_description(cfg: ConfigContainer) -> dict[str, Any]:
    document = describe(cfg)
    if found := differences(cfg, document):
        raise ConfigError(
            f"Transformers' {document['architectures'][0]} would give different logits from this model, so it is not "
            f"exported: {'; '.join(found.values())}.",
            found,
        )
    return document


def _notes(cfg: ConfigContainer) -> list[str]:
    notes = []
    if cfg.model.mtp_num_layers:
        notes.append("The multi-token prediction layers are left out: Transformers' model has none.")
    if cfg.model.enable_mhc_connections and not cfg.model.mhc_norm_eps_inside_sqrt:
        notes.append(
            "The hyper-connections' norm added its epsilon after the square root, as the fused kernels do. "
            "Transformers adds it before, so its logits differ slightly."
        )
    if cfg.model.num_moe_experts and cfg.model.moe_router_force_load_balancing:
        notes.append(
            "The run used forced load balancing (random routing, for benchmarks), so its routers have learned nothing."
        )
    return notes


def _tokenizer(
    cfg: ConfigContainer, checkpoint: Path, own: "Tokenizer | None", chosen: str | None, notes: list[str]
) -> tuple[Files, dict[str, Any]]:
    """The files to add, and the special ids for `config.json`."""
    files = _chosen_files(chosen) if chosen else _own_files(checkpoint, own, notes)
    found = local_vocabulary(files[WHOLE], chosen) if WHOLE in files else None
    trained = own.vocabulary if own else None
    if found and trained and found.fingerprint != trained.fingerprint:
        if chosen:
            raise ConfigError(
                f"--tokenizer {found} has other tokens than {trained}, with which the model was trained. Leave out "
                "--tokenizer, or give a copy of that one.",
                ["--tokenizer"],
            )
        notes.append(f"The run's tokenizer, {trained}, has changed since, so it is not included. --tokenizer adds one.")
        files, found = {}, None
    if found and found.size > cfg.model.vocab_size:
        notes.append(
            f"The tokenizer has {found.size:,} tokens, but the model's vocabulary covers only the first "
            f"{cfg.model.vocab_size:,}."
        )
    ids, recorded = special_ids(files), own.special_ids if own else {}
    if chosen:  # whose own end token comes first: it may be a chat model's
        return files, ids | {name: value for name, value in recorded.items() if trained and ids.get(name) is None}
    return files, ids | recorded


def _chosen_files(chosen: str) -> Files:
    try:
        return tokenizer_files(chosen)
    except ConfigError as error:
        raise ConfigError(f"--tokenizer {chosen}: {error}", ["--tokenizer"]) from None


def _own_files(checkpoint: Path, own: "Tokenizer | None", notes: list[str]) -> Files:
    if not own:
        notes.append("The run names no Hugging Face tokenizer, so none is included. --tokenizer adds one.")
        return {}
    try:
        return files_in(checkpoint) or tokenizer_files(own.source, own.revision)
    except ConfigError as error:
        notes.append(f"The run's tokenizer, {own.source}, is not included: {error}")
        return {}


@contextlib.contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    """Renaming a folder fails if files have appeared at its new place meanwhile."""
    from safetensors import SafetensorError

    stage = folder.with_name(f".{folder.name}.{os.urandom(4).hex()}.partial")
    try:
        stage.mkdir(parents=True)
        yield stage
        for file in stage.iterdir():
            with file.open("rb") as written:
                os.fsync(written.fileno())
        stage.rename(folder)
    except (OSError, SafetensorError) as error:
        raise ConfigError(
            f"{folder} was not written: {error}. Free some disk space, or choose another --out."
        ) from None
    finally:
        shutil.rmtree(stage, ignore_errors=True)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Importing Megatron-Core warns of every GPU library that is absent, and an export needs none."""
    logger = logging.getLogger("torch.utils.cpp_extension")
    logger.disabled, before = True, logger.disabled
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.disabled = before


def _tensors(
    source: Path, by_name: dict[str, list[Link]], progress: Callable[[int, int], None] | None
) -> Iterator[tuple[str, "Tensor"]]:
    import torch

    with _quietly():
        from perf_recipes.runtime.hugging_face.stored import StoredWeights

    stored = StoredWeights(source)
    if odd := stored.weights ^ {link.weight for parts in by_name.values() for link in parts}:
        keys = ", ".join(sorted({weight.key for weight in odd}))
        raise ConfigError(f"{source} and Transformers' model do not have the same weights. Only one has {keys}.")
    read = functools.lru_cache(maxsize=1)(stored.read)  # tensors that share a weight follow each other
    for done, (name, parts) in enumerate(by_name.items(), 1):
        try:
            pieces = [read(link.weight)[torch.as_tensor(link.rows)] for link in parts]
        except Exception as error:  # torch has many classes for a file that is not as it wrote it
            cause = str(error).strip().partition("\n")[0]
            raise ConfigError(
                f"{source} is damaged at tensor {name} ({cause}). Export an earlier checkpoint."
            ) from None
        pieces = [piece + link.plus if link.plus else piece for piece, link in zip(pieces, parts, strict=True)]
        yield name, torch.stack([piece.t() for piece in pieces]) if parts[0].stacked else torch.cat(pieces)
        if progress:
            progress(done, len(by_name))


def _write_weights(tensors: Iterator[tuple[str, "Tensor"]], stage: Path, shard_bytes: int) -> int:
    """The result is the number of parameters."""
    from safetensors.torch import save_file

    contents: list[list[str]] = []
    shard: dict[str, Tensor] = {}

    def flush() -> None:
        save_file(shard, stage / str(len(contents)), metadata={"format": "pt"})
        contents.append([*shard])
        shard.clear()

    parameters = size = flushed = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes - flushed > shard_bytes:
            flush()
            flushed = size
        shard[name] = tensor
        parameters, size = parameters + tensor.numel(), size + tensor.nbytes
    flush()

    count = len(contents)
    places: dict[str, str] = {}
    for number, names in enumerate(contents):
        file = SINGLE if count == 1 else f"model-{number + 1:05d}-of-{count:05d}.safetensors"
        shutil.copymode(stage / "config.json", (stage / str(number)).rename(stage / file))  # safetensors writes 0600
        places |= dict.fromkeys(names, file)
    if count > 1:
        _write_json(stage / INDEX, {"metadata": {"total_size": size}, "weight_map": places})
    return parameters


def _write_json(path: Path, document: dict[str, Any]) -> None:
    path.write_text(json.dumps(document, indent=2, sort_keys=True) + "\n", encoding="utf-8")
