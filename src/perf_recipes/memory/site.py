"""Where a layer stands: its share of a microbatch on one rank, and the format of its matmuls."""

import functools
from dataclasses import dataclass
from fnmatch import fnmatch
from typing import Literal, NamedTuple

from perf_recipes.config import ConfigContainer
from perf_recipes.config.layers import mtp_symbols, symbols_per_layer
from perf_recipes.config.placement import stages
from perf_recipes.memory.formats import MXFP8, Format, matmul_format, plain_format

Place = Literal["inner", "edge", "mtp"]
"""An edge layer is one of the first or last few, which a quantized run may leave in BF16."""


class Run(NamedTuple):
    """Neighbouring layers in one place, as `decoder_symbols` writes them."""

    place: Place
    symbols: str


class Chunk(NamedTuple):
    """What one pipeline stage holds. Stages that are alike compare equal, and are worked out once."""

    runs: tuple[Run, ...]
    mtp: str
    """The layers of one depth of multi-token prediction, if they are here."""
    has_embedding: bool
    has_loss: bool


def chunks_by_rank(cfg: ConfigContainer) -> list[list[Chunk]]:
    """For each pipeline rank, its chunks in the order that a microbatch meets them."""
    model, precision = cfg.model, cfg.mixed_precision
    width, mtp = symbols_per_layer(cfg), mtp_symbols(cfg)
    first, last = 0, model.num_layers
    if precision.first_last_layers_bf16:
        first = precision.num_layers_at_start_in_bf16
        last = max(first, last - precision.num_layers_at_end_in_bf16)
    found: list[list[Chunk]] = [[] for _ in range(model.pipeline_model_parallel_size)]
    for stage in stages(cfg):
        start = stage.layers.start
        runs = _runs(
            stage.symbols, width * max(first - start, 0), min(width * max(last - start, 0), len(stage.symbols))
        )
        found[stage.rank].append(Chunk(runs, mtp * stage.has_mtp, stage.has_embedding, stage.has_loss))
    return found


@functools.lru_cache(maxsize=1024)
def _runs(symbols: str, begin: int, end: int) -> tuple[Run, ...]:
    runs = Run("edge", symbols[:begin]), Run("inner", symbols[begin:end]), Run("edge", symbols[max(begin, end) :])
    return tuple(run for run in runs if run.symbols)


@dataclass(slots=True)
class Site:
    """The sizes and switches that every kind of layer needs."""

    cfg: ConfigContainer
    place: Place
    plain: Format
    matmuls: Format
    tokens: float
    """Of a microbatch, after context parallelism has split it."""
    own_tokens: float
    """The same, outside the tensor-parallel matmuls, where sequence parallelism splits them again."""
    hidden: float
    """The bytes of one hidden state."""
    recomputed: frozenset[str]
    offloaded: frozenset[str]

    @classmethod
    def of(cls, cfg: ConfigContainer, place: Place) -> "Site":
        """The site of a layer in that place."""
        model, plain = cfg.model, plain_format(cfg)
        tokens = cfg.train.micro_batch_size * model.seq_length / model.context_parallel_size
        own = tokens / model.tensor_model_parallel_size if model.sequence_parallel else tokens
        modules = ("core_attn",) if model.recompute_modules is None else model.recompute_modules
        return cls(
            cfg,
            place,
            plain,
            plain if place == "edge" else matmul_format(cfg),
            tokens,
            own,
            own * model.hidden_size * plain.one_way,
            frozenset(modules if model.recompute_granularity == "selective" else ()),
            frozenset(model.offload_modules or () if model.fine_grained_activation_offloading else ()),
        )

    def format(self, module: str) -> Format:
        """The format of a linear layer, named by the end of its path."""
        if self.cfg.model.quant_recipe and self.place != "edge":
            path = f"{'mtp' if self.place == 'mtp' else 'decoder'}.layers.0.{module}"
            for glob, name in self.cfg.model.quant_recipe.items():
                if fnmatch(path, glob):
                    return MXFP8 if name == "mxfp8" else self.plain
        return self.matmuls

    def is_graphed(self, *modules: str) -> bool:
        """Whether a per-layer CUDA graph captures any of these parts of the layer."""
        model = self.cfg.model
        if model.cuda_graph_impl not in ("local", "transformer_engine"):
            return False
        if self.place == "mtp" and model.hybrid_layer_pattern is not None:
            return False
        return not model.cuda_graph_modules or any(module in model.cuda_graph_modules for module in modules)

    def offloads(self, module: str, numbers: float) -> bool:
        """Whether a tensor of this module, and of this size, waits on the host for the backward pass."""
        return module in self.offloaded and numbers >= self.cfg.get("model.min_offloaded_tensor_size")


class Sites(dict[Place, Site]):
    """A config's site for each place, made when it is first asked for."""

    def __init__(self, cfg: ConfigContainer) -> None:
        self.cfg = cfg

    def __missing__(self, place: Place) -> Site:
        return self.setdefault(place, Site.of(self.cfg, place))


class Held(NamedTuple):
    """The bytes that one microbatch makes a part of the model hold."""

    kept: float = 0
    """From the forward pass until the backward pass."""
    work: float = 0
    """For a moment, on top of what is kept: gradients, casts and whatever is recomputed."""
    graphed: float = 0
    """Kept in the pool of the per-layer CUDA graphs, which nothing else can use."""
    graph_work: float = 0
    stashed: float = 0
    """Kept in the paged stash."""
    graph_only: float = 0
    """Inputs and outputs that a graph holds at fixed addresses, where eager code would free or share them."""
