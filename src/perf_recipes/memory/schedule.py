"""How many forward passes a pipeline rank has run whose backward pass is still to come."""

from perf_recipes.config import ConfigContainer, num_microbatches
from perf_recipes.config.arithmetic import is_interleaved


def chunks_in_flight(cfg: ConfigContainer, rank: int) -> int:
    """The most at any time, where each is one microbatch in one of the rank's chunks of the model."""
    model, microbatches = cfg.model, max(num_microbatches(cfg), 1)
    ranks, chunks = model.pipeline_model_parallel_size, model.virtual_pipeline_model_parallel_size or 1
    if not is_interleaved(cfg):
        return min(ranks - rank, microbatches)
    group = cfg.get("model.microbatch_group_size_per_vp_stage") or ranks
    warm_up = 2 * (ranks - rank - 1) + (chunks - 1) * group + cfg.comm_overlap.overlap_moe_expert_parallel_comm
    return int(min(warm_up + 1, microbatches * chunks))
