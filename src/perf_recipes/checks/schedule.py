"""The learning-rate and weight-decay schedules, as Megatron-Core's scheduler requires them."""

from collections.abc import Iterator

from perf_recipes.config.batches import SCHEDULE_LENGTHS, BatchSchedule, schedule_counts_samples, schedule_in_samples
from perf_recipes.findings import Problem, Rule, setting
from perf_recipes.resolve import Resolution
from perf_recipes.resolve.resolution import IN_CODE

WARMUP_LENGTH = Rule("warmup-length", "impossible")
SCHEDULE_ORDER = Rule("schedule-order", "impossible")
CONSTANT_DECAY = Rule("constant-decay", "impossible")
WSD_LENGTH = Rule("wsd-length", "impossible")
STEPS_AND_SAMPLES = Rule("steps-and-samples", "policy", forceable=False)

_START = "scheduler.start_weight_decay"
_END = "scheduler.end_weight_decay"


def problems(resolution: Resolution) -> Iterator[Problem]:
    """Each schedule must run from its start to its end."""
    cfg, scheduler = resolution.config, resolution.config.scheduler
    yield from _steps_and_samples(resolution)
    in_samples = scheduler.lr_warmup_samples is not None and scheduler.lr_decay_samples is not None
    warmup, decay = (f"scheduler.lr_{name}_{'samples' if in_samples else 'iters'}" for name in ("warmup", "decay"))
    if cfg.get(warmup) >= cfg.get(decay):
        yield WARMUP_LENGTH.error(
            (warmup, decay),
            f"{setting(cfg, warmup)} must be less than {setting(cfg, decay)}. Shorten the warm-up.",
            {warmup: cfg.get(decay) - 1},
        )
    for low, high in (
        ("optimizer.min_lr", "optimizer.lr"),
        ("scheduler.lr_warmup_init", "optimizer.lr"),
        (_START, _END),
    ):
        if cfg.get(low) > cfg.get(high):
            yield SCHEDULE_ORDER.error(
                (low, high),
                f"{setting(cfg, low)} is more than {setting(cfg, high)}. Lower it.",
                {low: cfg.get(high)},
            )
    if scheduler.weight_decay_incr_style == "constant" and scheduler.start_weight_decay < scheduler.end_weight_decay:
        message = f"{setting(cfg, _START)} and {setting(cfg, _END)} differ, but the schedule is constant."
        yield CONSTANT_DECAY.error(
            (_START, _END),
            f"{message} Set scheduler.weight_decay_incr_style=linear.",
            {"scheduler.weight_decay_incr_style": "linear"},
        )
    if scheduler.lr_decay_style == "WSD" and not (scheduler.lr_wsd_decay_iters or scheduler.lr_wsd_decay_samples):
        key = "scheduler.lr_wsd_decay_iters"
        yield WSD_LENGTH.error(
            (key,),
            f"The WSD schedule needs the length of its final decay. Set {key}.",
            {key: max(scheduler.lr_decay_iters // 5, 1)},
        )


def _steps_and_samples(resolution: Resolution) -> Iterator[Problem]:
    """A length that is given in both must be one length."""
    cfg, steps, samples = resolution.config, "train.train_iters", "train.train_samples"
    if (limit := cfg.train.train_samples) is not None:
        batches = BatchSchedule.of(cfg)
        if not (fitting := batches.steps_within(limit)):
            message = f"{setting(cfg, samples)} is less than the first global batch, {batches.first}. Raise it."
            yield STEPS_AND_SAMPLES.error((samples,), message, {samples: batches.first})
        elif resolution.is_typed(steps) and fitting != cfg.train.train_iters:
            message = f"{setting(cfg, samples)} is {fitting} steps, but {setting(cfg, steps)}. Keep one of the two."
            yield STEPS_AND_SAMPLES.error((samples, steps), message, {samples: None})
    for key, converted in schedule_in_samples(cfg).items() if schedule_counts_samples(cfg) else ():
        other = SCHEDULE_LENGTHS[key]
        laid_over = resolution.typed.get(other) == IN_CODE != resolution.typed.get(key)  # as a command line is
        both = resolution.is_typed(key) and resolution.is_typed(other) and not laid_over
        if both and None not in (converted, cfg.get(key)) and converted != cfg.get(key):
            message = f"{setting(cfg, other)} is {converted} samples, but {setting(cfg, key)}. Keep one of the two."
            yield STEPS_AND_SAMPLES.error((key, other), message, {key: converted})
