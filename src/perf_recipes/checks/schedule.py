"""The learning-rate and weight-decay schedules, as Megatron-Core's scheduler requires them."""

from collections.abc import Iterator

from perf_recipes.config import ConfigContainer
from perf_recipes.findings import Problem, Rule, setting

WARMUP_LENGTH = Rule("warmup-length", "impossible")
SCHEDULE_ORDER = Rule("schedule-order", "impossible")
CONSTANT_DECAY = Rule("constant-decay", "impossible")
WSD_LENGTH = Rule("wsd-length", "impossible")

_START = "scheduler.start_weight_decay"
_END = "scheduler.end_weight_decay"


def problems(cfg: ConfigContainer) -> Iterator[Problem]:
    """Each schedule must run from its start to its end."""
    scheduler = cfg.scheduler
    if scheduler.lr_warmup_iters >= scheduler.lr_decay_iters:
        keys = ("scheduler.lr_warmup_iters", "scheduler.lr_decay_iters")
        yield WARMUP_LENGTH.error(
            keys,
            f"{setting(cfg, keys[0])} must be less than {setting(cfg, keys[1])}. Shorten the warm-up.",
            {keys[0]: scheduler.lr_decay_iters - 1},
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
    if scheduler.lr_decay_style == "WSD" and scheduler.lr_wsd_decay_iters is None:
        key = "scheduler.lr_wsd_decay_iters"
        yield WSD_LENGTH.error(
            (key,),
            f"The WSD schedule needs the length of its final decay. Set {key}.",
            {key: max(scheduler.lr_decay_iters // 5, 1)},
        )
