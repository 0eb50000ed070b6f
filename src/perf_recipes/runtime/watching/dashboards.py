"""TensorBoard, Weights & Biases and MLflow, with Megatron's names for the curves."""

import contextlib
import json
import uuid
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from perf_recipes.config import ConfigContainer, flops_per_token
from perf_recipes.credentials import masked
from perf_recipes.errors import ConfigError
from perf_recipes.runtime.record import StepRecord

type Dashboard = Callable[[int, dict[str, float]], None]
"""Takes a step and its values by name."""

WANDB_RUN, MLFLOW_RUN, RUN_NOTE_VERSION = "wandb-run.json", "mlflow-run.json", 1


def scalars(cfg: ConfigContainer, record: StepRecord) -> dict[str, float]:
    """A step's point on each curve."""
    batch = record.global_batch_size or cfg.train.global_batch_size
    tokens_per_s = batch * cfg.model.seq_length / record.step_s
    return {
        "lm loss": record.loss,
        **record.other_losses,
        "grad-norm": record.grad_norm,
        **{name.replace(" ", "-"): value for name, value in record.statistics.items()},
        "learning-rate": record.learning_rate,
        "batch-size": batch,
        "iteration-time": record.step_s,
        "tokens-per-second": tokens_per_s,
        "throughput": flops_per_token(cfg) * tokens_per_s / (cfg.target.num_gpus * 1e12),
    }


@contextlib.contextmanager
def tensorboard(folder: Path, steps_done: int) -> Iterator[Dashboard]:
    """A new event file, which tells TensorBoard to drop what older ones hold for the steps to come."""
    from torch.utils.tensorboard import SummaryWriter

    writer: Any = SummaryWriter(str(folder), purge_step=steps_done + 1)

    def write(step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            writer.add_scalar(name, value, step)
        writer.flush()  # a step that a checkpoint holds is not repeated, so a kill must not lose it

    with writer:
        yield write


@contextlib.contextmanager
def weights_and_biases(cfg: ConfigContainer, folder: Path, steps_done: int) -> Iterator[Dashboard]:
    """The run folder remembers its W&B run, which a resumed run rewinds to `steps_done`."""
    import wandb

    known = _remembered(folder / WANDB_RUN) if steps_done else None
    try:
        run = _resume(cfg, folder, known, steps_done) if known else _start(cfg, folder, id=uuid.uuid4().hex[:12])
    except wandb.Error as error:
        raise ConfigError(
            f"Weights & Biases did not start: {str(error).strip().rstrip('.')}. Export WANDB_API_KEY, or "
            "WANDB_MODE=offline to upload later.",
            ["logger.wandb_project"],
        ) from None
    with run:
        if not known:
            _remember(folder / WANDB_RUN, run.id)
        yield lambda step, values: run.log(values, step=step)


@contextlib.contextmanager
def mlflow_run(cfg: ConfigContainer, folder: Path, steps_done: int) -> Iterator[Dashboard]:
    """The run folder remembers its MLflow run, which a resumed run continues. MLflow sends points in the background."""
    import mlflow

    logger, known = cfg.logger, _remembered(folder / MLFLOW_RUN) if steps_done else None
    try:
        if logger.mlflow_tracking_uri:
            mlflow.set_tracking_uri(logger.mlflow_tracking_uri)
        mlflow.set_experiment(logger.mlflow_experiment)
        name = logger.mlflow_run_name or folder.resolve().name
        run = mlflow.start_run(known, run_name=name, tags=logger.mlflow_tags)
    except mlflow.MlflowException as error:
        raise ConfigError(
            masked(f"MLflow did not start: {error.message.rstrip('.')}. Check logger.mlflow_tracking_uri."),
            ["logger.mlflow_experiment"],
        ) from None
    with run:
        if not known:  # MLflow refuses to change a run's parameters
            _remember(folder / MLFLOW_RUN, run.info.run_id)
            mlflow.log_params(_settings(cfg))

        def write(step: int, values: dict[str, float]) -> None:
            mlflow.log_metrics(values, step=step, synchronous=False)

        yield write
        mlflow.flush_async_logging()


def _settings(cfg: ConfigContainer) -> dict[str, Any]:
    """Without the environment, in which a key may stand."""
    return {key: masked(value) for key, value in cfg.flat(aliases=False).items() if not key.startswith("env_vars.")}


def _remember(path: Path, run_id: str) -> None:
    path.write_text(json.dumps({"format_version": RUN_NOTE_VERSION, "id": run_id}) + "\n", encoding="utf-8")


def _remembered(path: Path) -> str | None:
    try:
        note = json.loads(path.read_bytes())
        return str(note["id"]) if note["format_version"] == RUN_NOTE_VERSION else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _resume(cfg: ConfigContainer, folder: Path, run_id: str, steps_done: int) -> Any:
    import wandb

    try:
        return _start(cfg, folder, id=run_id, resume_from=f"{run_id}?_step={steps_done}")
    except wandb.Error:  # not every server can rewind
        run = _start(cfg, folder, id=run_id, resume="allow")
    warnings.warn(
        f"W&B could not rewind its run, so it keeps the points already logged after step {steps_done}.", stacklevel=1
    )
    return run


def _start(cfg: ConfigContainer, folder: Path, **which: Any) -> Any:
    import wandb

    logger, files = cfg.logger, folder / (cfg.logger.wandb_save_dir or "")
    files.mkdir(parents=True, exist_ok=True)
    return wandb.init(
        project=logger.wandb_project,
        entity=logger.wandb_entity,
        name=logger.wandb_exp_name or folder.resolve().name,
        dir=files,
        config=_settings(cfg),
        # A key may stand in the command line, a git remote's address or the console.
        settings=wandb.Settings(x_disable_meta=True, disable_git=True, console="off", save_code=False, quiet=True),
        allow_val_change=True,
        **which,
    )
