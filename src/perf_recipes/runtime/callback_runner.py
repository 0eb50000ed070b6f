"""Calls a run's callbacks at the same points on every rank, and lets the ranks agree on what they ask."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist

from perf_recipes.errors import TrainingError
from perf_recipes.runtime.callbacks import CallbackContext
from perf_recipes.runtime.checkpoints import store
from perf_recipes.runtime.checkpoints.saver import Saver
from perf_recipes.runtime.record import StepRecord
from perf_recipes.runtime.trainer import Trainer

type _Step = tuple[int, StepRecord | None, float | None]
"""A step's number, record and validation loss."""

_DECLARED = "perf_recipes/callbacks"


def declare(callbacks: Sequence[object]) -> None:
    """Tell the other ranks, through the job's store. They must all meet before any builds its `CallbackRunner`."""
    if callbacks and dist.get_world_size() > 1:
        dist.distributed_c10d._get_default_store().add(_DECLARED, 1)


def _declared() -> bool:
    return dist.get_world_size() > 1 and dist.distributed_c10d._get_default_store().add(_DECLARED, 0) > 0


class CallbackRunner:
    """Every rank makes the same calls, though each may have other callbacks. If none has any, they cost nothing."""

    def __init__(self, callbacks: Sequence[object], trainer: Trainer, saver: Saver, checkpoints: Path) -> None:
        self._callbacks, self._trainer, self._saver, self._checkpoints = callbacks, trainer, saver, checkpoints
        self._config = trainer.cfg.copy()
        self._active = bool(callbacks) or _declared()
        self._now: _Step = (trainer.steps_done, None, None)
        self._saving: _Step | None = None
        self._saved: Path | None = None
        self._stop_asked = False

    def train_start(self) -> None:
        self._call("on_train_start", self._now)

    def step_end(self, record: StepRecord) -> None:
        self._now = (record.step, record, None)
        self._call("on_train_step_end", self._now)
        if self._saving and self._on_any_rank(store.path_for(self._checkpoints, self._saving[0]).exists()):
            self._finish_save()

    def eval_end(self, loss: float) -> None:
        self._now = (*self._now[:2], loss)
        self._call("on_eval_end", self._now)

    def save(self) -> None:
        """Save the current step. The save before it is announced first, since this one may delete it."""
        self._finish_save()
        self._saver.save()
        self._saving = self._now if self._active else None
        if not self._trainer.cfg.checkpoint.async_save:
            self._finish_save()

    def train_end(self) -> None:
        self._saver.wait()
        self._finish_save()
        if self._active:
            with self._trainer.gather.completed():
                self._call("on_train_end", self._now)

    def stop_agreed(self) -> bool:
        """Whether a callback on any rank has asked for a stop."""
        return self._active and self._on_any_rank(self._stop_asked)

    def _finish_save(self) -> None:
        if saving := self._saving:
            self._saver.wait()
            self._saving, self._saved = None, store.path_for(self._checkpoints, saving[0])
            self._call("on_checkpoint_save", saving)

    def _on_any_rank(self, here: bool) -> bool:
        if dist.get_world_size() == 1:
            return here
        count = torch.full((1,), float(here), device=self._trainer.backend.device)
        dist.all_reduce(count)
        return bool(count.item())

    def _ask_stop(self) -> None:
        self._stop_asked = True

    def _call(self, name: str, step: _Step) -> None:
        for callback in self._callbacks:
            if not (hook := getattr(callback, name, None)):
                continue
            context = CallbackContext(
                config=self._config,
                step=step[0],
                record=step[1],
                validation_loss=step[2],
                checkpoint_path=self._saved,
                model=self._trainer.model,
                rank=dist.get_rank(),
                _stop=self._ask_stop,
            )
            try:
                hook(context)
            except Exception as error:
                with contextlib.suppress(Exception):
                    self._saver.wait()  # the checkpoint that is being written is sound
                raise TrainingError(
                    f"The callback {type(callback).__name__}.{name} failed on rank {dist.get_rank()} after step "
                    f"{step[0]}: {type(error).__name__}: {error}"
                ) from error
