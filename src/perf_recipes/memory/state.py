"""Weights, gradients and optimizer state, and the buffers whose size follows from the weights alone."""

from collections import defaultdict
from typing import NamedTuple

from perf_recipes.config import ConfigContainer, padded_vocab_size
from perf_recipes.config.arithmetic import weight_shards
from perf_recipes.config.counts import layer_parameters
from perf_recipes.config.layers import LAYER_SYMBOLS, symbols_per_layer
from perf_recipes.memory.formats import matmul_format
from perf_recipes.memory.sharding import Prices, Sort, State
from perf_recipes.memory.site import Chunk, Place, Sites, chunks_by_rank
from perf_recipes.memory.weights import Matrix, matrices

GIB = 2**30
STATE_SHARE = 0.6
"""Of a GPU, the most that state takes in a layout that is chosen for the user. The rest is for activations."""

_Counts = dict[tuple[Place, str], int]


def state_gib(cfg: ConfigContainer) -> float:
    """Weights, gradients and optimizer state on the fullest GPU."""
    model = StateModel(Sites(cfg))
    return max(sum(model.of(chunks)[:3]) for chunks in chunks_by_rank(cfg) if chunks) / GIB


class _Part(NamedTuple):
    """A layer, a table, or the projection that joins a depth of multi-token prediction to the one before."""

    parameters: dict[Sort, float]
    shapes: set[tuple[float, float]]


class StateModel:
    """Works out each kind of layer once, and adds them up for a rank."""

    def __init__(self, sites: Sites) -> None:
        self._cfg = cfg = sites.cfg
        self._sites, self._plain, self._prices = sites, sites["inner"].plain, Prices(cfg)
        precision = cfg.mixed_precision
        gathers = precision.fp8_param_gather or precision.fp4_param_gather
        self._stored = form if gathers and (form := matmul_format(cfg)).is_quantized else None
        self._is_sharded = cfg.ddp.use_megatron_fsdp or weight_shards(cfg) > 1
        self._parts: dict[tuple[Place, str], _Part] = {}

    def of(self, chunks: list[Chunk]) -> State:
        """The state of a rank that holds these chunks."""
        counts, parameters, shapes = self._counts(chunks), defaultdict[Sort, float](float), set()
        for key, count in counts.items():
            part = self._part(*key)
            shapes |= part.shapes
            for sort, size in part.parameters.items():
                parameters[sort] += count * size
        each = [State(), *(self._prices.of(sort, size) for sort, size in parameters.items())]
        total = State(*map(sum, zip(*each, strict=True)))
        buffers = total.buffers + (self._gathered(counts) if self._is_sharded else 0)
        if self._cfg.model.gradient_accumulation_fusion and self._cfg.target.backend != "portable":
            # Autograd must be handed some gradient, so one unused tensor of each shape is kept for it.
            buffers += self._plain.one_way * sum(outputs * inputs for outputs, inputs in shapes)
        # The experts have an optimizer of their own, which steps after the other.
        return total._replace(buffers=buffers, casts=max(state.casts for state in each))

    def _counts(self, chunks: list[Chunk]) -> _Counts:
        model, counts = self._cfg.model, defaultdict[tuple[Place, str], int](int)
        depths = 1 if model.mtp_use_repeated_layer else model.mtp_num_layers or 0
        for chunk in chunks:
            for place, symbols in chunk.runs:
                for kind in set(symbols):
                    counts[place, kind] += symbols.count(kind)
            for kind in (*chunk.mtp, "join") if chunk.mtp else ():
                counts["mtp", kind] += depths
        if has_loss := chunks[-1].has_loss:
            counts["edge", "output"] = 1
        embeds = chunks[0].has_embedding or any(chunk.mtp for chunk in chunks)  # MTP embeds the next tokens itself.
        if embeds and not (has_loss and model.share_embeddings_and_output_weights):
            counts["edge", "embedding"] = 1
        return counts

    def _gathered(self, counts: _Counts) -> float:
        """Sharded weights are gathered for the layer that runs and the next, and so are their gradients."""
        layers, tables = [], 0.0
        for place, kind in counts:
            parameters = self._part(place, kind).parameters
            weights = sum(
                size * (sort.form.both_ways if sort.is_stored else self._plain.one_way)
                for sort, size in parameters.items()
            )
            if kind in LAYER_SYMBOLS and place != "mtp":
                layers.append(weights + self._prices.gradient * sum(parameters.values()))
            elif kind in ("embedding", "output"):
                tables += weights
        return 2 * sum(sorted(layers)[-symbols_per_layer(self._cfg) :]) + tables

    def _part(self, place: Place, kind: str) -> _Part:
        if (place, kind) not in self._parts:
            self._parts[place, kind] = self._build(place, kind)
        return self._parts[place, kind]

    def _build(self, place: Place, kind: str) -> _Part:
        cfg, plain = self._cfg, Sort(self._plain, False, False)
        hidden, split = cfg.model.hidden_size, cfg.model.tensor_model_parallel_size
        if kind in ("embedding", "output"):
            rows = padded_vocab_size(cfg) / split
            sort = plain._replace(form=matmul_format(cfg)) if kind == "output" and cfg.model.fp8_output_proj else plain
            return _Part({sort: rows * hidden}, {(rows, hidden)} if kind == "output" else set())
        found = [Matrix("eh_proj", hidden / split, 2 * hidden, split)] if kind == "join" else matrices(cfg, kind)
        parameters = defaultdict[Sort, float](float)
        small: float = 2 * hidden * hidden + 3 * hidden if kind == "join" else layer_parameters(cfg, kind)[0]
        for matrix in found:
            form, is_routed, size = self._sites[place].format(matrix.module), ".experts." in matrix.module, matrix.size
            parameters[Sort(form, form == self._stored, is_routed)] += size
            if not is_routed:
                small -= size * matrix.ranks
            elif cfg.model.add_bias_linear:
                parameters[plain._replace(is_routed=True)] += matrix.outputs * matrix.copies
        parameters[plain] += small  # Norms, biases, routers and convolutions.
        return _Part(parameters, {(matrix.outputs, matrix.inputs) for matrix in found})
