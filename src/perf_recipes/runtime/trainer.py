"""The training loop, from batch to optimizer."""

import contextlib
import gc
import math
import os
import time
from collections.abc import Iterator
from typing import Any

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func

from perf_recipes.config import ConfigContainer
from perf_recipes.config.batches import schedule_counts_samples
from perf_recipes.runtime import data, distributed, documents, timers
from perf_recipes.runtime.attention_logits import AttentionLogits
from perf_recipes.runtime.backends.base import Backend, TrainingParts
from perf_recipes.runtime.faults.stops import Reason, Stops
from perf_recipes.runtime.forward import ForwardStep, forward_step
from perf_recipes.runtime.losses import LossMeter, WeightedLossMeter, with_weighted_reports
from perf_recipes.runtime.megatron_config import check_passed_on, transformer_config
from perf_recipes.runtime.model import build_model
from perf_recipes.runtime.optimizer import build_optimizer, build_schedule
from perf_recipes.runtime.overlap import ParameterGather, connect_gradients
from perf_recipes.runtime.record import StepRecord
from perf_recipes.runtime.user_code import UserCode
from perf_recipes.runtime.weight_norm import weight_norm


class Trainer:
    """One rank's model, optimizer and data. Get one from `training`."""

    def __init__(
        self, cfg: ConfigContainer, config: Any, backend: Backend, groups: Any, user: UserCode | None = None
    ) -> None:
        user = user or UserCode()
        self.cfg, self.config, self.backend, self.groups = cfg, config, backend, groups
        backend.before_model(config, groups)
        self.model = build_model(cfg, self.config, backend, groups)
        self.optimizer = build_optimizer(cfg, backend, self.model)
        self.schedule = build_schedule(cfg, self.optimizer)
        self._counts_samples = schedule_counts_samples(cfg)
        connect_gradients(self.config, self.model, self.optimizer)
        self.gather = ParameterGather(self.config, self.model, self.optimizer)
        self.data = data.StepData(cfg, groups, backend.device, "train", user.datasets.get("train"))
        self._held_out = None
        if cfg.train.eval_interval:
            self._held_out = data.StepData(cfg, groups, backend.device, "valid", user.datasets.get("valid"))
        self.steps_done = self.updates_done = 0
        self.stop_reason: Reason | None = None
        """What the ranks agreed on in the last step."""
        self.duties = backend.step_duties(TrainingParts(self.config, groups, self.model, self.optimizer, self.gather))
        self._forward_backward = self.duties.forward_backward(get_forward_backward_func())
        self._update = self.duties.update(self.optimizer.step)
        self._forward_step, self.meter = self._step_and_meter(user.forward_step)
        tracked = config.qk_clip or config.log_max_attention_logit
        self._logits = AttentionLogits(self.model, self.optimizer, groups, backend.device) if tracked else None
        self._timers = timers.StepTimers(cfg, self.config, backend.device)
        self._microbatches: list[data.Batch] = []
        self._load_ahead()
        self._ended = time.perf_counter()

    def _step_and_meter(self, custom: ForwardStep | None) -> tuple[ForwardStep, LossMeter]:
        parts = (self.cfg, self.config, self.groups, self.backend.device)
        if not (custom or self.cfg.dataset.eod_mask_loss):
            return forward_step, LossMeter(*parts)
        for chunk in self.model if custom and self.cfg.dataset.reset_attention_mask else ():
            chunk.register_forward_pre_hook(documents.require_packing, with_kwargs=True)
        step = with_weighted_reports(custom or forward_step, per_token=self.config.calculate_per_token_loss)
        return step, WeightedLossMeter(*parts, custom=custom is not None)

    @property
    def samples_done(self) -> int:
        return self.data.batches.samples_after(self.steps_done)

    def continue_from(self, steps: int, updates: int, samples: int) -> None:
        """Move the schedule and the data to where a checkpoint's run stood."""
        self.steps_done, self.updates_done = steps, updates
        self.schedule.step(increment=samples if self._counts_samples else updates)
        self.data.continue_from(steps, samples)
        self._load_ahead()

    def steps(self, stops: Stops | None = None) -> Iterator[StepRecord]:
        """Train to the end, with a record after each step."""
        self._ended = time.perf_counter()
        while self.steps_done < self.cfg.train.train_iters:
            record = self.step(since=self._ended, stops=stops)
            self._ended += record.step_s
            yield record

    @contextlib.contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """For work between `steps` that is no part of the next one's time, as in Megatron's logs."""
        began = time.perf_counter()
        yield
        self._ended += time.perf_counter() - began

    def step(self, since: float | None = None, stops: Stops | None = None) -> StepRecord:
        """One optimizer step, timed from `since` on the performance counter, or from now."""
        began = time.perf_counter() if since is None else since
        self._microbatches = self._microbatches or self.data.load(self.steps_done + 1)
        batch = self.data.batches.size_after(self.samples_done)
        with self._timers.timing(timers.PASSES):
            reports = self._compute_gradients()
        vote = stops.wanted(self.steps_done + 1) if stops else None
        losses = self.meter.collect(reports, len(self._microbatches), vote)
        # Outside the schedule, so that under a full-iteration graph it comes after the replay.
        careful = self.cfg.rerun_state_machine.check_for_nan_in_loss or self.cfg.target.mode == "pretrain"
        with self._timers.timing(timers.OPTIMIZER):
            declined = careful and not losses.isfinite().all()
            updated, grad_norm, zeros = (False, None, None) if declined else self._update()
            statistics = self._statistics(updated, zeros)
        if updated:
            self.updates_done += 1
            self.schedule.step(increment=batch if self._counts_samples else 1)
            self.gather.switch_on()
            self.duties.after_update()
        self.steps_done += 1

        # A GPU is still busy with the step, so the host's chores here cost nothing.
        with self._timers.timing(timers.DATA):
            self._load_ahead()
        interval = self.cfg.train.manual_gc_interval
        if self.cfg.train.manual_gc and interval and self.steps_done % interval == 0:
            gc.collect()

        if not torch.is_tensor(grad_norm):
            grad_norm = torch.full_like(losses[:1], math.nan if grad_norm is None else grad_norm)
        norm, loss, *others = torch.cat([grad_norm.reshape(1).float(), losses]).tolist()  # the step's one host read
        votes = dict(zip(Reason, others[-len(Reason) :], strict=True))
        self.stop_reason = next((reason for reason in Reason if votes[reason] > 0), None)
        return StepRecord(
            step=self.steps_done,
            loss=loss,
            grad_norm=norm,
            step_s=time.perf_counter() - began,
            learning_rate=self.schedule.get_lr({}),
            other_losses=dict(zip(self.meter.other_names, others[: -len(Reason)], strict=True)),
            skipped=not updated,
            timers_s=self._timers.take(),
            statistics=statistics,
            global_batch_size=batch,
            consumed_samples=self.samples_done,
        )

    def _load_ahead(self) -> None:
        self._microbatches = self.data.load(self.steps_done + 1) if self.data.has(self.steps_done + 1) else []

    def _statistics(self, updated: bool, zeros: float | None) -> dict[str, float]:
        """Each is read on the host, so there is none unless the config asks. QK clipping goes with its logits."""
        found = {}
        if self.cfg.get("optimizer.log_num_zeros_in_grad"):
            found["num zeros"] = math.nan if zeros is None else float(zeros)
        if self.cfg.logger.log_params_norm:
            found["params norm"] = weight_norm(self.optimizer, self.backend.device)
        if self._logits:
            found["max attention logit"] = self._logits.settle(clip=self.config.qk_clip and updated)
        return found

    def evaluate(self) -> float:
        """The mean loss over `train.eval_iters` held-out batches, the same ones each time."""
        assert self._held_out is not None, "train.eval_interval is not set"
        for chunk in self.model:
            chunk.eval()
        with self.gather.completed(), torch.no_grad():
            batches = map(self._held_out.load, range(1, self.cfg.train.eval_iters + 1))
            reports = (self._run_schedule(batch, forward_only=True) for batch in batches)
            loss = self.meter.mean_loss(reports, self._held_out.num_microbatches)
        for chunk in self.model:
            chunk.train()
        self._timers.discard()
        return loss

    def _compute_gradients(self) -> Any:
        self.duties.before_step()
        if self._logits:
            self._logits.reset()
        for chunk in self.model:
            chunk.zero_grad_buffer()
        self.optimizer.zero_grad()
        self.duties.after_zeroing()
        return self._run_schedule(self._microbatches, forward_only=False)

    def _run_schedule(self, microbatches: list[data.Batch], *, forward_only: bool) -> Any:
        rows, length = self.cfg.train.micro_batch_size, self.cfg.model.seq_length
        if self.cfg.dataset.reset_attention_mask:
            rows, length = 1, rows * length
        return self._forward_backward(
            forward_step_func=self._forward_step,
            data_iterator=data.iterators(microbatches, len(self.model)),
            model=self.model,
            num_microbatches=len(microbatches),
            seq_length=length,
            micro_batch_size=rows,
            forward_only=forward_only,
        )


@contextlib.contextmanager
def _manual_gc(wanted: bool) -> Iterator[None]:
    """A collection on one rank stalls all of them, so ranks collect only together, on the steps the loop names."""
    if not (wanted and gc.isenabled()):
        yield
        return
    gc.disable()
    gc.collect()
    gc.freeze()  # torch and the model stay for the whole run; later collections need not walk them again
    try:
        yield
    finally:
        gc.unfreeze()
        gc.enable()


@contextlib.contextmanager
def _deterministic(wanted: bool) -> Iterator[None]:
    """Megatron-Core's setting covers its own kernels. Torch's have a switch of their own."""
    if not wanted or torch.are_deterministic_algorithms_enabled():
        yield
        return
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextlib.contextmanager
def _attention_choice_undone() -> Iterator[None]:
    """Megatron-Core exports each model's attention backend, and refuses a later model that wants another."""
    before = set(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before:
            if name.startswith(("NVTE_FLASH_ATTN", "NVTE_FUSED_ATTN", "NVTE_UNFUSED_ATTN")):
                del os.environ[name]


@contextlib.contextmanager
def training(cfg: ConfigContainer, backend: Backend, user: UserCode | None = None) -> Iterator[Trainer]:
    """Set up a resolved config for training on this rank, and leave the process as it was afterwards."""
    with backend.active(), _deterministic(cfg.get("model.deterministic_mode")), _attention_choice_undone():
        check_passed_on(cfg, **backend.model_settings())
        config = transformer_config(cfg, **backend.model_settings())  # its checks come before any collective
        with distributed.joined(cfg, backend.ranks, backend.device), distributed.parallel_groups(cfg, config) as groups:
            trainer = Trainer(cfg, config, backend, groups, user)
            with _manual_gc(cfg.train.manual_gc):
                yield trainer
            trainer.duties.after_last_step()
            trainer.gather.switch_off(gather_now=True)
            trainer.duties.close()
