"""The memory of each pipeline rank at its peak."""

from dataclasses import dataclass
from operator import mul

from perf_recipes.config import GPUS, ConfigContainer, num_microbatches
from perf_recipes.memory.activations import ActivationModel
from perf_recipes.memory.caveats import caveats
from perf_recipes.memory.schedule import Moment, fullest_moments
from perf_recipes.memory.sharding import State
from perf_recipes.memory.site import Chunk, Site, Sites, chunks_by_rank
from perf_recipes.memory.state import GIB, StateModel

RESERVED_SLACK = 0.05
"""What PyTorch's allocator holds beyond live tensors, as a share of them. The one constant that is fitted."""
_WORKSPACE = 32 * 2**20  # What cuBLAS is given, from Hopper on.


@dataclass(frozen=True, slots=True)
class RankMemory:
    """One pipeline rank at its peak. The five parts add up to `allocated_gib`."""

    rank: int
    weights_gib: float
    gradients_gib: float
    optimizer_gib: float
    activations_gib: float
    """What the microbatches in flight keep for their backward passes, but for logits."""
    buffers_gib: float
    """Logits, working tensors, copies and gathers of weights, and what graphs and the optimizer's step hold."""
    allocated_gib: float
    reserved_gib: float


@dataclass(frozen=True, slots=True)
class MemoryEstimate:
    """A prediction for every pipeline rank, and where it lies outside the evidence."""

    ranks: tuple[RankMemory, ...]
    capacity_gib: float | None
    caveats: tuple[str, ...]

    @property
    def peak_allocated_gib(self) -> float:
        """The live tensors of the fullest rank."""
        return max(rank.allocated_gib for rank in self.ranks)

    @property
    def peak_reserved_gib(self) -> float:
        """What PyTorch's allocator holds on the fullest rank."""
        return max(rank.reserved_gib for rank in self.ranks)

    @property
    def fits(self) -> bool:
        """Whether the reserved peak is within the GPU's memory. True if the config names no GPU."""
        return self.capacity_gib is None or self.peak_reserved_gib <= self.capacity_gib


def estimate_memory(cfg: ConfigContainer) -> MemoryEstimate:
    """Predict the memory of a resolved config whose grids and pipeline pass their checks."""
    sites = Sites(cfg)
    states, activations = StateModel(sites), ActivationModel(sites)
    fixed = _fixed_buffers(activations.site)
    known: dict[tuple[Chunk, ...], State] = {}
    ranks = []
    for rank, chunks in enumerate(chunks_by_rank(cfg)):
        chunks = chunks or [Chunk((), "", False, False)]  # A config that is being resolved may leave a rank empty.
        state = known.get(tuple(chunks)) or known.setdefault(tuple(chunks), states.of(chunks))
        kept, total = _beyond_state(activations, chunks, fullest_moments(cfg, rank), state)
        allocated = sum(state[:3]) + state.buffers + total + fixed
        buffers = allocated - sum(state[:3]) - kept
        sizes = *state[:3], kept, buffers, allocated, allocated * (1 + RESERVED_SLACK)
        ranks.append(RankMemory(rank, *(size / GIB for size in sizes)))
    capacity = GPUS[cfg.target.gpu].memory_gib if cfg.target.gpu and cfg.target.proxy != "local" else None
    return MemoryEstimate(tuple(ranks), capacity, tuple(caveats(cfg)))


def _beyond_state(
    activations: ActivationModel, chunks: list[Chunk], moments: tuple[Moment, ...], state: State
) -> tuple[float, float]:
    """The activations at the peak, and all that the peak adds to the state."""
    cfg = activations.site.cfg
    kept, work, graphed, graph_work, stashed, graph_only = zip(*map(activations.of, chunks), strict=True)
    if cfg.comm_overlap.overlap_moe_expert_parallel_comm and num_microbatches(cfg) > 1:
        combined = {chunk: activations.combined_work(chunk) for chunk in set(chunks)}
        work = tuple(combined[chunk] for chunk in chunks)
    eager, moment = _peak(moments, kept, work)
    passes = eager - work[moment.chunk] - moment.in_flight[-1] * activations.logits(chunks[-1])
    pool = in_pool = stash = 0.0
    if any(graphed):
        pool, moment = _peak(moments, tuple(map(sum, zip(graphed, graph_only, strict=True))), graph_work)
        in_pool = sum(map(mul, moment.in_flight, graphed))
    if any(stashed):
        stash = _peak(moments, stashed, (0,) * len(chunks))[0] * cfg.model.moe_paged_stash_buffer_size_factor_cuda
    step = state.wide_gradients + state.casts
    if cfg.model.cuda_graph_impl == "full_iteration":  # Its pool stays, and the widened gradients borrow from it.
        return passes + stash, max(eager, state.wide_gradients) + state.casts + stash
    return passes + in_pool + stash, max(eager, step) + pool + stash


def _peak(moments: tuple[Moment, ...], kept: tuple[float, ...], work: tuple[float, ...]) -> tuple[float, Moment]:
    return max((sum(map(mul, moment.in_flight, kept)) + work[moment.chunk], moment) for moment in moments)


def _fixed_buffers(site: Site) -> float:
    """Workspaces of matmuls, and hidden states on their way between ranks."""
    model, precision = site.cfg.model, site.cfg.mixed_precision
    gathered = site.tokens * model.hidden_size * site.plain.one_way
    size = gathered * model.sequence_parallel + 2 * site.hidden * (model.pipeline_model_parallel_size > 1)
    if site.cfg.target.gpu:  # Transformer Engine's, torch's for each direction, and one for each stream of experts.
        size += _WORKSPACE * (3 + 4 * bool(model.num_moe_experts))
    if site.cfg.comm_overlap.tp_comm_overlap:  # A set of twelve, of which FP8 halves the eight that are gathered.
        some_in_bf16 = not precision.fp8 or precision.first_last_layers_bf16 or bool(model.quant_recipe)
        size += gathered * (8 * bool(precision.fp8) + 12 * some_in_bf16)
    return size
