"""Which layers each pipeline stage holds, and the order in which a rank runs its forward and backward passes."""

from typing import NamedTuple

from perf_recipes.config import ConfigContainer, num_microbatches, parse_layout
from perf_recipes.config.arithmetic import is_interleaved, pipeline_stages


class Stage(NamedTuple):
    """One chunk of the model."""

    rank: int
    layers: range
    has_embedding: bool
    has_mtp: bool
    has_loss: bool


class Pass(NamedTuple):
    """One microbatch going through one of a rank's chunks."""

    chunk: int
    microbatch: int
    is_forward: bool


class Schedule(NamedTuple):
    """1F1B, interleaved if a rank has several chunks (Narayanan et al. 2021, section 2.2)."""

    ranks: int
    chunks: int
    microbatches: int
    group: int
    """So many microbatches visit a chunk before any visits the next."""

    @classmethod
    def of(cls, cfg: ConfigContainer) -> "Schedule":
        """The config's."""
        ranks = cfg.model.pipeline_model_parallel_size
        chunks = pipeline_stages(cfg) // ranks if is_interleaved(cfg) else 1
        group = cfg.get("model.microbatch_group_size_per_vp_stage") or ranks
        return cls(ranks, chunks, max(num_microbatches(cfg), 1), group)

    def passes(self, rank: int) -> list[Pass]:
        """Some forward passes to fill the pipeline, then one of each kind in turn, then the other backward passes."""
        ranks, chunks, microbatches, group = self
        groups = [range(start, min(start + group, microbatches)) for start in range(0, microbatches, group)]
        forward = [Pass(chunk, one, True) for group in groups for chunk in range(chunks) for one in group]
        backward = [Pass(chunks - 1 - chunk, microbatch, False) for chunk, microbatch, _ in forward]
        later = ranks - rank - 1
        warm_up = min(later if chunks == 1 else 2 * later + (chunks - 1) * group, len(forward))
        steady = [one for pair in zip(forward[warm_up:], backward, strict=False) for one in pair]
        return forward[:warm_up] + steady + backward[len(forward) - warm_up :]


def stages(cfg: ConfigContainer) -> list[Stage]:
    """The stages in the order that a microbatch meets them, for a config that passes the pipeline's checks."""
    model, layout = cfg.model, cfg.model.pipeline_model_parallel_layout
    written = parse_layout(layout) if layout else []
    counts = [stage.count("t") for stage in written] or _layer_counts(cfg)
    found, start, last = [], 0, len(counts) - 1
    for index, count in enumerate(counts):
        has_mtp = "m" in written[index] if written else index == last and bool(model.mtp_num_layers)
        rank = index % model.pipeline_model_parallel_size
        found.append(Stage(rank, range(start, start + count), index == 0, has_mtp, index == last))
        start += count
    return found


def _layer_counts(cfg: ConfigContainer) -> list[int]:
    model, ranks = cfg.model, cfg.model.pipeline_model_parallel_size
    if "|" in (pattern := (model.hybrid_layer_pattern or "").partition("/")[0]):
        return [len(stage) for stage in pattern.split("|")]
    total = pipeline_stages(cfg)
    first, last = (cfg.get(f"model.num_layers_in_{end}_pipeline_stage") for end in ("first", "last"))
    if first or last:
        own = {rank: count for rank, count in ((0, first), (ranks - 1, last)) if count}
        share = (model.num_layers - sum(own.values())) // max(ranks - len(own), 1)
        return [own.get(index % ranks, share) * ranks // total for index in range(total)]
    embedding, loss = (cfg.get(f"model.account_for_{part}_in_pipeline_split") for part in ("embedding", "loss"))
    share, rest = divmod(model.num_layers + embedding + loss, total)
    counts = [share + (index < rest) for index in range(total)]
    counts[0] -= embedding
    counts[-1] -= loss
    return counts
