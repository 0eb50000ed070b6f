"""The least that a rehearsal must run: which ranks, how many microbatches and how many steps."""

import copy
from collections import Counter
from itertools import chain

from perf_recipes.config import ConfigContainer, data_parallel_size, num_microbatches
from perf_recipes.config.arithmetic import is_interleaved
from perf_recipes.config.layers import decoder_symbols, symbols_per_layer
from perf_recipes.config.optimizers import is_layer_wise
from perf_recipes.memory.muon import muon_shares
from perf_recipes.model.pipeline import stages
from perf_recipes.model.spec import ModelSpec
from perf_recipes.rehearsal.ledger import Tally


def stage_of(cfg: ConfigContainer, rank: int) -> int:
    """A rank's place in the pipeline, which is the slowest-changing of its coordinates."""
    return rank * cfg.model.pipeline_model_parallel_size // cfg.target.num_gpus


def first_rank_of(cfg: ConfigContainer, stage: int) -> int:
    """The lowest rank at that place in the pipeline."""
    return stage * cfg.target.num_gpus // cfg.model.pipeline_model_parallel_size


def fullest_rank_of(cfg: ConfigContainer, stage: int, otherwise: int | None = None) -> int:
    """A stage's ranks are alike, and `otherwise` or the first serves, unless Muon shares out its matrices unevenly."""
    first = first_rank_of(cfg, stage)
    if is_layer_wise(cfg):
        spec = ModelSpec(cfg)
        for share in muon_shares(cfg, spec.held(chain(*spec.chunks(stage)))):
            if not share.routed:
                return first + share.owner * cfg.model.tensor_model_parallel_size
    return first if otherwise is None else otherwise


def telling_ranks(cfg: ConfigContainer) -> list[int]:
    """The first rank, the last, and the fullest one between them. The heaviest of all is one of the three.

    Between equally full stages the earlier one wins, as it keeps more microbatches in flight.
    """
    loads, symbols, width = [""] * cfg.model.pipeline_model_parallel_size, decoder_symbols(cfg), symbols_per_layer(cfg)
    for stage in stages(cfg):
        loads[stage.rank] += symbols[width * stage.layers.start : width * stage.layers.stop]
    between = sorted(range(1, len(loads) - 1), key=lambda at: (loads[at].count("E"), len(loads[at])), reverse=True)[:1]
    last = fullest_rank_of(cfg, len(loads) - 1, cfg.target.num_gpus - 1)
    return sorted({last, *(fullest_rank_of(cfg, stage) for stage in (0, *between))})


def steps_to_settle(cfg: ConfigContainer) -> int:
    """The second step is the first with optimizer state and overlapped gathers. Graphs settle after their capture."""
    has_graphs = cfg.model.cuda_graph_impl != "none" or cfg.get("optimizer.optimizer_cuda_graph")
    return cfg.model.cuda_graph_warmup_steps + 2 if has_graphs else 2


def least_warmup_steps(cfg: ConfigContainer) -> int:
    """The steps after a capture do not depend on how many came before it, but a paged stash needs two."""
    return min(cfg.model.cuda_graph_warmup_steps, 2 if cfg.model.moe_paged_stash else 1)


def microbatch_counts(cfg: ConfigContainer) -> list[int]:
    """The counts to rehearse, the largest last: it fills the pipeline, and a smaller one gives the slope."""
    ranks = cfg.model.pipeline_model_parallel_size
    if is_interleaved(cfg):
        group = cfg.get("model.microbatch_group_size_per_vp_stage") or ranks
        counts = [group, 2 * group]
    else:
        counts = [ranks, ranks + 1]
    return counts if num_microbatches(cfg) > sum(counts) else [num_microbatches(cfg)]


def with_microbatches(cfg: ConfigContainer, count: int) -> ConfigContainer:
    """A copy of the config whose step has `count` microbatches on each rank."""
    shorter = copy.deepcopy(cfg)
    shorter.train.global_batch_size = count * cfg.train.micro_batch_size * data_parallel_size(cfg)
    shorter.train.rampup_batch_size = None
    return shorter


def extrapolate(short: Tally, long: Tally, counts: list[int], wanted: int) -> Tally:
    """A step's counts are so much for the step and so much for each microbatch, so two steps give any third."""
    full = Tally(transfers=long.transfers)
    for name, many in long.counters().items():
        few: Counter[object] = short.counters()[name]
        for key in many:
            getattr(full, name)[key] = many[key] + (many[key] - few[key]) * (wanted - counts[1]) // (
                counts[1] - counts[0]
            )
    return full
