"""The global batch must cut into whole microbatches, and enough of them for the pipeline schedule."""

from collections.abc import Iterator

from perf_recipes.config import ConfigContainer, data_parallel_size, num_microbatches
from perf_recipes.config.arithmetic import PP, VP, is_interleaved, model_parallel_size
from perf_recipes.config.batches import BatchSchedule, ramp_fault
from perf_recipes.findings import Problem, Rule, nearest_multiples, rounded, setting

MICROBATCH_GROUPS = Rule("microbatch-groups", "impossible")
BATCH_SIZE = Rule("batch-size", "impossible")
BATCH_RAMP = Rule("batch-ramp", "policy", forceable=False)

_RAMP = "train.rampup_batch_size"
_GROUP = "model.microbatch_group_size_per_vp_stage"
_GLOBAL = "train.global_batch_size"


def problems(cfg: ConfigContainer) -> Iterator[Problem]:
    """Nothing is said while the grid is wrong, since the data-parallel size is then unknown."""
    if cfg.target.num_gpus % model_parallel_size(cfg):
        return
    if is_interleaved(cfg) and (cfg.get(_GROUP) or cfg.get(PP)) < cfg.get(PP):
        message = f"{setting(cfg, _GROUP)} must be at least {setting(cfg, PP)}. Try {cfg.get(PP)}."
        yield MICROBATCH_GROUPS.error((_GROUP, PP), message, {_GROUP: cfg.get(PP)})
        return
    batch, micro, replicas = cfg.train.global_batch_size, cfg.train.micro_batch_size, data_parallel_size(cfg)
    count, group = num_microbatches(cfg), _group(cfg)
    advice = f"Try {nearest_multiples(batch, micro * replicas * group)}."
    proposals = rounded(_GLOBAL, batch, micro * replicas * group)
    if batch % (micro * replicas):
        yield BATCH_SIZE.error(
            (_GLOBAL, "train.micro_batch_size"),
            f"{_GLOBAL}={batch} is not a multiple of {micro * replicas} "
            f"(train.micro_batch_size={micro} x data parallel {replicas}). {advice}",
            *proposals,
        )
    elif not _fills_groups(cfg, count):
        yield MICROBATCH_GROUPS.error(
            (_GLOBAL, PP, VP),
            f"{_GLOBAL}={batch} gives each rank {count} microbatches, but an interleaved pipeline with "
            f"{setting(cfg, PP)} runs them in groups of {group}. {advice}",
            *proposals,
        )


def ramp_problems(cfg: ConfigContainer) -> Iterator[Problem]:
    """Every batch on the way must run, and nothing may be fixed to one number of microbatches."""
    if cfg.train.rampup_batch_size is None or any(problems(cfg)) or cfg.target.num_gpus % model_parallel_size(cfg):
        return
    ramp, batches, replicas = setting(cfg, _RAMP), BatchSchedule.of(cfg), data_parallel_size(cfg)
    unit = cfg.train.micro_batch_size * replicas
    least = unit * _group(cfg)
    proposals: list[dict[str, object]] = [
        {_RAMP: [least, least, samples]} for samples in cfg.train.rampup_batch_size[2:3]
    ]
    proposals.append({_RAMP: None})
    advice = f"Use a first batch and an increment that are multiples of {least}."
    if fault := ramp_fault(cfg):
        yield BATCH_RAMP.error((_RAMP, _GLOBAL), f"{ramp} {fault}. Change it, or set it to null.", *proposals)
    elif uneven := next((size for size in batches.sizes[:2] if size % unit), None):
        yield BATCH_RAMP.error(
            (_RAMP, "train.micro_batch_size"),
            f"{ramp} has a batch of {uneven}, which is not a multiple of {unit} "
            f"({setting(cfg, 'train.micro_batch_size')} x data parallel {replicas}). {advice}",
            *proposals,
        )
    # The remainders repeat after one group's worth of sizes.
    elif short := next((size for size in batches.sizes[: _group(cfg)] if not _fills_groups(cfg, size // unit)), None):
        yield BATCH_RAMP.error(
            (_RAMP, PP, VP),
            f"{ramp} has a batch of {short}, which gives each rank {short // unit} microbatches, but an interleaved "
            f"pipeline with {setting(cfg, PP)} runs them in groups of {_group(cfg)}. {advice}",
            *proposals,
        )
    for key, off in (("model.cuda_graph_impl", "none"), ("model.moe_paged_stash", False)):
        if cfg.get(key) != off:
            message = f"{setting(cfg, key)} captures one number of microbatches, which {ramp} changes. Turn one off."
            yield BATCH_RAMP.error((_RAMP, key), message, {key: off}, {_RAMP: None})
            break


def _group(cfg: ConfigContainer) -> int:
    return int(cfg.get(_GROUP) or cfg.get(PP)) if is_interleaved(cfg) else 1


def _fills_groups(cfg: ConfigContainer, microbatches: int) -> bool:
    group = _group(cfg)
    return not (is_interleaved(cfg) and (microbatches < group or 0 < microbatches % group < cfg.get(PP)))
