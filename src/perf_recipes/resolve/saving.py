"""When a run saves, and which runs cannot."""

import os

from perf_recipes.config import GPUS, ConfigContainer
from perf_recipes.memory import STATE_SHARE, state_gib
from perf_recipes.resolve.conflicts import settle_conflicts
from perf_recipes.resolve.environment import derive_environment
from perf_recipes.resolve.features import follow_typed_features
from perf_recipes.resolve.pretrain import becomes_pretraining, interval
from perf_recipes.resolve.resolution import Resolution

_FSDP, _INTERVAL = "ddp.use_megatron_fsdp", "checkpoint.save_interval"
_SAVING = (_INTERVAL, "checkpoint.save", "train.exit_interval", "train.exit_duration_in_mins")
_LOADING = ("checkpoint.load", "checkpoint.pretrained_checkpoint")
_WITHOUT_FSDP = {_FSDP: False, "optimizer.use_distributed_optimizer": True}
_UNSAVABLE = (
    ("Megatron-FSDP 2", "ddp.megatron_fsdp_version", 1),
    ("Megatron-FSDP with the optimizer on the host", "optimizer.optimizer_cpu_offload", False),
)


def checkpoint_keys(cfg: ConfigContainer) -> list[str]:
    """The keys that make this run save or load."""
    return [key for key in (*_SAVING, *_LOADING) if cfg.get(key) is not None]


def unsavable(cfg: ConfigContainer) -> tuple[str, str, object] | None:
    """What keeps this run from having checkpoints: its name, its key, and the value that would allow them."""
    return next((one for one in _UNSAVABLE if cfg.get(_FSDP) and cfg.get(one[1]) != one[2]), None)


def resume_without_fsdp(resolution: Resolution, saved: ConfigContainer, why: str) -> None:
    """As the first release did in order to save: an inherited Megatron-FSDP goes off, if the model has room."""
    cfg = resolution.config
    if not cfg.get(_FSDP) or resolution.is_typed(_FSDP):
        return
    trial = cfg.copy()
    for key, value in _WITHOUT_FSDP.items():
        trial.set(key, value)
    if not cfg.target.gpu or state_gib(trial) <= STATE_SHARE * GPUS[cfg.target.gpu].memory_gib:
        for key, value in _WITHOUT_FSDP.items():
            resolution.adapt(key, value, why)
        for change in resolution.adapted:  # some were made for its sake
            if change.key.startswith(("ddp.", "comm_overlap.")):
                resolution.adapt(change.key, saved.get(change.key), why)
        follow_typed_features(resolution)
        settle_conflicts(resolution)
        derive_environment(resolution, os.environ)


def follow_saving(resolution: Resolution) -> None:
    """Choose an interval, where saving was asked for without one."""
    cfg = resolution.config
    if cfg.checkpoint.save_interval is not None:
        return
    if becomes_pretraining(resolution) and not unsavable(cfg):
        resolution.adapt(_INTERVAL, interval(cfg), "the default for pretraining")
    elif resolution.saving or any(cfg.get(key) is not None for key in _SAVING):
        resolution.adapt(_INTERVAL, cfg.train.train_iters, "with no interval, the run saves when it ends")
