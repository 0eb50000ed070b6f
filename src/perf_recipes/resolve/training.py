"""What follows from the GPU count and the length of the run: the batch and the schedules."""

import math

from perf_recipes.config import GPUS, ConfigContainer, data_parallel_size, expert_data_parallel_size
from perf_recipes.config.arithmetic import CP, is_interleaved
from perf_recipes.config.batches import SCHEDULE_LENGTHS, BatchSchedule, schedule_counts_samples, schedule_in_samples
from perf_recipes.resolve.pretrain import becomes_pretraining, fit_warmup
from perf_recipes.resolve.resolution import Resolution


def follow_gpu_count(resolution: Resolution) -> None:
    """Scale the global batch with the GPU count, so that each GPU does the work that the recipe was tuned for."""
    cfg, original = resolution.config, resolution.original
    gpus, tuned_for = cfg.target.num_gpus, original.target.num_gpus
    if cfg.target.gpu and resolution.changed("target.gpu"):
        resolution.adapt("target.gpus_per_node", GPUS[cfg.target.gpu].gpus_per_node, "follows target.gpu")
    if gpus < cfg.target.gpus_per_node:
        resolution.adapt("target.gpus_per_node", gpus, "the job is smaller than a node")
    _follow_replicas(resolution)
    lost_context = resolution.changed(CP) and not resolution.is_typed(CP)
    if (gpus == tuned_for and not lost_context) or resolution.changed("train.global_batch_size"):
        return
    if resolution.is_typed("target.proxy") and cfg.target.proxy:  # The proxy has chosen its own batch.
        return
    scaled = original.train.global_batch_size * gpus // tuned_for
    smallest = cfg.train.micro_batch_size * max(data_parallel_size(cfg), 1)
    if is_interleaved(cfg):
        smallest *= cfg.model.pipeline_model_parallel_size
    batch = max(scaled // smallest, 1) * smallest
    why = f"the batch scales with the GPU count, from {tuned_for} to {gpus}"
    why = why if gpus != tuned_for else f"the batch follows {CP}"
    resolution.adapt("train.global_batch_size", batch, why + ("" if batch == scaled else ", in whole microbatches"))


def _follow_replicas(resolution: Resolution) -> None:
    """Hybrid sharding has no more groups than there are copies of each weight."""
    cfg, key, why = resolution.config, "ddp.num_distributed_optimizer_instances", "must divide the data-parallel size"
    copies = math.gcd(data_parallel_size(cfg) * cfg.get(CP), expert_data_parallel_size(cfg))
    if resolution.adapt(key, math.gcd(cfg.get(key), copies), why) and cfg.get(key) == 1:
        for outer in filter(cfg.get, ("ddp.outer_dp_sharding_strategy", "ddp.expert_outer_dp_sharding_strategy")):
            resolution.adapt(outer, "no_shard", why)


def follow_schedule(resolution: Resolution) -> None:
    """Fit the schedules to the run's length, peak learning rate and weight decay."""
    cfg, original = resolution.config, resolution.original
    now, before = cfg.scheduler, original.scheduler
    _follow_length(resolution)
    if before.lr_decay_iters == original.train.train_iters or becomes_pretraining(resolution):
        steps = cfg.train.train_iters
        if resolution.is_typed("scheduler.lr_warmup_iters"):
            steps = max(steps, now.lr_warmup_iters + 1)
        resolution.adapt("scheduler.lr_decay_iters", steps, "the learning rate decays over the whole run")
    length = now.lr_decay_iters
    if becomes_pretraining(resolution):
        fit_warmup(resolution)
    if now.lr_warmup_iters >= length:
        warmup = min(before.lr_warmup_iters * length // before.lr_decay_iters, length - 1)
        resolution.adapt("scheduler.lr_warmup_iters", warmup, f"warm-up is scaled to a {length}-step schedule")
    if now.lr_decay_style == "WSD" and resolution.changed("scheduler.lr_decay_iters", "scheduler.lr_decay_style"):
        final = (before.lr_wsd_decay_iters or before.lr_decay_iters // 5) * length // before.lr_decay_iters
        why = f"the final decay is scaled to a {length}-step schedule"
        resolution.adapt("scheduler.lr_wsd_decay_iters", max(final, 1), why)
    if schedule_counts_samples(cfg):
        _follow_schedule_in_samples(resolution)

    if cfg.optimizer.min_lr > cfg.optimizer.lr and resolution.changed("optimizer.lr") and original.optimizer.lr:
        floor = cfg.optimizer.lr * original.optimizer.min_lr / original.optimizer.lr
        resolution.adapt("optimizer.min_lr", float(f"{floor:.12g}"), "scaled with optimizer.lr")

    ends = ("scheduler.start_weight_decay", "scheduler.end_weight_decay")
    for source in ("optimizer.weight_decay", *(ends if now.weight_decay_incr_style == "constant" else ())):
        if resolution.is_typed(source):
            for end in ends:
                resolution.adapt(end, cfg.get(source), f"follows {source}")


def _follow_length(resolution: Resolution) -> None:
    """Of the run's length in steps and in samples, the one that was set decides."""
    cfg = resolution.config
    if resolution.is_typed("train.train_iters"):
        resolution.adapt("train.train_samples", None, "train.train_iters sets the length of the run")
    if cfg.train.train_samples is not None:
        steps = BatchSchedule.of(cfg).steps_within(cfg.train.train_samples)
        resolution.adapt("train.train_iters", max(steps, 1), "follows train.train_samples")


def _follow_schedule_in_samples(resolution: Resolution) -> None:
    """A length that was not given in samples is converted from its steps."""
    cfg, original = resolution.config, resolution.original
    now, (decay, warmup, final) = cfg.scheduler, SCHEDULE_LENGTHS
    for key, samples in schedule_in_samples(cfg).items():
        if cfg.get(key) is None or resolution.is_typed(SCHEDULE_LENGTHS[key]):
            resolution.adapt(key, samples, f"follows {SCHEDULE_LENGTHS[key]}")
    if not resolution.is_typed(SCHEDULE_LENGTHS[decay]):
        length = _run_samples(cfg) if original.get(decay) == _run_samples(original) else cfg.get(decay)
        if resolution.is_typed(warmup) and now.lr_warmup_samples:
            length = max(length or 0, now.lr_warmup_samples + 1)
        resolution.adapt(decay, length, "the learning rate decays over the whole run")
    if not (length := cfg.get(decay)):
        return
    whole = original.get(decay) or schedule_in_samples(cfg)[decay]
    for key in (warmup, final):
        if (cfg.get(key) or 0) >= length and not resolution.is_typed(SCHEDULE_LENGTHS[key]):
            shorter = max(min(cfg.get(key) * length // whole, length - 1), int(key == final))
            resolution.adapt(key, shorter, f"scaled to a schedule of {length} samples")


def _run_samples(cfg: ConfigContainer) -> int:
    return cfg.train.train_samples or BatchSchedule.of(cfg).samples_after(cfg.train.train_iters)


def follow_intervals(resolution: Resolution) -> None:
    """Fit evaluation and the profiled steps to the run."""
    cfg = resolution.config
    steps, profiling = cfg.train.train_iters, cfg.profiling
    if cfg.train.eval_iters == 0:
        resolution.adapt("train.eval_interval", None, "follows train.eval_iters")
    elif cfg.train.eval_interval is None and resolution.is_typed("train.eval_iters"):
        resolution.adapt("train.eval_interval", steps, "with no interval, the run evaluates when it ends")
    start, end, why = "profiling.profile_step_start", "profiling.profile_step_end", "at least one step is profiled"
    if profiling.profile_step_end <= profiling.profile_step_start:
        resolution.adapt(end, profiling.profile_step_start + 1, why)
    if profiling.use_pytorch_profiler or profiling.use_nsys_profiler or profiling.record_memory_history:
        resolution.adapt(end, min(profiling.profile_step_end, steps), "the profiled steps must be within the run")
    resolution.adapt(start, min(profiling.profile_step_start, profiling.profile_step_end - 1), why)
