"""In a rehearsal process: Megatron-Bridge's `pretrain`, from start to end. Importing this module imports Bridge."""

import contextlib
from typing import Any
from unittest import mock

from comparison import bridge_config, bridge_run, facts
from comparison.cases import LOOP_KEYS, Case
from comparison.known import NO_FP8_RECIPE
from comparison.trace import Trace
from comparison.tracer import Built, Tracer, before_cuda
from perf_recipes.config import ConfigContainer
from perf_recipes.rehearsal.ledger import Ledger
from perf_recipes.runtime.backends.base import Backend


def trace(cfg: ConfigContainer, backend: Backend, ledger: Ledger, case: Case, adopted: list[str]) -> Trace:
    """A rehearsal's job. Bridge takes our values of the `adopted` keys, and the case's changes."""
    from megatron.bridge.training.config import runtime_config_update

    tracer, config = Tracer(cfg, backend.ranks, ledger, case.steps), bridge_config.recipe(case.recipe)
    for key in (key for key in adopted if key != NO_FP8_RECIPE):
        tracer.trace.replaced[key] = facts.text(case.cfg.get(key)), facts.text(bridge_config.get(config, key))
        bridge_config.assign(config, key, case.cfg.get(key))
    tracer.trace.facts |= {key: facts.text(bridge_config.get(config, key)) for key in LOOP_KEYS}
    bridge_config.change(config, case.changes)

    def update(config: Any) -> None:
        with before_cuda():
            runtime_config_update(config)
        if NO_FP8_RECIPE in adopted:  # which the update has just copied from the model's
            tracer.trace.replaced[NO_FP8_RECIPE] = "None", facts.text(config.optimizer.fp8_recipe)
            config.optimizer.fp8_recipe = None

    def describe(run: Any) -> None:
        tracer.trace.facts |= facts.of_run(run.model, run.optimizer, run.scheduler, tracer.environment)
        tracer.trace.facts |= facts.schedule_lengths(run.scheduler, config.train.global_batch_size)
        if config.dist.gtp_remat_nccl_ub:  # only the loops read it, and Bridge's keeps it in a section of its own
            tracer.trace.facts["model.gtp_remat_nccl_ub"] = facts.text(config.dist.gtp_remat_nccl_ub_collectives)

    def before_step(run: Any) -> None:
        if not case.steps:
            describe(run)
            raise Built

    with mock.patch.object(bridge_run.pretrain, "runtime_config_update", update), contextlib.suppress(Built):
        bridge_run.run(
            config,
            tracer.end_phase,
            on_train_start=lambda run: tracer.end_phase(),
            on_train_step_start=before_step,
            on_train_step_end=lambda run: run.state.train_state.step + 1 == case.steps and describe(run),
        )
    return tracer.finish()
