"""Which checkpoints a run would start from, and whether its config can continue them. No torch is needed."""

import contextlib
import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from perf_recipes.checks import Problem
from perf_recipes.config import ConfigContainer, load_config
from perf_recipes.config.arithmetic import expert_tensor_parallel_size
from perf_recipes.config.optimizers import optimizer_name
from perf_recipes.config.storage import ADDED_KEYS
from perf_recipes.errors import ConfigError
from perf_recipes.model.spec import ModelSpec
from perf_recipes.resolve import Resolution
from perf_recipes.resolve.saving import resume_without_fsdp
from perf_recipes.resolve.shape import follow_vocabulary
from perf_recipes.runtime.checkpoints import batch_change, lineage, origin, store

_INTERLEAVED = ("model.moe_mlp_glu_interleave_size", "model.moe_shared_expert_glu_interleave_size")


def candidates(cfg: ConfigContainer, run_folder: Path) -> list[Path]:
    """Newest first: the run's own checkpoints or, until it has any, those under `checkpoint.load`."""
    own = store.listed(store.root(cfg, run_folder))
    return own or (store.under(Path(cfg.checkpoint.load)) if cfg.checkpoint.load else [])


def pretrained_candidates(cfg: ConfigContainer) -> list[Path]:
    """Empty unless `checkpoint.pretrained_checkpoint` names checkpoints of ours."""
    source = cfg.checkpoint.pretrained_checkpoint
    return store.under(Path(source)) if source else []


def _row_order(cfg: ConfigContainer) -> dict[str, Any]:
    """The fused expert MLP interleaves gate and up rows within each shard, and Megatron-Core stores them so."""
    order = {key: cfg.get(key) for key in _INTERLEAVED}
    return order | (
        {"model.expert_tensor_parallel_size": expert_tensor_parallel_size(cfg)} if any(order.values()) else {}
    )


def differences(saved: dict[str, Any], wanted: dict[str, Any]) -> dict[str, str]:
    """Each key that both have and that differs, with words for it."""
    return {
        key: f"{key} was {value} and is {wanted[key]}"
        for key, value in saved.items()
        if key in wanted and wanted[key] != value
    }


def problems(cfg: ConfigContainer, run_folder: Path) -> Iterator[Problem]:
    """Why the run could not start from the checkpoint that it would take."""
    resumable = candidates(cfg, run_folder)
    if cfg.checkpoint.load and not resumable and Path(cfg.checkpoint.load) != store.root(cfg, run_folder):
        message = (
            f"checkpoint.load={cfg.checkpoint.load} contains no checkpoint. Set it to the directory of the run that "
            "you want to resume."
        )
        yield Problem(("checkpoint.load",), message)
    try:
        found = _first_readable(resumable or pretrained_candidates(cfg)[:1])
    except ConfigError as error:
        yield Problem(("checkpoint.save",), str(error))
        return
    if found:
        yield from _mismatches(found[1], cfg, found[0], resuming=bool(resumable))
        if resumable:
            yield from origin.data_problems(cfg, found[0])


def following_checkpoint(resolution: Resolution, run_folder: Path) -> Resolution:
    """A run that resumes goes on as it began, though a default may have changed since. The argument is left alone."""
    try:
        resumable = candidates(resolution.config, run_folder)
        found = _first_readable(resumable or pretrained_candidates(resolution.config)[:1])
    except ConfigError:
        return resolution  # `problems` reports it
    if not found:
        return resolution
    resolution = copy.deepcopy(resolution)
    resolution.absorb_assignments()
    why = f"the value in the checkpoint being {'resumed' if resumable else 'loaded'}, {found[0]}"
    if resolution.config.dataset.kind == "indexed":  # whose tokenizer may have chosen it
        resolution.adapt("model.vocab_size", found[1].model.vocab_size, why)
    if resumable:
        if lineage.of_checkpoint(found[0]).began_without_fsdp:
            resume_without_fsdp(resolution, found[1], why)
        for key in (*ADDED_KEYS, *(key for key in _INTERLEAVED if resolution.config.get(key) is None)):
            resolution.adapt(key, found[1].get(key), why)
        batch_change.follow_batch(resolution, *found)
    follow_vocabulary(resolution)  # the tensor-parallel size may be another
    resolution.mark()
    return resolution


def _first_readable(paths: list[Path]) -> tuple[Path, ConfigContainer] | None:
    """The first checkpoint whose config is undamaged, and that config. The run names the others, and skips them."""
    for path in paths:
        with contextlib.suppress(store.DamagedError):
            store.verify_file(path, store.CONFIG, store.read_manifest(path))
            return path, load_config(path / store.CONFIG)
    return None


def _mismatches(saved: ConfigContainer, cfg: ConfigContainer, path: Path, *, resuming: bool) -> Iterator[Problem]:
    if changed := differences(ModelSpec(saved).architecture(), ModelSpec(cfg).architecture()):
        yield Problem(
            tuple(changed),
            f"The checkpoint {path} has a different model architecture: {'; '.join(changed.values())}. Restore the "
            "checkpoint's values, or start a new run with another --out.",
        )
    elif changed := differences(_row_order(saved), _row_order(cfg)):
        yield Problem(
            tuple(changed),
            f"The expert weights in {path} use a different row order: {'; '.join(changed.values())}. Restore the "
            "checkpoint's value, or convert the weights with `perf-recipes export` and --pretrained_checkpoint.",
        )
    if resuming and optimizer_name(saved) != optimizer_name(cfg):
        key = "optimizer.optimizer"
        yield Problem(
            (key,),
            f"The run in {path} cannot resume with {key}={cfg.get(key)}. Set {key}={saved.get(key)}, or start a "
            f"new run from its weights with --pretrained_checkpoint {path} and another --out.",
        )
