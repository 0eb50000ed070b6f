"""Where a run starts: its newest whole checkpoint, pretrained weights, or nothing."""

import contextlib
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint.api import CheckpointException

from perf_recipes.config import load_config
from perf_recipes.errors import ConfigError, TrainingError
from perf_recipes.runtime.checkpoints import batch_change, compatibility, state, store
from perf_recipes.runtime.checkpoints.saver import root_cause
from perf_recipes.runtime.distributed import from_first_rank
from perf_recipes.runtime.run_log import RunLog
from perf_recipes.runtime.trainer import Trainer


def start(trainer: Trainer, run_folder: Path, log: RunLog) -> None:
    """Every rank calls it, on a new trainer."""
    cfg, own = trainer.cfg, store.root(trainer.cfg, run_folder)
    if dist.get_rank() == 0:
        store.discard_partial(own)
    if found := from_first_rank(lambda: compatibility.candidates(cfg, run_folder)):
        path, manifest = _newest_whole(found, own, log)
        log.event(f"Loading checkpoint from {path}")
        with _refusing_code(path):
            state.load(trainer, path, manifest)
        samples = batch_change.samples_read(path, manifest)
        # The config followed the newest checkpoint, which may have proved damaged.
        cfg.train.train_iters = batch_change.last_step(cfg, manifest.step, samples)
        trainer.continue_from(manifest.step, manifest.updates, samples)
        log.event(f"resumed after step {manifest.step} of {cfg.train.train_iters}")
        if changed := compatibility.differences(load_config(path / store.CONFIG).flat(aliases=False), cfg.flat()):
            log.event(f"changed since the checkpoint: {'; '.join(changed.values())}")
        if manifest.layout != state.layout(trainer):
            log.event(
                "the parallel layout differs from the checkpoint's, so dropout and forced routing draw new random "
                "numbers"
            )
    elif cfg.checkpoint.pretrained_checkpoint:
        if found := from_first_rank(lambda: compatibility.pretrained_candidates(cfg)):
            path, _ = _newest_whole(found[:1], own, log)
            with _refusing_code(path):
                state.load_weights(trainer, path)
            log.event(f"loaded the weights from {path}")
        else:
            from perf_recipes.runtime.hugging_face import load_pretrained

            for line in load_pretrained(cfg, trainer.model):
                log.event(line)
        if not cfg.ddp.use_megatron_fsdp:  # whose main weights were the ones loaded
            trainer.optimizer.reload_model_params()


@contextlib.contextmanager
def _refusing_code(path: Path) -> Iterator[None]:
    try:
        yield
    except (pickle.UnpicklingError, CheckpointException) as error:
        if isinstance(cause := root_cause(error), pickle.UnpicklingError):
            raise TrainingError(
                f"Part of {path} contains pickled objects that could run code, so the checkpoint was not loaded. Do "
                "not trust this checkpoint."
            ) from cause
        raise TrainingError(f"{path} could not be loaded: {type(cause).__name__}: {cause}") from cause


def _newest_whole(found: list[Path], own: Path, log: RunLog) -> tuple[Path, store.Manifest]:
    for index, path in enumerate(found):
        faults: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(faults, _fault(path))
        if unreadable := next((fault for fault in faults if isinstance(fault, ConfigError)), None):
            raise TrainingError(str(unreadable))
        if not any(faults):
            for damaged in found[:index] if dist.get_rank() == 0 and path.parent == own else ():
                log.event(f"renamed the damaged checkpoint {damaged} to {store.set_aside(damaged).name}")
            return path, store.read_manifest(path)
        log.event(f"warning: the checkpoint {path} is damaged: {next(filter(None, faults))}")
    raise TrainingError(
        f"Every checkpoint in {found[0].parent} is damaged (in the oldest, {next(filter(None, faults))}). Restore one "
        "from a backup, or move them elsewhere to restart training from step 0."
    )


def _fault(path: Path) -> str | ConfigError | None:
    try:
        store.verify(path, store.read_manifest(path), slice(dist.get_rank(), None, dist.get_world_size()))
    except store.DamagedError as error:
        return str(error)
    except ConfigError as error:
        return error
    return None
