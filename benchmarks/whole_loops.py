"""Our loop and Megatron-Bridge's, each with its log and all else that a real run has, as `turns` takes them."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from comparison.cases import changes_from
from turns import AfterStep

from perf_recipes.config import ConfigContainer
from perf_recipes.resolve import resolve
from perf_recipes.runtime.backends.nvidia.backend import NvidiaBackend
from perf_recipes.runtime.backends.portable.backend import PortableBackend
from perf_recipes.runtime.faults.stops import Stops
from perf_recipes.runtime.ranks import Ranks
from perf_recipes.runtime.run_log import RunLog
from perf_recipes.runtime.supervision import supervise
from perf_recipes.runtime.trainer import Trainer


def ours(cfg: ConfigContainer, device: torch.device, after_step: AfterStep) -> None:
    take_steps = Trainer.steps

    def steps(trainer: Trainer, stops: Stops) -> Iterator[Any]:
        for record in take_steps(trainer, stops):
            yield record
            after_step(record.loss)

    backend = (NvidiaBackend if device.type == "cuda" else PortableBackend)(cfg, Ranks(), device)
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Trainer, "steps", steps):
        supervise(cfg, backend, Stops(cfg), RunLog(cfg, Ranks(), Path(folder), None, None))


def bridge(cfg: ConfigContainer, device: torch.device, after_step: AfterStep) -> None:
    """Its own recipe of that name, with the changes that `cfg` has from ours."""
    from comparison import bridge_config, bridge_run

    config, losses = bridge_config.recipe(cfg.target.recipe), []
    bridge_config.change(config, changes_from(resolve([cfg.target.recipe], environ={}).config, cfg))
    os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_RANK="0", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    bridge_run.run(
        config,
        lambda: after_step(float(losses.pop())),
        on_train_step_end=lambda run: losses.append(run.loss_dict["lm loss"]),
    )


def rehearsed_steps(cfg: ConfigContainer, backend: Any, ledger: Any, name: str) -> int:
    """A rehearsal's job: how many times one of the two reaches `after_step`."""
    from comparison.tracer import start_as_under_torchrun

    start_as_under_torchrun(cfg, backend.ranks)
    losses: list[float] = []
    {"ours": ours, "bridge": bridge}[name](cfg, backend.device, losses.append)
    return len(losses)
