"""The memory of each pipeline rank at its peak."""

import functools
from dataclasses import dataclass
from itertools import chain, pairwise
from operator import add, itemgetter, mul
from typing import Literal, NamedTuple

from perf_recipes.config import GPUS, ConfigContainer, num_microbatches
from perf_recipes.memory.activations import ActivationModel
from perf_recipes.memory.caveats import caveats
from perf_recipes.memory.headroom import Headroom, Peak
from perf_recipes.memory.state import GIB, State, StateModel
from perf_recipes.model.context import Context
from perf_recipes.model.pipeline import Schedule
from perf_recipes.model.spec import Block, ModelSpec

Verdict = Literal["fits", "too close to call", "does not fit"]
_ERROR, _UNCONFIRMED_ERROR = 0.05, 0.15
"""By what share live tensors must exceed the GPU for a no: where GPUs have confirmed the model, and elsewhere."""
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
    overhead_gib: float = 0
    """Outside PyTorch's allocator: CUDA's context, and the buffers of NCCL and the token dispatcher."""
    margin_gib: float = 0
    """What it may need besides, by the libraries' versions and the routing."""

    @property
    def used_gib(self) -> float:
        """What nvidia-smi would show."""
        return self.reserved_gib + self.overhead_gib


@dataclass(frozen=True, slots=True)
class MemoryEstimate:
    """A prediction for every pipeline rank, and where it lies outside the evidence."""

    ranks: tuple[RankMemory, ...]
    capacity_gib: float | None
    caveats: tuple[str, ...]
    doubt: str = ""
    """The largest cause of any rank's margin."""

    @property
    def peak_allocated_gib(self) -> float:
        """The live tensors of the fullest rank."""
        return max(rank.allocated_gib for rank in self.ranks)

    @property
    def peak_reserved_gib(self) -> float:
        """What PyTorch's allocator holds on the fullest rank."""
        return max(rank.reserved_gib for rank in self.ranks)

    @property
    def peak_used_gib(self) -> float:
        """What nvidia-smi would show on the fullest rank."""
        return max(rank.used_gib for rank in self.ranks)

    @property
    def needed_gib(self) -> float:
        """The least capacity that it can be trusted to fit."""
        return max(rank.used_gib + rank.margin_gib for rank in self.ranks)

    @property
    def verdict(self) -> Verdict:
        """It fits if the config names no GPU."""
        if self.capacity_gib is None or self.needed_gib <= self.capacity_gib:
            return "fits"
        error = _UNCONFIRMED_ERROR if self.caveats else _ERROR
        return "does not fit" if self.peak_allocated_gib > self.capacity_gib * (1 + error) else "too close to call"

    @property
    def fits(self) -> bool:
        """Whether the verdict is a plain yes."""
        return self.verdict == "fits"


class InFlight(NamedTuple):
    """The microbatches in each of a rank's chunks, as the backward pass of `chunk` starts."""

    microbatches: tuple[int, ...]
    chunk: int


def estimate_memory(cfg: ConfigContainer) -> MemoryEstimate:
    """Predict the memory of a resolved config whose grids and pipeline pass their checks."""
    return memory_of(ModelSpec(cfg))


def memory_of(spec: ModelSpec) -> MemoryEstimate:
    """The same, for a model that has been described already."""
    cfg, ranks, schedule, doubt = spec.cfg, [], Schedule.of(spec.cfg), (0.0, "")
    state_of, activations = functools.cache(StateModel(spec).of), ActivationModel(spec)
    fixed, headroom = _fixed_buffers(spec.embedding.ctx), Headroom(spec)
    lasting = functools.cache(functools.partial(_lasting, spec))
    capacity = GPUS[cfg.target.gpu].memory_gib if cfg.target.gpu and cfg.target.proxy != "local" else None
    for rank in range(schedule.ranks):
        state = state_of(chunks := spec.chunks(rank) or ((),))  # A config that is being resolved may leave one empty.
        saved, peak = _peak(cfg, activations, chunks, in_flight(schedule, rank), state, fixed + lasting(chunks))
        peak = peak._replace(allocated=peak.allocated * headroom.imbalance)
        sizes = *state[:3], saved, peak.allocated - sum(state[:3]) - saved, peak.allocated
        margins = headroom.margins(peak)
        doubt = max(doubt, *((size, cause) for cause, size in margins.items()), key=itemgetter(0))
        besides = headroom.reserved(peak), headroom.overhead if capacity else 0, sum(margins.values())
        ranks.append(RankMemory(rank, *(size / GIB for size in (*sizes, *besides))))
    return MemoryEstimate(tuple(ranks), capacity, tuple(caveats(spec)), doubt[1])


@functools.lru_cache(maxsize=4096)
def in_flight(schedule: Schedule, rank: int) -> tuple[InFlight, ...]:
    """The points of a step at which the rank may be at its peak, whatever each chunk saves.

    Under combined 1F1B a forward pass runs inside each backward pass. It is not counted until it has ended.
    """
    ranks, _, microbatches, group = schedule  # After four rounds of microbatches, it only repeats itself.
    schedule = schedule._replace(microbatches=min(microbatches, max(4 * group + microbatches % group, ranks)))
    counts, turns, points = [0] * schedule.chunks, [], []
    for one, following in pairwise(schedule.passes(rank)):
        counts[one.chunk] += 1 if one.is_forward else -1
        if one.is_forward and not following.is_forward:
            turns.append((one.chunk, following.chunk))
            points.append(InFlight(tuple(counts), following.chunk))
    # While the same two chunks take turns, memory changes evenly, so only the ends of such a stretch matter.
    return tuple({point for at, point in enumerate(points) if turns[max(at - 1, 0) : at + 2] != [turns[at]] * 3})


def _peak(
    cfg: ConfigContainer,
    activations: ActivationModel,
    chunks: tuple[tuple[Block, ...], ...],
    points: tuple[InFlight, ...],
    state: State,
    fixed: float,
) -> tuple[float, Peak]:
    """The activations at the rank's peak, and the whole of it."""

    def highest(saved: tuple[float, ...], workspace: tuple[float, ...]) -> tuple[float, InFlight]:
        return max((sum(map(mul, one.microbatches, saved)) + workspace[one.chunk], one) for one in points)

    saved, workspace, graphed, graph_workspace, graph_io, stashed, logits = zip(
        *map(activations.of, chunks), strict=True
    )
    if cfg.comm_overlap.overlap_moe_expert_parallel_comm and num_microbatches(cfg) > 1:
        workspace = tuple(map(functools.cache(activations.combined_workspace), chunks))
    eager, point = highest(saved, workspace)
    held_logits = sum(map(mul, point.microbatches, logits))
    kept, pool, stash = eager - workspace[point.chunk] - held_logits, 0.0, 0.0
    if any(graphed):
        pool, point = highest(tuple(map(add, graphed, graph_io)), graph_workspace)
        kept += sum(map(mul, point.microbatches, graphed))
    if any(stashed):
        stash = highest(stashed, (0,) * len(chunks))[0] * cfg.model.moe_paged_stash_buffer_size_factor_cuda
    if cfg.model.cuda_graph_impl == "full_iteration":  # Its pool stays, and the FP32 gradients borrow from it.
        pool, beside = max(eager, state.fp32_gradients), state.casts
    else:
        beside = max(eager, state.fp32_gradients + state.casts)
    allocated = sum(state[:3]) + state.buffers + fixed + stash + pool + beside
    return kept + stash, Peak(allocated, eager, max(workspace), pool, max(logits), state.remainders_saved)


def _lasting(spec: ModelSpec, chunks: tuple[tuple[Block, ...], ...]) -> float:
    sizes = {one: size for one in spec.layers for lifetime, size, _ in one.allocations if lifetime == "lasting"}
    held = spec.held(chain(*chunks)) if sizes else {}
    return sum(count * sizes.get(layer, 0) for layer, count in held.items())


def _fixed_buffers(ctx: Context) -> float:
    """Workspaces of matmuls, and hidden states on their way between ranks."""
    model, precision = ctx.cfg.model, ctx.cfg.mixed_precision
    gathered = ctx.tokens * model.hidden_size * ctx.plain.bytes
    size = gathered if model.sequence_parallel else 0
    size += 2 * ctx.residual * ctx.plain.bytes if model.pipeline_model_parallel_size > 1 else 0
    if ctx.cfg.target.gpu:  # Transformer Engine's, torch's for each direction, and one for each stream of experts.
        size += _WORKSPACE * (3 + 4 * bool(model.num_moe_experts))
    if ctx.cfg.comm_overlap.tp_comm_overlap:  # A set of twelve, of which FP8 halves the eight that are gathered.
        some_in_bf16 = not precision.fp8 or precision.first_last_layers_bf16 or bool(model.quant_recipe)
        size += gathered * (8 * bool(precision.fp8) + 12 * some_in_bf16)
    return size
