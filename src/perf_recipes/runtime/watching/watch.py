"""What the loop tells about its steps, and who listens."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from perf_recipes.checks import Problem
from perf_recipes.config import ConfigContainer
from perf_recipes.runtime import machine, run_folder
from perf_recipes.runtime.preflight import device_kind
from perf_recipes.runtime.ranks import Ranks
from perf_recipes.runtime.record import StepRecord
from perf_recipes.runtime.watching import dashboards, profilers

if TYPE_CHECKING:
    from perf_recipes.runtime.trainer import Trainer

_LIBRARIES = {
    "logger.tensorboard_dir": "tensorboard",
    "logger.wandb_project": "wandb",
    "logger.mlflow_experiment": "mlflow",
}


class Watch:
    """One rank's dashboards and profilers. Get one from `watching`."""

    def __init__(self, cfg: ConfigContainer, boards: list[dashboards.Dashboard], window: profilers.Window) -> None:
        self._cfg, self._boards, self._window = cfg, boards, window

    def before_step(self, step: int) -> None:
        """The step of this number, counted from 1, is about to begin."""
        self._window.before_step(step)

    def after_step(self, record: StepRecord) -> None:
        self._window.after_step(record.step)
        for board in self._boards:
            board(record.step, dashboards.scalars(self._cfg, record))

    def validation(self, step: int, loss: float) -> None:
        """The validation loss after a step that `after_step` has been told of."""
        for board in self._boards:
            board(step, {"lm loss validation": loss})


@contextlib.contextmanager
def watching(
    cfg: ConfigContainer, ranks: Ranks, folder: Path, steps_done: int, trainer: "Trainer | None" = None
) -> Iterator[Watch]:
    """Open what the config asks for. What the dashboards hold for steps after `steps_done` is replaced."""
    with contextlib.ExitStack() as stack:
        boards = []
        if ranks.is_first and cfg.logger.tensorboard_dir:
            boards.append(stack.enter_context(dashboards.tensorboard(folder / cfg.logger.tensorboard_dir, steps_done)))
        if ranks.is_first and cfg.logger.wandb_project:
            boards.append(stack.enter_context(dashboards.weights_and_biases(cfg, folder, steps_done)))
        if ranks.is_first and cfg.logger.mlflow_experiment:
            boards.append(stack.enter_context(dashboards.mlflow_run(cfg, folder, steps_done)))
        yield Watch(cfg, boards, stack.enter_context(profilers.profiling(cfg, ranks, folder, trainer)))


def watching_problems(cfg: ConfigContainer, ranks: Ranks, folder: Path) -> Iterator[Problem]:
    """What this machine lacks for the dashboards and profilers that the config asks for."""
    for key, library in _LIBRARIES.items():
        if cfg.get(key) and not machine.installed(library):
            yield Problem((key,), f"{key} needs {library}. Install this package with its [{library}] extra.")
    for key in ("logger.tensorboard_dir", "logger.wandb_save_dir"):
        if ranks.is_first and cfg.get(key) and (fault := run_folder.fault(folder / cfg.get(key))):
            yield Problem((key,), f"{key}={cfg.get(key)} cannot be written: {fault}. Choose another directory.")
    for key in ("profiling.use_nsys_profiler", "profiling.record_memory_history"):
        if cfg.get(key) and device_kind(cfg, ranks) == "cpu":
            yield Problem(
                (key,),
                f"{key} needs a CUDA GPU, and this run is on the CPU. Set it to false; "
                "profiling.use_pytorch_profiler works anywhere.",
            )
