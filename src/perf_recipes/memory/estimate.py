"""The memory of each pipeline rank at its peak."""

from dataclasses import dataclass

from perf_recipes.config import GPUS, ConfigContainer, padded_vocab_size
from perf_recipes.config.placement import stages
from perf_recipes.config.static_memory import static_memory_gib
from perf_recipes.memory.schedule import chunks_in_flight

GIB = 2**30
RESERVED_OVER_ALLOCATED = 1.05


@dataclass(frozen=True, slots=True)
class RankMemory:
    """One pipeline rank at its peak. The five parts add up to `allocated_gib`."""

    rank: int
    weights_gib: float
    gradients_gib: float
    optimizer_gib: float
    activations_gib: float
    buffers_gib: float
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
    model, state, placed = cfg.model, static_memory_gib(cfg), stages(cfg)
    tokens = cfg.train.micro_batch_size * model.seq_length / model.context_parallel_size
    tokens /= model.tensor_model_parallel_size * GIB
    routed = model.moe_router_topk * (model.hidden_size + 3 * (model.moe_ffn_hidden_size or 0))
    widths = {"*": 5 * model.hidden_size, "M": 8 * model.hidden_size, "-": 3 * model.ffn_hidden_size, "E": routed}
    ranks = []
    for rank in range(model.pipeline_model_parallel_size):
        own = [stage for stage in placed if stage.rank == rank]
        each = sum(2 * tokens * widths[kind] for stage in own for kind in stage.symbols) / len(own)
        held = each * (0.1 if model.recompute_granularity == "full" else 1) * chunks_in_flight(cfg, rank)
        logits = 2 * tokens * padded_vocab_size(cfg) * own[-1].has_loss
        total = state + held + logits
        ranks.append(RankMemory(rank, state / 3, state / 3, state / 3, held, logits, total, total * 1.05))
    capacity = GPUS[cfg.target.gpu].memory_gib if cfg.target.gpu else None
    return MemoryEstimate(tuple(ranks), capacity, ("Activations and the split of the state are rough.",))
