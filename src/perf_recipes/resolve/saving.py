"""When a run saves, and what has to give way so that it can."""

from perf_recipes.config import GPUS, ConfigContainer
from perf_recipes.memory import STATE_SHARE, state_gib
from perf_recipes.resolve.pretrain import becomes_pretraining, interval
from perf_recipes.resolve.resolution import Resolution

_FSDP, _INTERVAL = "ddp.use_megatron_fsdp", "checkpoint.save_interval"
_SAVING = (_INTERVAL, "checkpoint.save", "train.exit_interval", "train.exit_duration_in_mins")
_LOADING = ("checkpoint.load", "checkpoint.pretrained_checkpoint")
_WITHOUT_FSDP = {_FSDP: False, "optimizer.use_distributed_optimizer": True}


def checkpoint_keys(cfg: ConfigContainer) -> list[str]:
    """The keys that make this run save or load."""
    return [key for key in (*_SAVING, *_LOADING) if cfg.get(key) is not None]


def leave_fsdp(resolution: Resolution) -> None:
    """Megatron-FSDP runs have no checkpoints, so an inherited one goes off if the model has room without it."""
    cfg = resolution.config
    by_default = becomes_pretraining(resolution) and not resolution.is_typed(_INTERVAL)
    wanted = checkpoint_keys(cfg) or resolution.saving or by_default
    if not (wanted and cfg.get(_FSDP)) or resolution.is_typed(_FSDP):
        return
    trial = cfg.copy()
    for key, value in _WITHOUT_FSDP.items():
        trial.set(key, value)
    if not cfg.target.gpu or state_gib(trial) <= STATE_SHARE * GPUS[cfg.target.gpu].memory_gib:
        for key, value in _WITHOUT_FSDP.items():
            resolution.adapt(key, value, "Megatron-FSDP runs cannot save or load checkpoints")


def follow_saving(resolution: Resolution) -> None:
    """Choose an interval, where saving was asked for without one."""
    cfg = resolution.config
    if cfg.checkpoint.save_interval is not None:
        return
    if becomes_pretraining(resolution) and not cfg.get(_FSDP):
        resolution.adapt(_INTERVAL, interval(cfg), "the default for pretraining")
    elif resolution.saving or any(cfg.get(key) is not None for key in _SAVING):
        resolution.adapt(_INTERVAL, cfg.train.train_iters, "with no interval, the run saves when it ends")
