"""Which layers each pipeline stage holds."""

from dataclasses import dataclass

from perf_recipes.config.arithmetic import pipeline_stages
from perf_recipes.config.container import ConfigContainer
from perf_recipes.config.layers import decoder_symbols, symbols_per_layer
from perf_recipes.config.layout import parse_layout


@dataclass(frozen=True, slots=True)
class Stage:
    """One chunk of the model. `symbols` are the kinds of its layers, as `decoder_symbols` writes them."""

    rank: int
    layers: range
    symbols: str
    has_embedding: bool
    has_mtp: bool
    has_loss: bool


def stages(cfg: ConfigContainer) -> list[Stage]:
    """The stages in the order that a microbatch meets them, for a config that passes the pipeline's checks."""
    model, counts, symbols = cfg.model, _layer_counts(cfg), decoder_symbols(cfg)
    width, last = symbols_per_layer(cfg), len(counts) - 1
    written = parse_layout(model.pipeline_model_parallel_layout) if model.pipeline_model_parallel_layout else None
    found, start = [], 0
    for index, count in enumerate(counts):
        has_mtp = "m" in written[index] if written else index == last and bool(model.mtp_num_layers)
        kinds, rank = symbols[width * start : width * (start + count)], index % model.pipeline_model_parallel_size
        found.append(Stage(rank, range(start, start + count), kinds, index == 0, has_mtp, index == last))
        start += count
    return found


def _layer_counts(cfg: ConfigContainer) -> list[int]:
    model, ranks = cfg.model, cfg.model.pipeline_model_parallel_size
    if model.pipeline_model_parallel_layout:
        return [stage.count("t") for stage in parse_layout(model.pipeline_model_parallel_layout)]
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
