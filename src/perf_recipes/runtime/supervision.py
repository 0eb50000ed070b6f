"""What surrounds the steps of a real run: resuming, logging, evaluation, saves, stops and faults."""

import contextlib
import math

import torch
import torch.distributed as dist

from perf_recipes.config import ConfigContainer
from perf_recipes.errors import RunStopped, TrainingError
from perf_recipes.runtime import distributed, peak_memory, transport
from perf_recipes.runtime.backends.base import Backend
from perf_recipes.runtime.callback_runner import CallbackRunner, declare
from perf_recipes.runtime.checkpoints import resume, store
from perf_recipes.runtime.checkpoints.saver import Saver, connect_writers
from perf_recipes.runtime.faults import overflows
from perf_recipes.runtime.faults.messages import name_ranks
from perf_recipes.runtime.faults.stops import Stops, expects_to_save
from perf_recipes.runtime.faults.stragglers import Stragglers
from perf_recipes.runtime.faults.watchdog import Watchdog, guarded
from perf_recipes.runtime.record import StepRecord
from perf_recipes.runtime.run_log import RunLog
from perf_recipes.runtime.trainer import Trainer, training
from perf_recipes.runtime.user_code import UserCode
from perf_recipes.runtime.watching import watching


def supervise(
    cfg: ConfigContainer, backend: Backend, stops: Stops, log: RunLog, user: UserCode | None = None
) -> tuple[list[StepRecord], bool]:
    """Train from wherever the run folder stands, or raise `RunStopped`. Also returns whether the run is finished."""
    user = user or UserCode()
    with distributed.joined(cfg, backend.ranks, backend.device), contextlib.ExitStack() as stack:
        declare(user.callbacks)
        watchdog = stack.enter_context(guarded(cfg, stops, log))  # where all ranks meet
        log.folder = distributed.from_first_rank(lambda: log.folder)  # a default name holds each rank's own time
        log.hosts(watchdog.hosts)
        if backend.device.type == "cuda" and len(set(watchdog.hosts)) > 1:
            log.network(transport.by_node(backend.ranks, backend.device))
        if backend.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(backend.device)  # the process may have done other work before
        writers = connect_writers(cfg) if expects_to_save(cfg) else None
        with training(cfg, backend, user) as trainer, overflows.reported(log.warning):
            resume.start(trainer, log.folder, log)
            if trainer.data.masks:
                log.event(f"documents end with token id {trainer.data.masks.eod_id}")
            log.begin_after(trainer.steps_done)
            saver = Saver(trainer, store.root(cfg, log.folder), log, writers)
            callbacks = CallbackRunner(user.callbacks, trainer, saver, store.root(cfg, log.folder))
            callbacks.train_start()
            records = [] if callbacks.stop_agreed() else _take_steps(trainer, saver, callbacks, stops, log, watchdog)
            callbacks.train_end()
        dist.barrier()  # the watchdog's store may be rank 0's, and ends with it
    if trainer.steps_done >= cfg.train.train_iters:
        return records, True
    cause = trainer.stop_reason.value if trainer.stop_reason else "a callback"
    words = f"stopped by {cause} after step {trainer.steps_done} of {cfg.train.train_iters}"
    if trainer.stop_reason:
        log.event(f"{words}, and saved. To resume, run the same command with --out {log.folder}")
        raise RunStopped(words)
    saved = records and cfg.checkpoint.save_interval
    log.event(f"{words}, and saved. To resume, train again with out={log.folder}" if saved else words)
    return records, False


def _take_steps(
    trainer: Trainer, saver: Saver, callbacks: CallbackRunner, stops: Stops, log: RunLog, watchdog: Watchdog
) -> list[StepRecord]:
    cfg, records = trainer.cfg, []
    stragglers = Stragglers(trainer.backend.device, trainer.groups.pp.rank(), watchdog.hosts)
    # Compiling and graph capture make the first steps as long as they like.
    warm_from = (
        trainer.steps_done + 1 + (cfg.model.cuda_graph_warmup_steps if cfg.model.cuda_graph_impl != "none" else 0)
    )
    with (
        contextlib.closing(stragglers),
        watching(cfg, trainer.backend.ranks, log.folder, trainer.steps_done, trainer) as watcher,
    ):
        watcher.before_step(trainer.steps_done + 1)
        for record in trainer.steps(stops):
            watchdog.progressed(strict=False)
            records.append(record)
            final = record.step == cfg.train.train_iters
            last = final or not record.finite or trainer.stop_reason is not None
            log.step(record, last=last)
            with trainer.off_the_clock():
                watcher.after_step(record)
                if not record.finite:
                    log.store(record, None, peak_memory.measure(trainer.backend.device))
                    saver.wait()
                    raise _not_finite(trainer, record, watchdog)
                callbacks.step_end(record)
                validation_loss = None
                if _due(cfg.train.eval_interval, record.step, final):
                    watcher.validation(record.step, validation_loss := trainer.evaluate())
                    callbacks.eval_end(validation_loss)
                if asked := callbacks.stop_agreed():
                    log.end_interval()
                due = last or asked or peak_memory.is_due(len(records))
                log.store(record, validation_loss, peak_memory.measure(trainer.backend.device) if due else None)
                saver.check()
                signalled = trainer.stop_reason is not None and not final
                if signalled or _due(cfg.checkpoint.save_interval, record.step, final or asked):
                    callbacks.save()
                    asked = callbacks.stop_agreed()
                if signalled or asked or final:
                    log.end_interval()
                    break
                if warning := stragglers.after_step():
                    log.event(f"warning: {warning}")
                watcher.before_step(record.step + 1)
            watchdog.progressed(strict=record.step >= warm_from)
    return records


def _due(interval: int | None, step: int, final: bool) -> bool:
    return interval is not None and (final or step % interval == 0)


def _not_finite(trainer: Trainer, record: StepRecord, watchdog: Watchdog) -> TrainingError:
    ranks = [] if math.isfinite(record.loss) else trainer.meter.ranks_not_finite()
    where = f", in the loss of {name_ranks(ranks, watchdog.hosts)}" if ranks else ""
    return TrainingError(
        f"The loss or gradient norm was not finite on step {record.step}{where}. That step was not saved. Lower "
        "optimizer.lr or lengthen scheduler.lr_warmup_iters; if it recurs on the same rank, suspect its hardware."
    )
