"""What follows when a run resumes with another global batch. No torch is needed."""

from pathlib import Path

from perf_recipes.config import ConfigContainer, load_config
from perf_recipes.config.batches import SCHEDULE_LENGTHS, BatchSchedule
from perf_recipes.errors import ConfigError
from perf_recipes.resolve import Resolution
from perf_recipes.runtime.checkpoints import store

_BATCH, _STEPS = "train.global_batch_size", "train.train_iters"


def samples_read(path: Path, manifest: store.Manifest) -> int:
    """The position in the data."""
    if manifest.samples is not None:
        return manifest.samples
    return manifest.step * load_config(path / store.CONFIG).train.global_batch_size


def last_step(cfg: ConfigContainer, steps: int, samples: int) -> int:
    """Of a run that has read `samples` in `steps`."""
    limit = cfg.train.train_samples
    return cfg.train.train_iters if limit is None else BatchSchedule.of(cfg).resumed(steps, samples).steps_within(limit)


def follow_batch(resolution: Resolution, path: Path, saved: ConfigContainer) -> None:
    """The batch changes only when asked to. What was counted in batches then keeps its number of samples."""
    cfg, manifest = resolution.config, store.read_manifest(path)
    before, now = saved.train, cfg.train
    scaled = before.global_batch_size * cfg.target.num_gpus == now.global_batch_size * saved.target.num_gpus
    if scaled or resolution.changed(_BATCH):
        resolution.adapt(_BATCH, before.global_batch_size, f"the value in the checkpoint being resumed, {path}")
    samples = samples_read(path, manifest)
    if (steps := last_step(cfg, manifest.step, samples)) != now.train_iters and resolution.is_typed(_STEPS):
        raise ConfigError(
            f"From {path}, train.train_samples={now.train_samples} ends at step {steps}, and not at "
            f"{_STEPS}={now.train_iters}. Keep one of the two.",
            [_STEPS, "train.train_samples"],
        )
    resolution.adapt(
        _STEPS, steps, f"follows train.train_samples, of which {samples} were read by step {manifest.step}"
    )
    if samples == BatchSchedule.of(cfg).samples_after(manifest.step) and not _differs(saved, cfg, _BATCH):
        return
    why = "the same samples as before the global batch changed"
    batches, left = divmod(before.eval_iters * before.global_batch_size, now.global_batch_size)
    if now.eval_interval and before.eval_interval and not left:
        resolution.adapt("train.eval_iters", batches, why)
    if now.train_samples is None or now.train_samples != before.train_samples:
        return
    for key, in_steps in SCHEDULE_LENGTHS.items():
        derived = resolution.original.get(key) is None and None not in (cfg.get(key), saved.get(key))
        if derived and not (resolution.is_typed(in_steps) and _differs(saved, cfg, in_steps)):
            resolution.adapt(key, saved.get(key), why)


def _differs(saved: ConfigContainer, cfg: ConfigContainer, key: str) -> bool:
    return bool(saved.get(key) != cfg.get(key))
