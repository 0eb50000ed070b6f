"""The global batch must cut into whole microbatches, and enough of them for the pipeline schedule."""

from collections.abc import Iterator

from perf_recipes.config import ConfigContainer, data_parallel_size, num_microbatches
from perf_recipes.config.arithmetic import PP, VP, is_interleaved, model_parallel_size
from perf_recipes.findings import Problem, Rule, nearest_multiples, rounded, setting

MICROBATCH_GROUPS = Rule("microbatch-groups", "impossible")
BATCH_SIZE = Rule("batch-size", "impossible")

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
    ranks, count = cfg.model.pipeline_model_parallel_size, num_microbatches(cfg)
    group = (cfg.get(_GROUP) or ranks) if is_interleaved(cfg) else 1
    advice = f"Try {nearest_multiples(batch, micro * replicas * group)}."
    proposals = rounded(_GLOBAL, batch, micro * replicas * group)
    if batch % (micro * replicas):
        yield BATCH_SIZE.error(
            (_GLOBAL, "train.micro_batch_size"),
            f"{_GLOBAL}={batch} is not a multiple of {micro * replicas} "
            f"(train.micro_batch_size={micro} x data parallel {replicas}). {advice}",
            *proposals,
        )
    elif is_interleaved(cfg) and (count < group or 0 < count % group < ranks):
        yield MICROBATCH_GROUPS.error(
            (_GLOBAL, PP, VP),
            f"{_GLOBAL}={batch} gives each rank {count} microbatches, but an interleaved pipeline with "
            f"{setting(cfg, PP)} runs them in groups of {group}. {advice}",
            *proposals,
        )
