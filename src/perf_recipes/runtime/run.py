"""One rank of a run, from a resolved config to a finished run folder."""

import contextlib
import errno
import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from perf_recipes.checks import Findings
from perf_recipes.config import ConfigContainer, parameter_count
from perf_recipes.errors import ConfigError, TrainingError
from perf_recipes.resolve import Resolution
from perf_recipes.resolve.explain import explain
from perf_recipes.resolve.stages import Subject
from perf_recipes.results.timing import Point, measure, warm_up_steps
from perf_recipes.runtime import machine, run_folder, run_log
from perf_recipes.runtime.backends.nvidia import numa
from perf_recipes.runtime.checkpoints import compatibility, store
from perf_recipes.runtime.environment import exported, own_gpu_only, too_late
from perf_recipes.runtime.faults.error_file import DISK_FULL, record_error
from perf_recipes.runtime.faults.stops import listening
from perf_recipes.runtime.forward import ForwardStep
from perf_recipes.runtime.loading import collector_paused
from perf_recipes.runtime.preflight import check_run, device_kind, for_this_machine
from perf_recipes.runtime.ranks import Ranks
from perf_recipes.runtime.record import StepRecord
from perf_recipes.runtime.user_code import UserCode, following_dataset
from perf_recipes.runtime.watching import watching_problems

if TYPE_CHECKING:
    from perf_recipes.runtime.backends.base import Backend


def train(
    resolution: Subject,
    out: str | os.PathLike[str] | None = None,
    *,
    callbacks: Sequence[object] = (),
    forward_step: ForwardStep | None = None,
    dataset: Any = None,
) -> list[StepRecord]:
    """Check the config, then train as this process's rank of the job that torchrun or Slurm started, or alone.

    Args:
        resolution: A config, or anything else that `resolve` takes or returns. It is left alone.
        out: The run folder; by default a new one under `runs/`.
        callbacks: Instances of `Callback`, or any objects with some of its hooks. They are called in order.
        forward_step: Replaces the default, `(data_iterator, model) -> (output, loss_func)` as in Megatron-Core.
        dataset: Replaces the mock data. Indexed by a sample's number, it gives `model.seq_length + 1` token ids; one
            that has a length is cycled. For validation, pass `{"train": ..., "valid": ...}`.

    Returns:
        The steps that this call took, to the end or a callback's stop. A folder that holds a checkpoint is resumed.

    Raises:
        ConfigError: The config cannot run here. Torch has not been loaded, and nothing was written.
        TrainingError: The run failed; the message names the rank and the first error. A rank that is stuck in a
            collective cannot raise, so it prints that message and ends its process.
        RunStopped: A signal or a limit ended the run early, and it saved.
    """
    resolution = for_this_machine(resolution)
    folder = run_folder.default_folder(resolution.config) if out is None else Path(out)
    resolution = compatibility.following_checkpoint(resolution, folder)
    user = UserCode.checked(resolution.config, callbacks, forward_step, dataset)
    resolution = following_dataset(resolution, user)
    cfg, ranks = resolution.config, Ranks.from_environment()
    findings = check_here(resolution, ranks, folder)
    late = too_late(cfg)

    with contextlib.ExitStack() as stack:
        stack.enter_context(exported(cfg.env_vars))
        stack.enter_context(_failure_recorded())
        if ranks.is_first:
            stack.enter_context(locked_folders(cfg, folder))
        stops = stack.enter_context(listening(cfg, own_data=bool(user.datasets)))
        resuming = bool(store.listed(store.root(cfg, folder)))
        log = stack.enter_context(run_log.opened(cfg, ranks, folder, resuming=resuming))
        stack.enter_context(_without_known_noise(cfg))
        log.text(explain(resolution))
        for warning in findings.warnings:
            log.event(f"warning: {warning.message}")
        log.event(run_log.start_line(cfg))
        log.user_code(user.describe())
        for note in filter(None, [late, stack.enter_context(own_gpu_only(cfg, ranks))]):
            log.event(note)

        with collector_paused():
            backend = _start_backend(cfg, ranks, log)  # loads torch, which reads its environment as it does
            from perf_recipes.runtime.supervision import supervise

        log.event(f"{parameter_count(cfg):,} parameters; {backend.describe()}")
        if quantization := backend.quantization():
            log.quantization(quantization)
        records, finished = supervise(cfg, backend, stops, log, user)
        if finished:
            log.event(_closing_line(cfg, records))
    return records


def check_here(resolution: Resolution, ranks: Ranks, folder: Path) -> Findings:
    """Raise `ConfigError` for all that can be known before torch loads; the result holds the warnings."""
    cfg, findings = resolution.config, check_run(resolution, ranks, folder)
    Findings([*findings.errors, *watching_problems(cfg, ranks, folder)], findings.warnings).raise_errors()
    from_ours = compatibility.candidates(cfg, folder) or compatibility.pretrained_candidates(cfg)
    if cfg.checkpoint.pretrained_checkpoint and not from_ours and ranks.local_rank == 0:
        from perf_recipes.runtime.hugging_face import check_pretrained

        check_pretrained(cfg)
    return findings


@contextlib.contextmanager
def locked_folders(cfg: ConfigContainer, folder: Path) -> Iterator[None]:
    """Hold the run folder, and the checkpoints' if that is elsewhere. Raises `ConfigError` if another run does."""
    with contextlib.ExitStack() as locks:
        for path in dict.fromkeys([folder.resolve(), Path(cfg.checkpoint.save or folder).resolve()]):
            locks.enter_context(run_folder.locked(path))
        yield


@contextlib.contextmanager
def _failure_recorded() -> Iterator[None]:
    try:
        yield
    except TrainingError as error:
        record_error(error)
        raise
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise TrainingError(DISK_FULL) from error


def _start_backend(cfg: ConfigContainer, ranks: Ranks, log: run_log.RunLog) -> "Backend":
    import torch

    if device_kind(cfg, ranks) == "cpu":
        torch.set_num_threads(machine.threads_for_each(ranks.local_world_size))
        device = torch.device("cpu")
    elif torch.cuda.is_available():
        device = torch.device("cuda", ranks.local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)  # before any import opens a context on the first GPU
        gpu: Any = torch.cuda.get_device_properties(device)
        log.event(numa.bind(f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"))
    else:
        raise ConfigError(
            f"This machine has a GPU, but torch {torch.__version__} cannot use it. Install a CUDA build of torch that "
            "suits the driver, or export CUDA_VISIBLE_DEVICES= to train on the CPU."
        )
    if cfg.target.backend == "portable":
        from perf_recipes.runtime.backends.portable.backend import PortableBackend

        return PortableBackend(cfg, ranks, device)
    from perf_recipes.runtime.backends.nvidia.backend import NvidiaBackend

    return NvidiaBackend(cfg, ranks, device)


def _closing_line(cfg: ConfigContainer, records: list[StepRecord]) -> str:
    batch = records[-1].global_batch_size if records else 0
    points = [Point(record.step, 1, record.step_s) for record in records if record.global_batch_size == batch]
    if not (timing := measure([points] if points else [], warm_up_steps(cfg))):
        length = "train.train_samples" if cfg.train.train_samples else "--max_steps"
        return f"finished: the checkpoint has all {cfg.train.train_iters} steps. Raise {length} to train further"
    tokens_per_s = batch * cfg.model.seq_length / timing.step_s
    return (
        f"finished {len(records)} steps: loss {records[0].loss:.3f} -> {records[-1].loss:.3f}, "
        f"step time {timing.step_s:.3f} s, {tokens_per_s:,.0f} tokens/s"
    )


@contextlib.contextmanager
def _without_known_noise(cfg: ConfigContainer) -> Iterator[None]:
    """Hide what every rank would print at every start, and no user can act on. Other warnings still show."""
    known = [
        r"`torch\.distributed\.\w+` is deprecated",
        r"absl\.logging is not installed",
        "MimoModelConfig is experimental",
        "torch.distributed is disabled, unavailable or uninitialized",  # each rank reads a checkpoint by itself
    ]
    if cfg.target.backend == "portable":
        known += ["Transformer Engine and Apex are not installed", "Only transformer-engine>=", "Apex is not installed"]
        known += ["SequentialMLP is deprecated"]  # Muon's experts
    hidden = ("GPTModel IS DEPRECATED", "No CUDA runtime is found", "DSv4 hybrid mode is enabled")
    sources = (
        "megatron.core.models.gpt.gpt_model",
        "megatron.core.transformer.transformer_config",
        "torch.utils.cpp_extension",
    )
    loggers = [logging.getLogger(name) for name in sources]

    def shown(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith(hidden)

    with warnings.catch_warnings(), contextlib.ExitStack() as undo:
        for message in known:
            warnings.filterwarnings("ignore", message)
        if not logging.root.handlers:  # importing megatron.training would otherwise turn on every library's INFO lines
            logging.root.addHandler(handler := logging.StreamHandler())
            undo.callback(logging.root.removeHandler, handler)
        for logger in loggers:
            logger.addFilter(shown)
            undo.callback(logger.removeFilter, shown)
        yield
