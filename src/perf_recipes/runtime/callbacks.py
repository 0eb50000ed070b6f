"""What a user's code is told as a run goes on. Hook names are Megatron-Bridge's."""

import difflib
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from perf_recipes.config import ConfigContainer
from perf_recipes.errors import ConfigError
from perf_recipes.runtime.record import StepRecord


@dataclass(frozen=True, slots=True, kw_only=True)
class CallbackContext:
    """The one argument of every hook.

    Attributes:
        config: A copy of the resolved config.
        step: Steps done, those before a resume included. In `on_checkpoint_save`, the checkpoint's step.
        record: That step's record; `None` until this launch has taken a step.
        validation_loss: That step's, once it has been evaluated.
        checkpoint_path: The checkpoint that this launch saved last, once it is whole.
        model: This rank's Megatron-Core chunks: one, or one for each virtual pipeline stage.
        rank: This process's rank in the job.
    """

    config: ConfigContainer = field(repr=False)
    step: int
    record: StepRecord | None
    validation_loss: float | None
    checkpoint_path: Path | None
    model: list[Any] = field(repr=False)
    rank: int
    _stop: Callable[[], None] = field(repr=False)

    def stop(self) -> None:
        """End the run on every rank before its next step, with a checkpoint if it saves any. One rank is enough."""
        self._stop()


class Callback:
    """Override any of these, or give `train` any object that has some of them. Every rank calls them at one point."""

    def on_train_start(self, context: CallbackContext) -> None:
        """Before this launch's first step, with any checkpoint loaded."""

    def on_train_step_end(self, context: CallbackContext) -> None:
        """After each optimizer step."""

    def on_eval_end(self, context: CallbackContext) -> None:
        """After each measurement of the validation loss."""

    def on_checkpoint_save(self, context: CallbackContext) -> None:
        """Once a checkpoint is whole, which under `checkpoint.async_save` may be some steps after it began."""

    def on_train_end(self, context: CallbackContext) -> None:
        """After the last step or a stop, and after the last save. A run that fails does not call it."""


HOOKS = tuple(name for name in vars(Callback) if name.startswith("on_"))


def checked_callbacks(callbacks: Sequence[object]) -> tuple[object, ...]:
    """Raises `ConfigError` for a hook that would never be called, or could not be."""
    if not isinstance(callbacks, Sequence) or isinstance(callbacks, str):
        raise ConfigError(
            f"callbacks is a {type(callbacks).__name__}, not a list. Pass callbacks=[...].", ["callbacks"]
        )
    for callback in callbacks:
        if fault := _fault(callback):
            raise ConfigError(fault, ["callbacks"])
    return tuple(callbacks)


def _fault(callback: object) -> str | None:
    if isinstance(callback, type):
        return f"The callback {callback.__name__} is a class. Pass an instance: {callback.__name__}()."
    owner, hooks = type(callback).__name__, f"The hooks are {', '.join(HOOKS)}."
    names = [name for name in dir(callback) if name in HOOKS or _is_method(callback, name)]
    if not names:
        return f"The callback {getattr(callback, '__name__', owner)} has no hook. Subclass Callback. {hooks}"
    for name in names:
        if name not in HOOKS:
            guess = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(name, HOOKS, 1))
            return f"{owner}.{name} is not a hook, so it would never be called.{guess} {hooks}"
        if not accepts(hook := getattr(callback, name), None) or inspect.iscoroutinefunction(hook):
            return f"{owner}.{name} cannot be called with one argument. Define it as def {name}(self, context)."
    return None


def _is_method(callback: object, name: str) -> bool:
    return name.startswith("on_") and callable(getattr(callback, name, None))


def accepts(function: Any, *args: object, **keywords: object) -> bool:
    """Whether it can be called with such arguments."""
    try:
        inspect.signature(function).bind(*args, **keywords)
    except TypeError:
        return False
    except ValueError:  # a built-in function may have no signature
        return True
    return True
